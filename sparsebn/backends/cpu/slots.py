"""Per-channel coefficients and sums, in matrices with a column for each of a walk's slots."""

from sparsebn.backends.cpu.walk import Strip, Walk
from sparsebn.jit import (
    LANES,
    Matrix,
    Table,
    Vector,
    get,
    inlined,
    lane_sum,
    load,
    put,
    splat,
    store,
)


@inlined
def coefficient(slots: Matrix, row: int, strip: Strip) -> Vector:
    if strip.one_channel:
        return splat(slots[row, strip.slot])
    return load(slots, (row, strip.slot), strip.lanes)


@inlined
def accumulate(sums: Table, row: int, rows: int, strip: Strip, vector: Vector) -> None:
    """Add to one of the `rows` rows of sums that the strip's chunk has to itself."""
    at = (strip.chunk * rows + row, strip.slot)
    if strip.one_channel:
        sums[at] += lane_sum(vector)
    else:
        store(sums, at, strip.lanes, load(sums, at, strip.lanes) + vector)


@inlined
def channels_to_slots(walk: Walk, matrix: Matrix) -> None:
    """Copy each channel's column, among the first C, to all of that channel's slots."""
    row = 0
    while walk.slots > walk.channels and row < len(matrix):
        channel = walk.channels
        while walk.inner > 1 and channel > 0:
            channel -= 1
            store(matrix, (row, channel * walk.inner), walk.inner, splat(matrix[row, channel]))
        filled = walk.channels * walk.inner
        while filled < walk.slots:
            for slot in range(0, filled, LANES):
                store(matrix, (row, filled + slot), filled - slot, get(matrix, row, slot))
            filled *= 2
        row += 1


@inlined
def slots_to_channels(walk: Walk, sums: Table, rows: int) -> None:
    """Add up `rows` rows of sums from each chunk, leaving each channel's in `sums[:rows, :C]`."""
    row = rows
    while row < len(sums):
        for slot in range(0, walk.slots, LANES):
            put(sums, row % rows, slot, get(sums, row % rows, slot) + get(sums, row, slot))
        row += 1
    while walk.slots > walk.channels and rows > 0:
        rows -= 1
        half = walk.slots // 2
        while half >= walk.channels * walk.inner:
            for slot in range(0, half, LANES):
                total = get(sums, rows, slot) + get(sums, rows, half + slot)
                store(sums, (rows, slot), half - slot, total)
            half //= 2
        for channel in range(walk.channels if walk.inner > 1 else 0):
            sums[rows, channel] = lane_sum(load(sums, (rows, channel * walk.inner), walk.inner))
