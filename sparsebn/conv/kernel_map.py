"""Which input row feeds which output row through each tap, found by sorting the sites."""

from collections.abc import Hashable
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from sparsebn.conv.geometry import Geometry, PerAxis
from sparsebn.coo import SparseCOO, checked_coo
from sparsebn.coo.sorting import Keys, distinct, places_in
from sparsebn.jit import Integers, Kernel

MAX_TAPS = 1 << 16
MAX_PAIRS = 1 << 31

Pairs = list[tuple[Keys, Keys]]


@dataclass(frozen=True, eq=False, repr=False)
class KernelMap:
    """`pairs[tap]` is (input rows, output rows). Taps are in the weight's row-major order."""

    geometry: Geometry
    shape: tuple[int, ...]
    """Of the input's sites: the batch and the grid."""
    input_indices: NDArray[Any]
    """A copy, against which every later use is checked."""
    output_indices: NDArray[Any]
    pairs: Pairs

    def __post_init__(self) -> None:
        # A kernel scatters through these rows without looking, so they are checked and frozen.
        limits = self.input_indices.shape[1], self.output_indices.shape[1]
        for pair in self.pairs:
            for rows, limit in zip(pair, limits, strict=True):
                regular = rows.dtype == np.int64 and rows.shape == (pair[0].size,)
                if not (regular and rows.flags.c_contiguous and (rows.view("u8") < limit).all()):
                    raise ValueError("pairs must be equally long int64 arrays of existing rows")
                rows.flags.writeable = False

    def fits(self, x: SparseCOO) -> bool:
        """Whether the map was built for x's sites, in their present order."""
        indices = x.host_indices("a kernel map")
        return self.shape == x.shape[:-1] and np.array_equal(self.input_indices, indices)

    @classmethod
    def of(
        cls,
        x: SparseCOO,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        submanifold: bool = False,
        key: Hashable | None = None,
    ) -> Self:
        """The map for x's sites, whose first axis is the batch, cached in `x.kmaps[key]`."""
        indices, shape = checked_coo(x).host_indices("a kernel map"), x.shape[:-1]
        if len(shape) < 2:
            raise ValueError(f"x has shape {x.shape}, but needs a batch axis, a grid and channels")
        geometry = Geometry.checked(
            len(shape) - 1, kernel_size, stride, padding, dilation, submanifold
        )
        cached = None if key is None else x.kmaps.get(key)
        if cached is not None:
            if not isinstance(cached, cls):
                raise ValueError(f"kmaps[{key!r}] is not a KernelMap: use another key")
            if cached.geometry != geometry:
                raise ValueError(f"kmaps[{key!r}] was built for {cached.geometry}, not {geometry}")
            if not cached.fits(x):
                raise ValueError(f"kmaps[{key!r}] was built for other rows: use another key")
            return cached

        _check_size(geometry, shape, x.nnz)
        indices = indices.copy()
        if submanifold:
            outputs, pairs = indices, _submanifold_pairs(indices, shape, geometry)
        else:
            outputs, pairs = _strided_pairs(indices, geometry.output_shape(shape), geometry)
        built = cls(geometry, shape, indices, outputs, pairs)
        if key is not None:
            x.kmaps[key] = built
        return built

    def __repr__(self) -> str:
        count = sum(len(rows) for rows, _ in self.pairs)
        rows = f"{self.input_indices.shape[1]} to {self.output_indices.shape[1]} rows"
        return f"KernelMap({rows}, {count} pairs, {self.geometry})"


def _check_size(geometry: Geometry, shape: tuple[int, ...], rows: int) -> None:
    taps = prod(geometry.kernel)
    if taps > MAX_TAPS or taps * rows > MAX_PAIRS:
        raise ValueError(
            f"{taps:,} taps on {rows:,} rows are too many: "
            f"the limits are {MAX_TAPS:,} taps, and {MAX_PAIRS:,} for taps times rows"
        )
    if max(prod(_padded(shape, geometry)), prod(geometry.output_shape(shape))) >= 2**62:
        raise ValueError(f"a grid of {shape} sites is too large to index")


def _padded(shape: tuple[int, ...], geometry: Geometry) -> tuple[int, ...]:
    """With this much room after each axis, no tap wraps round to another line of the grid."""
    return shape[0], *(size + reach for size, reach in zip(shape[1:], geometry.reach, strict=True))


def _row_major_steps(shape: tuple[int, ...]) -> Keys:
    return np.array([prod(shape[axis + 1 :]) for axis in range(len(shape))])


def _submanifold_pairs(indices: NDArray[Any], shape: tuple[int, ...], geometry: Geometry) -> Pairs:
    """A tap shifts every key by the same amount, so one merge of sorted keys finds its pairs."""
    steps = _row_major_steps(_padded(shape, geometry))
    keys, places = distinct((indices * steps[:, None]).sum(axis=0))
    if len(keys) < len(places):
        raise ValueError(
            "x has repeated sites, which a submanifold convolution cannot keep apart: "
            "use x.coalesce()"
        )

    taps = np.array(list(np.ndindex(geometry.kernel)))
    shifts = ((taps * geometry.dilation - geometry.padding) @ steps[1:]).tolist()
    rows, order = np.arange(len(keys)), places_in(places)
    found = {0: (rows, rows)}
    ahead, behind = np.empty((2, len(keys) + 1), np.int64)
    for distance in {abs(shift) for shift in shifts} - {0}:
        count = _match[()](keys, order, distance, ahead, behind)
        found[distance] = ahead[:count].copy(), behind[:count].copy()
        found[-distance] = found[distance][::-1]
    return [found[shift] for shift in shifts]


@Kernel
def _match(
    keys: Integers, order: Integers, distance: int, ahead: Integers, behind: Integers
) -> int:
    """List the pairs of rows whose keys are `distance` apart. No branch depends on the keys."""
    count = low = high = 0
    while high < len(keys):
        gap = keys[high] - keys[low]
        ahead[count], behind[count] = order[high], order[low]
        count += gap == distance
        low += gap >= distance
        high += gap <= distance
    return count


def _strided_pairs(
    indices: NDArray[Any], shape: tuple[int, ...], geometry: Geometry
) -> tuple[NDArray[Any], Pairs]:
    """The output sites that some tap reaches, in sorted order, and the pairs."""
    steps = _row_major_steps(shape)
    # Along each axis and for each tap position: which rows land on a site, and their key's term.
    landings = []
    for axis, (size, stride, padding, dilation) in enumerate(zip(*geometry[:4], strict=True), 1):
        along = []
        for position in range(size):
            shifted = indices[axis] + np.int64(padding - position * dilation)
            site = shifted // stride
            lands = (site * stride == shifted) & (site >= 0) & (site < shape[axis])
            along.append((lands, site * steps[axis]))
        landings.append(along)

    batch_terms = indices[0] * steps[0]
    input_rows, targets = [], []
    for tap in product(*landings):
        rows = np.flatnonzero(np.logical_and.reduce([lands for lands, _ in tap]))
        input_rows.append(rows)
        targets.append(sum((terms[rows] for _, terms in tap), batch_terms[rows]))

    keys, output_rows = distinct(np.concatenate(targets))
    dtype = indices.dtype if max(shape) < 2**31 else np.int64
    outputs = np.array(np.unravel_index(keys, np.maximum(shape, 1)), dtype)
    ends = np.cumsum([len(rows) for rows in input_rows])
    return outputs, list(zip(input_rows, np.split(output_rows, ends[:-1]), strict=True))
