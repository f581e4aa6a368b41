"""A scaler's statistics: moments that skip missing values, for each group and channel."""

from collections.abc import Hashable, Sequence
from math import inf
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from sparsebn import core
from sparsebn.backends.tables import COUNT, MOMENT_ROWS, OFFSET, PIVOT, VARIANCE
from sparsebn.scaler.groups import Groups, Members
from sparsebn.scaler.kernels import Block, sums_about

MISSING, MINIMUM, MAXIMUM = range(MOMENT_ROWS, ROWS := MOMENT_ROWS + 3)

_SAMPLED_ROWS = 1024
_ATTEMPTS = 3
# The subtraction that gives the variance may magnify the sums' rounding this many times.
_MAX_CANCELLATION = 8


class Statistics(NamedTuple):
    labels: list[Hashable]
    """Each group's, in order. Without groups there is one, called None."""
    table: NDArray[np.float64]
    """[ROWS, groups, channels]: the rows of `Moments`, then three more."""

    @classmethod
    def of(cls, blocks: Sequence[Block], groups: Groups) -> Self:
        """Deviations are summed about a sample's mean, and again if that was far from the mean."""
        rows, channels = len(blocks[0]), sum(block.shape[1] for block in blocks)
        if not groups.labels:
            return cls([], np.zeros((ROWS, 0, channels)))
        table = np.zeros((ROWS, len(groups.labels), channels))
        step = max(1, rows // _SAMPLED_ROWS)
        sampled = members = None
        if groups.codes is not None:
            members = Members.of(groups.codes, len(groups.labels))
            sampled = Members.of(groups.codes[::step], len(groups.labels))
        with np.errstate(invalid="ignore", over="ignore"):
            _measure(table, [np.ascontiguousarray(block[::step]) for block in blocks], sampled)
            for _ in range(_ATTEMPTS):
                table[PIVOT] += table[OFFSET]
                _measure(table, blocks, members)
                if not (table[OFFSET] ** 2 > _MAX_CANCELLATION * table[VARIANCE]).any():
                    break
        sizes = rows if members is None else np.diff(members.bounds).sum(axis=0)[:, None]
        table[MISSING] = sizes - table[COUNT]
        return cls(groups.labels, table)

    def over(self, labels: list[Hashable]) -> Self:
        """The same in these groups, which include all of its own."""
        if labels == self.labels:
            return self
        table = np.zeros((ROWS, len(labels), self.table.shape[2]))
        table[MINIMUM], table[MAXIMUM] = inf, -inf
        places = {label: place for place, label in enumerate(labels)}
        table[:, [places[label] for label in self.labels]] = self.table
        return type(self)(labels, table)

    def merged(self, other: Self) -> Self:
        """Those of the rows of both."""
        if not self.labels:
            return other
        labels: list[Any] = sorted({*self.labels, *other.labels})
        first, second = self.over(labels).table, other.over(labels).table
        table = np.empty_like(first)
        table[MISSING] = first[MISSING] + second[MISSING]
        table[MINIMUM] = np.minimum(first[MINIMUM], second[MINIMUM])
        table[MAXIMUM] = np.maximum(first[MAXIMUM], second[MAXIMUM])
        parts = (part[:MOMENT_ROWS].reshape(MOMENT_ROWS, -1) for part in (first, second))
        table[:MOMENT_ROWS] = core.merged(*parts).reshape(MOMENT_ROWS, len(labels), -1)
        return type(self)(labels, table)


def _measure(table: NDArray[np.float64], blocks: Sequence[Block], members: Members | None) -> None:
    """Fill in the table about its pivots."""
    parts, start = [], 0
    for block in blocks:
        pivots = table[PIVOT, :, start : (start := start + block.shape[1])]
        parts.append(sums_about(pivots, block, members))
    count, deviations, squares, lowest, highest = np.concatenate(parts, axis=2)
    offset, square = deviations / np.maximum(count, 1), squares / np.maximum(count, 1)
    varies = lowest < highest
    table[COUNT], table[MINIMUM], table[MAXIMUM] = count, lowest, highest
    table[PIVOT] = np.where(lowest == highest, lowest, table[PIVOT])
    table[OFFSET] = np.where(varies, offset, 0)
    table[VARIANCE] = np.where(varies, np.maximum(square - offset * offset, 0), 0)
