"""When a convolution leaves out the products of its zeros. After a ReLU, half of them are.

A tile of several rows cannot skip, since each row has its zeros elsewhere. So a skipping kernel
takes one row at a time, and loads a right factor for every product. That pays only where a row's
sums fill enough registers to keep the multipliers busy, and where enough is skipped.
"""

from math import inf

import numpy as np

from sparsebn.conv.finishing import Floats
from sparsebn.jit import (
    LANES,
    MAX_MARKED_BYTES,
    Vector,
    inlined,
    lane_sum,
    register_bytes,
)

_MEASURED_REGISTER_BYTES = 32  # AVX2. Wider registers would need wider panels than the cache holds.
_MIN_PANEL_BYTES = 8 * _MEASURED_REGISTER_BYTES
_MIN_SOURCE_CHANNELS = 32
_MAX_DENSITY = 2 / 3
_SAMPLED_ROWS = 32


def skipping_panels(source: Floats, target_channels: int) -> int:
    """How many panels to skip zeros in, or 0 to multiply them. The threads have no say in it."""
    vector_bytes, vectors = LANES * source.itemsize, -(-target_channels // LANES)
    panels = -(-vectors * vector_bytes // MAX_MARKED_BYTES)
    if (
        source.shape[1] < _MIN_SOURCE_CHANNELS
        or vectors // panels * vector_bytes < _MIN_PANEL_BYTES
        or register_bytes() != _MEASURED_REGISTER_BYTES
    ):
        return 0
    sample = source[:: len(source) // _SAMPLED_ROWS + 1]
    return panels if np.count_nonzero(sample) < _MAX_DENSITY * sample.size else 0


@inlined
def unskippable(total: Vector, depth: int) -> int:
    """The marks of all `depth` terms if a right factor's `total` is not finite, or else none.

    Zero times infinity is NaN, and an overflow must not go unseen because it met a zero.
    """
    return 0 if abs(lane_sum(total)) < inf else (2 << (depth - 1)) - 1
