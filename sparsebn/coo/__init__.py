"""The container: `SparseCOO`, and what is done to it apart from batch norm."""

from sparsebn.coo.tensor import SparseCOO, checked_coo, facts_of, same_indices, values_in

__all__ = ["SparseCOO", "checked_coo", "facts_of", "same_indices", "values_in"]
