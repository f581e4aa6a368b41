"""Searches in sorted integers, with as few branches on the data as possible."""

from typing import Any

from llvmlite import ir
from numba.core import types

from sparsebn.jit.inlining import inlined
from sparsebn.jit.primitives import WORD, Site, primitive


@inlined
def first_at_least(ascending: Any, start: int, stop: int, wanted: int) -> int:
    """The first place from `start` on that holds `wanted` or more, or else `stop`."""
    while start < stop:
        middle = (start + stop) >> 1
        below = ascending[middle] < wanted
        start, stop = middle + 1 if below else start, stop if below else middle
    return start


@primitive(lambda integers, at, wanted: types.intp)
def count_below(site: Site, integers: Any, at: Any, wanted: Any) -> Any:
    """How many of the LANES integers from `at` on are below `wanted`. All of them must exist."""
    builder, limits = site.builder, site.splat(wanted)
    data = site.context.make_array(site.types[0])(site.context, builder, integers).data
    window = builder.load(
        builder.bitcast(builder.gep(data, [at]), limits.type.as_pointer()), align=8
    )
    below = builder.bitcast(builder.icmp_signed("<", window, limits), ir.IntType(limits.type.count))
    return builder.zext(builder.ctpop(below), WORD)
