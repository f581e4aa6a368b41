"""Matrix products and transposes, a tile at a time, sized by the processor's registers."""

from functools import cache
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.registry import cpu_target

from sparsebn.jit.access import CACHE_LINE, request_line
from sparsebn.jit.formats import BYTES, I32, LANES, STORED
from sparsebn.jit.operands import ValuesType
from sparsebn.jit.primitives import BYTE_POINTER, INT32, WORD, Site, primitive

TILE_ROWS = 6
TILE_REACH = 3 * TILE_ROWS
"""How many starts a tile reads. The last of them are for a later tile, whose rows it requests."""


@primitive(lambda matrix, row: ValuesType(str(matrix.dtype)))
def row_values(site: Site, matrix: Any, row: Any) -> Any:
    """A matrix from one of its rows on, as `Values`."""
    builder, kind = site.builder, site.types[0]
    array = site.context.make_array(kind)(site.context, builder, matrix)
    start = cgutils.get_item_pointer(site.context, builder, kind, array, [row, WORD(0)])
    return builder.bitcast(start, BYTE_POINTER)


@primitive(lambda left, starts, step, right, sums, targets, sizes: types.none)
def add_products(
    site: Site, left: Any, starts: Any, step: Any, right: Any, sums: Any, targets: Any, sizes: Any
) -> None:
    """TILE_ROWS rows of a matrix product, read from scattered rows and added to scattered rows.

    With `sizes` as (first, depth, columns, width), for TILE_ROWS such i from `first` on, and each j
    below `columns`:

        sums[targets[i] + j] += sum(
            left[starts[i] + k * step] * right[k * width + j] for k in range(depth)
        )

    The terms are added in that order whatever the tile. `width` is a multiple of LANES, and the
    columns up to it may be added to as well. Targets may repeat. In place of either vector, a
    number stands for its own multiples.
    """
    builder, dtype = site.builder, site.types[0].dtype
    first, depth, columns, width = cgutils.unpack_tuple(builder, sizes)
    number = STORED[dtype].element
    size, registers = _register_file()
    lanes = size // BYTES[dtype]
    register = ir.VectorType(number, lanes)
    fused = f"llvm.fmuladd.v{lanes}{number.intrinsic_name}"
    left, right, sums = (builder.bitcast(each, number.as_pointer()) for each in (left, right, sums))

    def entries(operand: int, vector: Any, skipped: int = 0) -> list[Any]:
        kind = site.types[operand]
        places = [builder.add(first, WORD(skipped + row)) for row in range(TILE_ROWS)]
        if isinstance(kind, types.Integer):
            return [builder.mul(vector, place) for place in places]
        data = site.context.make_array(kind)(site.context, builder, vector).data
        return [builder.load(builder.gep(data, [place])) for place in places]

    def registers_at(matrix: Any, row: Any, column: Any, across: int) -> list[Any]:
        start = builder.gep(matrix, [builder.add(row, column)])
        start = builder.bitcast(start, register.as_pointer())
        return [builder.gep(start, [WORD(place)]) for place in range(across)]

    if not isinstance(site.types[1], types.Integer):
        later, line = entries(1, starts, TILE_REACH - TILE_ROWS), WORD(CACHE_LINE // BYTES[dtype])
        with cgutils.for_range_slice(builder, WORD(0), depth, line) as (at, _):
            for start in later:
                request_line(site, builder.gep(left, [builder.add(start, at)]))
    rows = [builder.gep(left, [start]) for start in entries(1, starts)]

    def add_tile(column: Any, across: int) -> None:
        zero = ir.Constant(register, None)
        tile = [[cgutils.alloca_once_value(builder, zero) for _ in range(across)] for _ in rows]
        with cgutils.for_range(builder, depth) as loop:
            places = registers_at(right, builder.mul(loop.index, width), column, across)
            factors = [builder.load(place, align=1) for place in places]
            at = builder.mul(loop.index, step)
            for row, totals in zip(rows, tile, strict=True):
                spread = _broadcast(builder, builder.load(builder.gep(row, [at])), register)
                for factor, total in zip(factors, totals, strict=True):
                    term = site.call(fused, register, spread, factor, builder.load(total))
                    builder.store(_pinned(builder, term) if registers <= 16 else term, total)
        for target, totals in zip(entries(5, targets), tile, strict=True):
            places = registers_at(sums, target, column, across)
            for place, total in zip(places, totals, strict=True):
                updated = builder.fadd(builder.load(place, align=1), builder.load(total))
                builder.store(updated, place, align=1)

    # A column of the tile takes a register for each row and one for the right factor.
    widest = (registers - 1) // (TILE_ROWS + 1)
    with cgutils.for_range_slice(builder, WORD(0), columns, WORD(widest * lanes)) as (column, _):
        rest = builder.add(builder.sub(columns, column), WORD(lanes - 1))
        needed = site.call("llvm.smin.i64", WORD, builder.udiv(rest, WORD(lanes)), WORD(widest))
        for across in range(1, widest + 1):
            with builder.if_then(builder.icmp_signed("==", needed, WORD(across))):
                add_tile(column, across)


@primitive(lambda source, at, pitch, target, to, target_pitch: types.none)
def transpose_square(
    site: Site, source: Any, at: Any, pitch: Any, target: Any, to: Any, target_pitch: Any
) -> None:
    """Copy LANES rows of LANES elements, so that the rows become columns."""
    builder, kind = site.builder, STORED[site.types[0].dtype]

    def rows_of(values: Any, first: Any, pitch: Any) -> list[Any]:
        start = builder.gep(builder.bitcast(values, kind.element.as_pointer()), [first])
        starts = (builder.gep(start, [builder.mul(pitch, WORD(row))]) for row in range(LANES))
        return [builder.bitcast(start, kind.as_pointer()) for start in starts]

    rows = [builder.load(place, align=1) for place in rows_of(source, at, pitch)]
    # Each round swaps one bit of the row's number with the same bit of the lane's.
    for bit in (1 << power for power in range(LANES.bit_length() - 1)):
        low = I32([lane - bit + LANES if lane & bit else lane for lane in range(LANES)])
        high = I32([lane + LANES if lane & bit else lane + bit for lane in range(LANES)])
        rows = [
            builder.shuffle_vector(rows[row & ~bit], rows[row | bit], high if row & bit else low)
            for row in range(LANES)
        ]
    for row, place in zip(rows, rows_of(target, to, target_pitch), strict=True):
        builder.store(row, place, align=1)


@cache
def register_bytes() -> int:
    """The size of a vector register on the processor that kernels are compiled for."""
    return _register_file()[0]


def _register_file() -> tuple[int, int]:
    """The bytes in a vector register, and how many registers there are."""
    triple, _, features = cpu_target.target_context.codegen().magic_tuple()
    if not triple.startswith("x86"):  # Arm's NEON, and the like.
        return 16, 32
    if "+avx512f" in features.split(","):
        return 64, 32
    return 32 if "+avx" in features.split(",") else 16, 16


def _broadcast(builder: Any, number: Any, register: Any) -> Any:
    blank = ir.Constant(register, ir.Undefined)
    zeros = ir.Constant(ir.VectorType(INT32, register.count), None)
    return builder.shuffle_vector(builder.insert_element(blank, number, INT32(0)), blank, zeros)


def _pinned(builder: Any, value: Any) -> Any:
    """The value, which x86 must have in a register before any later load.

    Otherwise LLVM may load all the factors first, run out of registers, and halve the speed.
    """
    return builder.asm(
        ir.FunctionType(value.type, [value.type]), "", "=x,0,~{memory}", [value], True
    )
