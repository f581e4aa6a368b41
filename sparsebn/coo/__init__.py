"""The container: `SparseCOO`, and what is done to it apart from batch norm."""

from sparsebn.coo.containers import common_names, container_of, names_in, values_beside, values_in
from sparsebn.coo.tensor import SparseCOO, checked_coo, facts_of, same_indices

__all__ = [
    "SparseCOO",
    "checked_coo",
    "common_names",
    "container_of",
    "facts_of",
    "names_in",
    "same_indices",
    "values_beside",
    "values_in",
]
