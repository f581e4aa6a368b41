"""Reads and writes the vectors of a strip."""

from sparsebn.backends.cpu.walk import STORING, Strip, Walk
from sparsebn.jit import (
    LANES,
    STREAM_ALIGNMENT,
    Values,
    Vector,
    address,
    by_itemsize,
    inlined,
    itemsize,
    load,
    prefetch,
    store,
    stream,
)

# A pass that touches less than this leaves its output in the cache, for whatever reads it next.
CACHE_BYTES = 48 << 20


@inlined
def read(values: Values, strip: Strip, step: int) -> Vector:
    _look_ahead(values, strip, step)
    return load(values, strip.start + step * strip.stride, strip.lanes)


@inlined
def write(values: Values, strip: Strip, step: int, vector: Vector) -> None:
    at = strip.start + step * strip.stride
    if strip.streaming:
        stream(values, at, vector)
    else:
        _look_ahead(values, strip, step)
        store(values, at, strip.lanes, vector)


@inlined
def _look_ahead(values: Values, strip: Strip, step: int) -> None:
    shares_a_line = (itemsize(values) == 2) & (step & 1 == 1) & (not strip.one_channel)
    if not shares_a_line:
        prefetch(values, strip.ahead + step * strip.ahead_stride)


# STORING, with as many bytes to a strip for a 16-bit output.
storing = by_itemsize(lambda size: 2 * STORING if size == 2 else STORING)


@inlined
def should_stream(walk: Walk, out: Values | None, arrays: int) -> bool:
    """For a pass over this many arrays like `out`. Streaming saves reading what is overwritten."""
    if out is None:
        return True
    whole_vectors = (walk.width if walk.width else walk.inner) % LANES == 0
    aligned = address(out) % STREAM_ALIGNMENT == 0
    return bool(whole_vectors & aligned & (arrays * walk.size * itemsize(out) >= CACHE_BYTES))
