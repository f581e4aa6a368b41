"""The first half of a forward on its own, for rows that are not all in one place."""

from typing import Any

from sparsebn.backends import backend_for
from sparsebn.backends.interface import Array, Parameters, Update
from sparsebn.backends.passes import merge
from sparsebn.core.arguments import Roles
from sparsebn.core.operands import Inputs


def measure(x: Any, axis: int, role: str = "x") -> Array:
    """The exact moments of an array, in the caller's kind of array."""
    inputs = Inputs(x, axis, roles=Roles(role))
    return merge(inputs.backend, inputs.backend.moments(inputs.x, inputs.layout, True))


def merged(first: Array, *others: Array) -> Array:
    """The moments of all the rows that these moments are of."""
    backend = backend_for(first)
    parts = [backend.adopt_table(part, "the other moments") for part in (first, *others)]
    return merge(backend, backend.stack_rows(parts))


def statistics_from(
    moments: Array, like: Any, parameters: Parameters, epsilon: float, update: Update
) -> Array:
    """The report of a forward on rows with these moments, and the dtype and channels of `like`."""
    inputs = Inputs(like, -1)
    backend, vectors = inputs.backend, inputs.parameters(parameters)
    parts = backend.adopt_table(moments, "moments")
    _, report = backend.finalize(inputs.channels, parts, vectors, epsilon, update, inputs.precision)
    return backend.release(report)
