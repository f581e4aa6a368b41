"""Loads and stores of vectors, the only code that knows how numbers are stored.

Memory is either `Values` and a flat position, or a matrix and (row, column). Each access touches
only its first `lanes` elements, at least one, so none reaches past an array's end.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from sparsebn.jit.formats import BYTES, I16, LANES, STORED, has_masks, narrow, widen
from sparsebn.jit.operands import ValuesType
from sparsebn.jit.primitives import BYTE_POINTER, INT32, WORD, Site, primitive, suffix
from sparsebn.jit.vectors import Vector, held_in

CACHE_LINE = 64
STREAM_ALIGNMENT = 16  # All that NumPy promises of an array.
LOOKAHEAD = 16  # How many items early to prefetch, where they lie at random.

Access = Callable[[Any], None]


@primitive(lambda memory, at, lanes: held_in(memory))
def load(site: Site, memory: Any, at: Any, lanes: Any) -> Vector:
    """`lanes` elements from position `at`, then zeros."""
    return _load(site, _element(site, memory, at), lanes)


@primitive(lambda values, at, lanes, stride: held_in(values))
def gather(site: Site, values: Any, at: Any, lanes: Any, stride: Any) -> Vector:
    """`lanes` elements that lie `stride` apart, then the last one again."""
    builder, dtype = site.builder, site.types[0].dtype
    stored = ir.Constant(STORED[dtype], None)
    start = builder.bitcast(_element(site, values, at), stored.type.element.as_pointer())
    for lane in range(LANES):
        steps = site.call("llvm.smin.i64", WORD, WORD(lane), builder.sub(lanes, WORD(1)))
        element = builder.load(builder.gep(start, [builder.mul(steps, stride)]), align=1)
        stored = builder.insert_element(stored, element, INT32(lane))
    return widen(site.context, builder, stored, dtype)


@primitive(lambda memory, at, lanes, vector: types.none)
def store(site: Site, memory: Any, at: Any, lanes: Any, vector: Vector) -> None:
    _store(site, _element(site, memory, at), lanes, vector)


@primitive(lambda matrix, row, column: held_in(matrix))
def get(site: Site, matrix: Any, row: Any, column: Any) -> Vector:
    """As much of a row, from `column` on, as fits in a vector."""
    return _load(site, *_rest_of_row(site, matrix, row, column))


@primitive(lambda matrix, row, column, vector: types.none)
def put(site: Site, matrix: Any, row: Any, column: Any, vector: Vector) -> None:
    _store(site, *_rest_of_row(site, matrix, row, column), vector)


@primitive(lambda values, at, vector: types.none)
def stream(site: Site, values: Any, at: Any, vector: Vector) -> None:
    """Store a whole vector past the cache, at a multiple of STREAM_ALIGNMENT."""
    builder = site.builder
    stored = narrow(site.context, builder, vector, site.types[0].dtype)
    pointer = builder.bitcast(_element(site, values, at), stored.type.as_pointer())
    instruction = builder.store(stored, pointer, align=STREAM_ALIGNMENT)
    instruction.set_metadata("nontemporal", builder.module.add_metadata([INT32(1)]))


@primitive(lambda memory, at: types.none)
def prefetch(site: Site, memory: Any, at: Any) -> None:
    """Ask the nearest cache for a vector or a matrix entry. Any place is safe."""
    start, kind = site.builder.bitcast(_element(site, memory, at), BYTE_POINTER), site.types[0]
    size = LANES * BYTES[kind.dtype] if isinstance(kind, ValuesType) else 1
    for offset in range(0, size, CACHE_LINE):
        request_line(site, site.builder.gep(start, [INT32(offset)]))


def request_line(site: Site, place: Any) -> None:
    line = site.builder.bitcast(place, BYTE_POINTER)
    site.call("llvm.prefetch.p0", ir.VoidType(), line, INT32(0), INT32(3), INT32(1))


@primitive(lambda values, at: values)
def values_from(site: Site, values: Any, at: Any) -> Any:
    """The same memory, from a later position on."""
    return _element(site, values, at)


@primitive(lambda values: types.intp)
def address(site: Site, values: Any) -> Any:
    return site.builder.ptrtoint(values, WORD)


@primitive(lambda values: types.intp)
def itemsize(site: Site, values: Any) -> Any:
    return WORD(BYTES[site.types[0].dtype])


def by_itemsize(number: Callable[[int], int]) -> Callable[[Any], int]:
    """A function for kernels, which gives `number(itemsize(values))` as a constant."""
    constant = primitive(lambda values: types.literal(number(BYTES[values.dtype])))
    return constant(lambda site, values: WORD(site.result.literal_value))


def _element(site: Site, memory: Any, at: Any) -> Any:
    builder, kind = site.builder, site.types[0]
    if isinstance(kind, ValuesType):
        return builder.gep(memory, [builder.mul(at, WORD(BYTES[kind.dtype]))])
    index = site.context.cast(builder, at, site.types[1], types.UniTuple(types.intp, 2))
    return _rest_of_row(site, memory, *cgutils.unpack_tuple(builder, index))[0]


def _rest_of_row(site: Site, matrix: Any, row: Any, column: Any) -> tuple[Any, Any]:
    """Where it starts, and its length."""
    builder, kind = site.builder, site.types[0]
    array = site.context.make_array(kind)(site.context, builder, matrix)
    start = cgutils.get_item_pointer(site.context, builder, kind, array, [row, column])
    return start, builder.sub(builder.extract_value(array.shape, 1), column)


def _load(site: Site, start: Any, lanes: Any) -> Vector:
    builder, dtype = site.builder, str(site.types[0].dtype)
    kind = STORED[dtype]
    pointer, stored = builder.bitcast(start, kind.as_pointer()), cgutils.alloca_once(builder, kind)

    def masked(lanes: Any) -> None:
        operands = pointer, INT32(1), site.mask(lanes), ir.Constant(kind, None)
        builder.store(site.call(f"llvm.masked.load.{suffix(kind)}.p0", kind, *operands), stored)

    def in_pieces(lanes: Any) -> None:
        rest = ir.VectorType(kind.element, 1)(None)
        for present, place in reversed(_pieces(builder, start, lanes, kind)):
            none, both = rest.type(None), _first(2 * rest.type.count)
            joined = cgutils.alloca_once_value(builder, builder.shuffle_vector(rest, none, both))
            with builder.if_then(present):
                piece = builder.load(place, align=1)
                builder.store(builder.shuffle_vector(piece, rest, both), joined)
            rest = builder.load(joined)
        builder.store(rest, stored)

    _on_lanes(site, lanes, masked, in_pieces if kind == I16 else masked)
    return widen(site.context, builder, builder.load(stored), dtype)


def _store(site: Site, start: Any, lanes: Any, vector: Vector) -> None:
    builder = site.builder
    stored = narrow(site.context, builder, vector, str(site.types[0].dtype))

    def masked(lanes: Any) -> None:
        operands = stored, builder.bitcast(start, stored.type.as_pointer()), INT32(1)
        name = f"llvm.masked.store.{suffix(stored.type)}.p0"
        site.call(name, ir.VoidType(), *operands, site.mask(lanes))

    def in_pieces(lanes: Any) -> None:
        rest = stored
        for present, place in _pieces(builder, start, lanes, stored.type):
            low, high = site.halves(rest)
            with builder.if_then(present):
                builder.store(low, place, align=1)
            rest = builder.select(present, high, low)

    def copied(lanes: Any) -> None:  # Slower, but a table's many stores compile sooner.
        whole = cgutils.alloca_once_value(builder, stored)
        cgutils.raw_memcpy(builder, start, whole, lanes, BYTES[str(site.types[0].dtype)])

    _on_lanes(site, lanes, masked, in_pieces if isinstance(site.types[0], ValuesType) else copied)


def _pieces(builder: Any, start: Any, lanes: Any, kind: Any) -> list[tuple[Any, Any]]:
    """For half a vector, a quarter and so on: whether `lanes` has such a piece, and where."""
    start, pieces = builder.bitcast(start, kind.element.as_pointer()), []
    for size in (LANES >> power for power in range(1, LANES.bit_length())):
        place = builder.gep(start, [builder.and_(lanes, WORD(-2 * size))])
        place = builder.bitcast(place, ir.VectorType(kind.element, size).as_pointer())
        pieces.append((cgutils.is_true(builder, builder.and_(lanes, WORD(size))), place))
    return pieces


def _first(count: int) -> Any:
    return ir.VectorType(INT32, count)([*range(count)])


def _on_lanes(site: Site, lanes: Any, masked: Access, ragged: Access) -> None:
    """A full mask that is a constant makes a plain access. Where masks are slow, look for one."""
    if has_masks(site.context):
        masked(lanes)
        return
    with site.builder.if_else(site.builder.icmp_signed(">=", lanes, WORD(LANES))) as (whole, part):
        with whole:
            masked(WORD(LANES))
        with part:
            ragged(lanes)
