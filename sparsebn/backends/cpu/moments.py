"""The first forward pass: each channel's mean and variance, in one read where the data allows.

Deviations from a pivot are summed a strip at a time in the pivot's dtype, then in float64. That
is accurate when the pivot lies within about a standard deviation of the mean, which the sums
themselves reveal. A channel whose pivot missed is measured again, about the mean just found.
"""

from math import inf, nan

import numpy as np

from sparsebn.backends.cpu.slots import (
    accumulate,
    channels_to_slots,
    coefficient,
    slots_to_channels,
)
from sparsebn.backends.cpu.strips import read
from sparsebn.backends.cpu.walk import SUMMING, Strip, Walker, walk_for
from sparsebn.backends.interface import Layout
from sparsebn.backends.tables import COUNT, OFFSET, PIVOT, VARIANCE
from sparsebn.jit import (
    LANES,
    Constant,
    Crew,
    Kernel,
    Matrix,
    Table,
    Values,
    count_true,
    first_lanes,
    for_each_chunk,
    free,
    full_like,
    gather,
    get,
    inlined,
    load,
    magnitude,
    multiply_add,
    put,
    rounded_like,
    splat,
    where,
    zeros,
)

_DEVIATIONS, _SQUARES = range(_SUMS := 2)

# The subtraction that gives the variance may magnify the sums' rounding this many times.
_MAX_CANCELLATION = 2.5
ATTEMPTS = 3

# Places along the outer and inner axes. Irrational steps keep time with no period in the data.
_SAMPLES, _ACROSS, _ALONG = 16, (5**0.5 - 1) / 2, 2**0.5 - 1


@Kernel
def measure(
    walker: Constant[Walker],
    work: Constant[type],
    crew: Crew,
    layout: Layout,
    x: Values,
    moments: Table,
    attempt: int,
) -> int:
    """Fill `moments`, and count the channels that need another attempt.

    Those are left with a COUNT of 0. Attempts after the first work in float64.
    """
    walk = walk_for(layout, True)
    pivots, sums = zeros(work, 1, walk.slots), zeros(np.float64, walk.chunks * _SUMS, walk.slots)
    if attempt == 0:
        _sample_pivots(layout, x, pivots)
    for channel in range(0, walk.channels, LANES):
        if attempt == 0:
            put(moments, COUNT, channel, splat(0.0))
            put(moments, PIVOT, channel, get(pivots, 0, channel))
        else:
            put(pivots, 0, channel, get(moments, PIVOT, channel))
    channels_to_slots(walk, pivots)
    for_each_chunk(crew, walk.chunks, False, walker, (walk, SUMMING, _sum_strip, (x, pivots, sums)))
    slots_to_channels(walk, sums, _SUMS)
    unsettled = _settle(sums, float(layout[0] * layout[2]), moments, attempt)
    free(pivots)
    free(sums)
    return unsettled


@inlined
def _sample_pivots(layout: Layout, x: Values, pivots: Matrix) -> None:
    """The mean of a few scattered elements: exactly the constant, for a constant channel."""
    outer, channels, inner = layout
    for channel in range(0, channels, LANES):
        lanes = channels - channel
        first = total = full_like(get(pivots, 0, channel), 0.0)
        for sample in range(_SAMPLES + 1):
            across, along = sample * _ACROSS, sample * _ALONG
            row, place = int((across - int(across)) * outer), int((along - int(along)) * inner)
            at = (row * channels + channel) * inner + place
            values = load(x, at, lanes) if inner == 1 else gather(x, at, lanes, inner)
            first = first if sample else rounded_like(values, first)
            total += values - first
        put(pivots, 0, channel, multiply_add(total, 1 / _SAMPLES, first))


@inlined
def _sum_strip(strip: Strip, x: Values, pivots: Matrix, sums: Table) -> None:
    pivot = coefficient(pivots, 0, strip)
    deviations = squares = full_like(pivot, 0.0)
    for step in range(strip.steps):
        deviation = first_lanes(read(x, strip, step) - pivot, strip.lanes)
        deviations += deviation
        squares = multiply_add(deviation, deviation, squares)
    accumulate(sums, _DEVIATIONS, _SUMS, strip, deviations)
    accumulate(sums, _SQUARES, _SUMS, strip, squares)


@inlined
def _settle(sums: Table, count: float, moments: Table, attempt: int) -> int:
    unsettled, channels = 0, moments.shape[1]
    for channel in range(0, channels, LANES):
        offset = get(sums, _DEVIATIONS, channel) / count
        square = get(sums, _SQUARES, channel) / count
        variance, finite = square - offset * offset, square < inf
        settled = finite if attempt == ATTEMPTS - 1 else square <= _MAX_CANCELLATION * variance
        # On the first attempt, float32 may have overflowed where float64 will not.
        settled = settled & finite if attempt == 0 else settled | ~finite

        earlier, pivot = get(moments, COUNT, channel) > 0.0, get(moments, PIVOT, channel)
        settled, mean = settled | earlier, pivot + offset
        next_pivot = where(magnitude(mean) < inf, mean, 0.0)
        offset = where(finite, offset, nan)
        variance = where(finite, where(variance < 0.0, 0.0, variance), nan)
        put(moments, COUNT, channel, where(settled, count, 0.0))
        put(moments, PIVOT, channel, where(settled, pivot, next_pivot))
        put(moments, OFFSET, channel, where(earlier, get(moments, OFFSET, channel), offset))
        put(moments, VARIANCE, channel, where(earlier, get(moments, VARIANCE, channel), variance))
        unsettled += count_true(~settled, channels - channel)
    return unsettled
