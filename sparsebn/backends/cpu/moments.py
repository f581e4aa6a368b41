"""The first forward pass: each channel's mean and variance, in one read where the data allows.

Deviations from a pivot are summed a strip at a time in the pivot's dtype, then in float64. That
is accurate when the pivot lies within about a standard deviation of the mean, which the sums
themselves reveal. A channel whose pivot missed is measured again, about the mean just found.
"""

from math import isfinite, nan

from sparsebn.backends.cpu.compiler import Kernel, Matrix, Table, inlined
from sparsebn.backends.cpu.formats import LANES
from sparsebn.backends.cpu.launch import for_each_chunk
from sparsebn.backends.cpu.threads import Crew
from sparsebn.backends.cpu.vectors import Values, first_lanes, full_like, load, multiply_add, store
from sparsebn.backends.cpu.walk import (
    Strip,
    Walk,
    accumulate,
    channels_to_slots,
    coefficient,
    read,
    slots_apart,
    slots_to_channels,
    visit_strips,
)
from sparsebn.backends.interface import COUNT, OFFSET, PIVOT, VARIANCE

DEVIATIONS, SQUARES = range(MOMENT_SUMS := 2)

# Together these bound the error: a float32 sum has at most _HEIGHT terms, and the subtraction
# that gives the variance magnifies its rounding at most _MAX_CANCELLATION times.
_HEIGHT = 16
_MAX_CANCELLATION = 2.5
_LAST_ATTEMPT = 2

# Places along the outer and inner axes. Irrational steps keep time with no period in the data.
_SAMPLES = tuple((step * (1 + 5**0.5) / 2 % 1, step * 2**0.5 % 1) for step in range(1, 17))


@Kernel
def measure(
    crew: Crew, walk: Walk, x: Values, pivots: Matrix, sums: Table, moments: Table, attempt: int
) -> int:
    """Fill `moments` and count the channels that need another attempt, marked by a COUNT of 0.

    Attempts after the first take float64 pivots.
    """
    count = walk.size // walk.channels
    if attempt == 0:
        _sample_pivots(walk, x, pivots)
    else:
        for channel in range(walk.channels):
            pivots[0, channel] = moments[PIVOT, channel]
    channels_to_slots(walk, pivots)
    arguments = (x, pivots, sums)
    for_each_chunk(crew, walk.chunks, False, visit_strips, (walk, _HEIGHT, _sum_strip, arguments))
    slots_to_channels(walk, sums, MOMENT_SUMS)

    unsettled = 0
    for channel in range(walk.channels):
        if attempt > 0 and moments[COUNT, channel] > 0:
            continue
        pivot = pivots[0, channel * slots_apart(walk)]
        offset = sums[DEVIATIONS, channel] / count
        square = sums[SQUARES, channel] / count
        variance = square - offset * offset
        if isfinite(square):
            settled = square <= _MAX_CANCELLATION * variance or attempt == _LAST_ATTEMPT
        else:
            settled = attempt > 0  # float32 may have overflowed where float64 will not.
        if settled:
            moments[COUNT, channel] = count
            moments[PIVOT, channel] = pivot
            moments[OFFSET, channel] = offset if isfinite(square) else nan
            moments[VARIANCE, channel] = max(variance, 0.0) if isfinite(square) else nan
        else:
            mean = pivot + offset
            moments[COUNT, channel] = 0.0
            moments[PIVOT, channel] = mean if isfinite(mean) else 0.0
            unsettled += 1
    return unsettled


@inlined
def _sample_pivots(walk: Walk, x: Values, pivots: Matrix) -> None:
    """The mean of a few scattered elements: exactly the constant, for a constant channel."""
    period = walk.channels * walk.inner
    outer = walk.size // period
    together = LANES if walk.inner == 1 else 1
    for channel in range(0, walk.channels, together):
        lanes = min(together, walk.channels - channel)
        first = load(x, channel * walk.inner, lanes)
        total = full_like(first, 0.0)
        for across, along in _SAMPLES:
            at = int(across * outer) * period + int(along * walk.inner) + channel * walk.inner
            total += load(x, at, lanes) - first
        mean = multiply_add(total, full_like(total, 1 / len(_SAMPLES)), first)
        store(pivots, (0, channel), lanes, mean)


@inlined
def _sum_strip(strip: Strip, x: Values, pivots: Matrix, sums: Table) -> None:
    pivot = coefficient(pivots, 0, strip)
    deviations = squares = full_like(pivot, 0.0)
    for step in range(strip.steps):
        deviation = first_lanes(read(x, strip, step) - pivot, strip.lanes)
        deviations += deviation
        squares = multiply_add(deviation, deviation, squares)
    accumulate(sums, DEVIATIONS, MOMENT_SUMS, strip, deviations)
    accumulate(sums, SQUARES, MOMENT_SUMS, strip, squares)
