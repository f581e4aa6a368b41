"""Matrix products that leave out the terms whose left factor is zero.

A word of *marks* has a bit for each of up to MARKS terms, which is set if the term is needed.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from sparsebn.jit.formats import BYTES, I32, LANES, STORED
from sparsebn.jit.primitives import WORD, Site, primitive, suffix

MARKS = 64
MAX_MARKED_BYTES = 384
"""The widest row of a right factor. Its sums fill twelve of AVX2's sixteen registers."""


@primitive(lambda vector: types.intp)
def marks_of(site: Site, vector: Any) -> Any:
    """A bit for each lane that is not zero."""
    bits = site.builder.bitcast(_nonzero(site, vector), ir.IntType(LANES))
    return site.builder.zext(bits, WORD)


@primitive(lambda values, rows, pitch, words: types.none)
def mark_columns(site: Site, values: Any, rows: Any, pitch: Any, words: Any) -> None:
    """Give each of LANES columns a word, with a bit for each of its rows that is not zero."""
    builder, kind, wide = site.builder, STORED[site.types[0].dtype], ir.VectorType(WORD, LANES)
    values, half = builder.bitcast(values, kind.element.as_pointer()), MARKS // 2
    marks = wide(None)
    for first in (0, half):  # Lanes of 32 bits take half as many instructions.
        stop = site.call("llvm.smin.i64", WORD, rows, WORD(first + half))
        bits = cgutils.alloca_once_value(builder, I32(None))
        with cgutils.for_range(builder, stop, WORD(first)) as loop:
            row = builder.sub(builder.add(stop, WORD(first - 1)), loop.index)
            place = builder.gep(values, [builder.mul(row, pitch)])
            found = _nonzero(site, builder.load(builder.bitcast(place, kind.as_pointer()), align=1))
            moved = builder.shl(builder.load(bits), I32([1] * LANES))
            builder.store(builder.sub(moved, builder.sext(found, I32)), bits)
        more = builder.shl(builder.zext(builder.load(bits), wide), wide([first] * LANES))
        marks = builder.or_(marks, more)
    data = site.context.make_array(site.types[3])(site.context, builder, words).data
    builder.store(marks, builder.bitcast(data, wide.as_pointer()), align=8)


@primitive(lambda left, step, marks, right, sums, width: types.none)
def add_marked_products(
    site: Site, left: Any, step: Any, marks: Any, right: Any, sums: Any, width: Any
) -> None:
    """One row of a matrix product. For each j below `width`, which is a multiple of LANES:

    sums[j] += sum(left[k * step] * right[k * width + j] for each marked k, in order)
    """
    builder, dtype = site.builder, site.types[0].dtype
    kind = STORED[dtype]
    left = builder.bitcast(left, kind.element.as_pointer())
    right, sums = (builder.bitcast(each, kind.as_pointer()) for each in (right, sums))

    def add_row(across: int) -> None:
        totals = [cgutils.alloca_once_value(builder, kind(None)) for _ in range(across)]
        pending = cgutils.alloca_once_value(builder, marks)
        again, done = builder.append_basic_block(), builder.append_basic_block()
        builder.cbranch(cgutils.is_true(builder, marks), again, done)

        builder.position_at_end(again)
        word = builder.load(pending)
        k = builder.cttz(word, cgutils.true_bit)
        spread = site.splat(builder.load(builder.gep(left, [builder.mul(k, step)])))
        row = builder.gep(right, [builder.mul(k, WORD(across))])
        for place, total in enumerate(totals):
            terms = spread, builder.load(builder.gep(row, [WORD(place)]), align=1)
            fused = site.call(f"llvm.fmuladd.{suffix(kind)}", kind, *terms, builder.load(total))
            builder.store(fused, total)
        word = builder.and_(word, builder.sub(word, WORD(1)))
        builder.store(word, pending)
        builder.cbranch(cgutils.is_true(builder, word), again, done)

        builder.position_at_end(done)
        for place, total in enumerate(totals):
            at = builder.gep(sums, [WORD(place)])
            builder.store(builder.fadd(builder.load(at, align=1), builder.load(total)), at, align=1)

    for across in range(1, MAX_MARKED_BYTES // (LANES * BYTES[dtype]) + 1):
        with builder.if_then(builder.icmp_signed("==", width, WORD(across * LANES))):
            add_row(across)


def _nonzero(site: Site, vector: Any) -> Any:
    """NaN counts too."""
    return site.builder.fcmp_unordered("!=", vector, vector.type(None))
