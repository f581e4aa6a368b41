"""Reads and writes the vectors of a strip."""

from sparsebn.backends.cpu.access import (
    STREAM_ALIGNMENT,
    address,
    itemsize,
    load,
    prefetch,
    store,
    stream,
)
from sparsebn.backends.cpu.formats import LANES
from sparsebn.backends.cpu.helpers import inlined
from sparsebn.backends.cpu.operands import Values
from sparsebn.backends.cpu.vectors import Vector
from sparsebn.backends.cpu.walk import Strip, Walk

# A pass that touches less than this leaves its output in the cache, for whatever reads it next.
CACHE_BYTES = 48 << 20


@inlined
def read(values: Values, strip: Strip, step: int) -> Vector:
    prefetch(values, strip.ahead + step * strip.ahead_stride)
    return load(values, strip.start + step * strip.stride, strip.lanes)


@inlined
def write(values: Values, strip: Strip, step: int, vector: Vector) -> None:
    at = strip.start + step * strip.stride
    if strip.streaming:
        stream(values, at, vector)
    else:
        prefetch(values, strip.ahead + step * strip.ahead_stride)
        store(values, at, strip.lanes, vector)


@inlined
def should_stream(walk: Walk, out: Values | None, arrays: int) -> bool:
    """For a pass over this many arrays like `out`. Streaming saves reading what is overwritten."""
    if out is None:
        return True
    whole_vectors = (walk.width if walk.width else walk.inner) % LANES == 0
    aligned = address(out) % STREAM_ALIGNMENT == 0
    return bool(whole_vectors & aligned & (arrays * walk.size * itemsize(out) >= CACHE_BYTES))
