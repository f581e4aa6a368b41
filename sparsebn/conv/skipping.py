"""When a convolution leaves out the products of its zeros. After a ReLU, half of them are.

A tile of several rows cannot skip, since each row has its zeros elsewhere. So a skipping kernel
takes one row at a time, and loads a right factor for every product. That pays only where a row's
sums fill enough registers to keep the multipliers busy, and where enough is skipped.
"""

from math import inf

from sparsebn.backends.interface import Array
from sparsebn.coo.ranking import ones
from sparsebn.jit import (
    LANES,
    MAX_MARKED_BYTES,
    Kernel,
    Values,
    Vector,
    inlined,
    lane_sum,
    load,
    marks_of,
    register_bytes,
)

_MEASURED_REGISTER_BYTES = 32  # AVX2. Wider registers would need wider panels than the cache holds.
_MIN_PANEL_BYTES = 8 * _MEASURED_REGISTER_BYTES
_MIN_SOURCE_CHANNELS = 32
_MAX_DENSITY = 2 / 3
_SAMPLED_ROWS = 32


def skipping_panels(source: Array, target_channels: int) -> int:
    """How many panels to skip zeros in, or 0 to multiply them. The threads have no say in it."""
    rows, channels = source.shape
    vector_bytes, vectors = LANES * source.itemsize, -(-target_channels // LANES)
    panels = -(-vectors * vector_bytes // MAX_MARKED_BYTES)
    if (
        channels < _MIN_SOURCE_CHANNELS
        or vectors // panels * vector_bytes < _MIN_PANEL_BYTES
        or register_bytes() != _MEASURED_REGISTER_BYTES
    ):
        return 0
    return panels if _has_many_zeros[source.dtype](source, rows, channels) else 0


@Kernel
def _has_many_zeros(source: Values, rows: int, channels: int) -> int:
    found = sampled = 0
    for row in range(0, rows, rows // _SAMPLED_ROWS + 1):
        sampled += channels
        for at in range(0, channels, LANES):
            found += ones(marks_of(load(source, row * channels + at, channels - at)))
    return found < _MAX_DENSITY * sampled


@inlined
def unskippable(total: Vector, depth: int) -> int:
    """The marks of all `depth` terms if a right factor's `total` is not finite, or else none.

    Zero times infinity is NaN, and an overflow must not go unseen because it met a zero.
    """
    return 0 if abs(lane_sum(total)) < inf else (2 << (depth - 1)) - 1
