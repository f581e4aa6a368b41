"""The toolkit that every CPU kernel is written in: vectors, the kernel cache and the thread pool.

This is the only package that imports Numba or llvmlite. The others import from this file alone.
"""

from sparsebn.jit.access import (
    CACHE_LINE,
    LOOKAHEAD,
    STREAM_ALIGNMENT,
    address,
    by_itemsize,
    gather,
    get,
    itemsize,
    load,
    prefetch,
    put,
    store,
    stream,
)
from sparsebn.jit.calls import call
from sparsebn.jit.compiler import Constant, Integers, Kernel, Matrix, Table
from sparsebn.jit.formats import LANES
from sparsebn.jit.inlining import inlined
from sparsebn.jit.launch import SHARES, for_each_chunk, for_each_item, share_of
from sparsebn.jit.operands import Parameter, Values, views
from sparsebn.jit.outlines import ABSENT, FOREIGN, Unchecked, outline
from sparsebn.jit.registers import TILE_ROWS, add_products, row_values, transpose_square
from sparsebn.jit.scratch import free, zeros
from sparsebn.jit.searching import count_below, first_at_least
from sparsebn.jit.threads import SOLO, Crew, crew_for, single_threaded, thread_limit
from sparsebn.jit.vectors import (
    Mask,
    Vector,
    at_least,
    at_most,
    count_true,
    first_lanes,
    full_like,
    is_narrow,
    lane_sum,
    magnitude,
    multiply_add,
    nearest_whole,
    polynomial,
    power_of_two,
    rounded_like,
    splat,
    sqrt,
    where,
)

__all__ = [
    "ABSENT",
    "CACHE_LINE",
    "FOREIGN",
    "LANES",
    "LOOKAHEAD",
    "SHARES",
    "SOLO",
    "STREAM_ALIGNMENT",
    "TILE_ROWS",
    "Constant",
    "Crew",
    "Integers",
    "Kernel",
    "Mask",
    "Matrix",
    "Parameter",
    "Table",
    "Unchecked",
    "Values",
    "Vector",
    "add_products",
    "address",
    "at_least",
    "at_most",
    "by_itemsize",
    "call",
    "count_below",
    "count_true",
    "crew_for",
    "first_at_least",
    "first_lanes",
    "for_each_chunk",
    "for_each_item",
    "free",
    "full_like",
    "gather",
    "get",
    "inlined",
    "is_narrow",
    "itemsize",
    "lane_sum",
    "load",
    "magnitude",
    "multiply_add",
    "nearest_whole",
    "outline",
    "polynomial",
    "power_of_two",
    "prefetch",
    "put",
    "rounded_like",
    "row_values",
    "share_of",
    "single_threaded",
    "splat",
    "sqrt",
    "store",
    "stream",
    "thread_limit",
    "transpose_square",
    "views",
    "where",
    "zeros",
]
