"""How both of a convolution's kernels cut up their work: rows in blocks, and channels in panels.

Operands are contiguous float32 or float64 matrices of one dtype, as arrays or as CPU tensors. A
weight is a view [taps, source channels, target channels] of a contiguous array, with its axes in
any order that leaves a channel axis last in memory.
"""

from typing import Any, NamedTuple, Self

from sparsebn.backends import is_tensor
from sparsebn.backends.interface import Array
from sparsebn.conv.pairing import SOURCE_SIDE, START, STOP, Routes
from sparsebn.conv.skipping import skipping_panels
from sparsebn.jit import (
    LANES,
    Crew,
    Values,
    crew_for,
    first_at_least,
    gather,
    inlined,
    load,
    splat,
    store,
    transpose_square,
)

ITEMS_PER_THREAD = 2

_PANEL = 4 * LANES  # The most channels that the widest registers' tile holds.
_MIN_THREADED_PRODUCTS = 1 << 20


class Sizes(NamedTuple):
    source_channels: int
    target_channels: int
    tap_step: int
    """The weight's strides, in elements."""
    source_step: int
    target_step: int
    panels: int
    skipping: int
    """1 if the products of the source's zeros are left out."""

    @classmethod
    def of(cls, source: Array, weight: Array) -> Self:
        _, sources, targets = weight.shape
        strides = _strides_in_elements(weight)
        # An axis of one element may have any stride, and counts as contiguous.
        steps = strides[0], strides[1] if sources > 1 else 1, strides[2] if targets > 1 else 1
        skipping = skipping_panels(source, targets)
        # One more vector joins a panel, since another panel would read every source row again.
        panels = skipping or pieces(targets - LANES, _PANEL) or 1
        return cls(sources, targets, *steps, panels, int(skipping > 0))


def _strides_in_elements(weight: Array) -> Any:
    return weight.stride() if is_tensor(weight) else [s // weight.itemsize for s in weight.strides]


def crew_of(routes: Routes, sizes: Sizes, threads: int) -> Crew:
    # Opposite taps may share their places, so this is between half of the products and all.
    products = routes.places.shape[1] * sizes.source_channels * max(sizes.target_channels, LANES)
    return crew_for(products, threads if products >= _MIN_THREADED_PRODUCTS else 1)


@inlined
def pieces(count: int, size: int) -> int:
    return (count + size - 1) // size


@inlined
def panel_of(sizes: Sizes, panel: int) -> tuple[int, int, int]:
    """Its first channel, how many it has, and their number rounded up to whole vectors."""
    vectors = pieces(sizes.target_channels, LANES)
    start = panel * vectors // sizes.panels * LANES
    stop = (panel + 1) * vectors // sizes.panels * LANES
    return start, min(stop, sizes.target_channels) - start, stop - start


@inlined
def widest_panel(sizes: Sizes) -> int:
    return pieces(pieces(sizes.target_channels, LANES), sizes.panels) * LANES


@inlined
def pairs_into(places: Any, spans: Any, tap: int, first: int, rows: int) -> tuple[Any, Any]:
    """The source and target places of the pairs through which a tap leads into a block."""
    side = spans[tap, SOURCE_SIDE]
    start = first_at_least(places[1 - side], spans[tap, START], spans[tap, STOP], first)
    stop = first_at_least(places[1 - side], start, spans[tap, STOP], first + rows)
    return places[side][start:stop], places[1 - side][start:stop]


@inlined
def clear(sums: Values, count: int) -> None:
    for at in range(0, count, LANES):
        store(sums, at, LANES, splat(0.0))


@inlined
def copy_matrix(
    values: Values, steps: tuple[int, int], shape: tuple[int, int], copy: Values, pitch: int
) -> None:
    """Copy a matrix that is contiguous along either axis, into rows that lie `pitch` apart."""
    (down, across), (rows, columns) = steps, shape
    whole = columns & -LANES
    squared = rows & -LANES if across != 1 else 0
    for lane in range(0, whole, LANES):
        for row in range(0, squared, LANES):
            transpose_square(values, lane * across + row, across, copy, row * pitch + lane, pitch)
    for row in range(rows if across == 1 else 0):
        for lane in range(0, whole, LANES):
            store(copy, row * pitch + lane, LANES, load(values, row * down + lane, LANES))
    for lane in range(whole if across == 1 else 0, columns, LANES):
        for row in range(squared if lane < whole else 0, rows):
            vector = gather(values, row * down + lane * across, columns - lane, across)
            store(copy, row * pitch + lane, columns - lane, vector)
