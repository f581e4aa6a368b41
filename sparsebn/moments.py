"""Per-channel count, mean and variance that can be merged."""

from collections.abc import Iterable
from typing import Any, Self

from sparsebn.backends import backend_for
from sparsebn.backends.interface import (
    COUNT,
    OFFSET,
    PIVOT,
    VARIANCE,
    Array,
)
from sparsebn.coo import values_in
from sparsebn.core import merge
from sparsebn.core.arguments import channel_axis
from sparsebn.core.inputs import Batch


class Moments:
    """The exact statistics of some rows, in float64. Adding two gives those of all their rows.

    >>> moments = Moments.of([[1.0], [2.0]]) + Moments.of([[6.0]])
    >>> moments.count, moments.mean, moments.variance.round(3)
    (3, array([3.]), array([4.667]))
    """

    __slots__ = ("rows",)

    def __init__(self, rows: Array) -> None:
        """Use `Moments.of`. `rows` is the backends' own format."""
        self.rows = rows

    @classmethod
    def of(cls, x: Any, data_layout: str = "NHWC") -> Self:
        """The moments of a SparseCOO's values, or of an array of rank 2 or more."""
        return cls.of_batch(Batch(values_in(x), channel_axis(data_layout)))

    @classmethod
    def of_batch(cls, batch: Batch) -> Self:
        return cls(merge(batch.backend, batch.backend.moments(batch.x, batch.layout, True)))

    @classmethod
    def over(cls, clouds: Iterable[Any], data_layout: str = "NHWC") -> Self:
        """The moments of all the clouds' rows together, holding one cloud at a time."""
        total = None
        for cloud in clouds:
            moments = cls.of(cloud, data_layout)
            total = moments if total is None else total + moments
            del cloud  # Or it would stay in memory while the next one loads.
        if total is None:
            raise ValueError("there are no clouds to take statistics of")
        return total

    @property
    def count(self) -> int:
        return int(self.rows[COUNT, 0])

    @property
    def mean(self) -> Array:
        """Zero if there are no rows."""
        return self.rows[PIVOT] + self.rows[OFFSET]

    @property
    def variance(self) -> Array:
        """Biased: the mean squared deviation. Zero if there are no rows."""
        return +self.rows[VARIANCE]

    def __add__(self, other: Self) -> Self:
        if not isinstance(other, Moments):
            return NotImplemented
        ours, theirs = self.rows.shape[1], other.rows.shape[1]
        if ours != theirs:
            raise ValueError(f"cannot merge the moments of {ours} channels with those of {theirs}")
        backend = backend_for(self.rows)
        parts = [backend.adopt_table(part.rows, "the other moments") for part in (self, other)]
        return type(self)(merge(backend, backend.stack_rows(parts)))

    def __radd__(self, other: int) -> Self:
        """Lets `sum` start from 0."""
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def __repr__(self) -> str:
        return f"Moments(count={self.count}, mean={self.mean}, variance={self.variance})"
