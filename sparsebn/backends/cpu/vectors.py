"""A 16-lane vector for Numba, so that one kernel serves every dtype and instruction set.

A vector is float32 or float64, and mixing the two gives float64. Memory is either `Values`, an
array of any float dtype and rank addressed by flat position, or a row of an ordinary matrix.
Loads and stores touch only their first `lanes` elements, so none reaches past an array's end.
"""

import operator
from collections.abc import Callable
from typing import Any, NewType

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import NativeValue, lower_builtin, models, register_model, type_callable, unbox

from sparsebn.backends.cpu.formats import BYTES, F32, F64, I32, LANES, STORED, narrow, resize, widen

Vector = Any
Values = NewType("Values", object)

_BYTE_POINTER = ir.IntType(8).as_pointer()
_INT32 = ir.IntType(32)


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, wide: bool) -> None:
        self.wide = wide
        super().__init__(f"Vector{64 if wide else 32}")


class ValuesType(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: str) -> None:
        self.dtype = dtype
        super().__init__(f"Values_{dtype}")


register_model(VectorType)(
    lambda manager, kind: models.PrimitiveModel(manager, kind, F64 if kind.wide else F32)
)
register_model(ValuesType)(
    lambda manager, kind: models.PrimitiveModel(manager, kind, _BYTE_POINTER)
)


@unbox(ValuesType)  # type: ignore[untyped-decorator]
def _unbox_values(kind: ValuesType, array: Any, unboxer: Any) -> Any:
    # An ndarray's data pointer follows its object header, which is NumPy's stable ABI. Reading
    # it directly spares each call a reshape and a view, and read-only input a second compile.
    builder = unboxer.builder
    field = cgutils.pointer_add(builder, array, object.__basicsize__, _BYTE_POINTER.as_pointer())
    return NativeValue(builder.load(field))


class _Site:
    """The place in the LLVM function where a primitive is being emitted."""

    def __init__(self, context: Any, builder: Any, signature: Any) -> None:
        self.context, self.builder, self.signature = context, builder, signature
        self.memory = signature.args[0]

    def call(self, name: str, result: Any, *operands: Any) -> Any:
        kind = ir.FunctionType(result, [operand.type for operand in operands])
        function = cgutils.get_or_insert_function(self.builder.module, kind, name)
        return self.builder.call(function, operands)

    def address(self, memory: Any, at: Any) -> Any:
        stored = STORED[str(self.memory.dtype)]
        return self.builder.bitcast(self.element(memory, at), stored.as_pointer())

    def element(self, memory: Any, at: Any) -> Any:
        if isinstance(self.memory, ValuesType):
            offset = self.builder.mul(at, at.type(BYTES[self.memory.dtype]))
            pointer = self.builder.gep(memory, [offset])
        else:
            matrix = self.context.make_array(self.memory)(self.context, self.builder, memory)
            index = self.context.cast(self.builder, at, self.signature.args[1], _MATRIX_INDEX)
            indices = cgutils.unpack_tuple(self.builder, index)
            pointer = cgutils.get_item_pointer(
                self.context, self.builder, self.memory, matrix, indices
            )
        return pointer

    def splat(self, scalar: Any) -> Any:
        blank = ir.Constant(ir.VectorType(scalar.type, LANES), ir.Undefined)
        first = self.builder.insert_element(blank, scalar, _INT32(0))
        return self.builder.shuffle_vector(first, blank, ir.Constant(I32, None))

    def mask(self, lanes: Any) -> Any:
        limit = self.splat(self.builder.trunc(lanes, _INT32))
        return self.builder.icmp_signed("<", ir.Constant(I32, list(range(LANES))), limit)

    def promote(self, *vectors: Any) -> list[Any]:
        kind = F64 if any(vector.type == F64 for vector in vectors) else F32
        return [resize(self.builder, vector, kind) for vector in vectors]


_MATRIX_INDEX = types.UniTuple(types.intp, 2)


def _primitive(result: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Make `emit(site, *operands)` callable from kernels as `emit(*operands)`.

    `result` maps the operands' types to the result's. Unlike an overload, a primitive does not
    go through a compiler pipeline of its own, which keeps the first call short.
    """

    def declare(emit: Callable[..., Any]) -> Callable[..., Any]:
        def lower(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
            value = emit(_Site(context, builder, signature), *operands)
            return context.get_dummy_value() if value is None else value

        type_callable(emit)(lambda context: result)
        lower_builtin(emit, types.VarArg(types.Any))(lower)
        return emit

    return declare


def _widest(*vectors: VectorType) -> VectorType:
    return VectorType(any(vector.wide for vector in vectors))


def _holding(memory: Any) -> VectorType:
    return VectorType(str(memory.dtype) == "float64")


def _suffix(kind: Any) -> str:
    return f"v{LANES}{kind.element.intrinsic_name}"


@_primitive(lambda memory, at, lanes: _holding(memory))
def load(site: _Site, memory: Any, at: Any, lanes: Any) -> Vector:
    """`lanes` elements from position `at`, then zeros. A constant 16 makes it a plain load."""
    dtype = str(site.memory.dtype)
    kind = STORED[dtype]
    operands = site.address(memory, at), _INT32(1), site.mask(lanes), ir.Constant(kind, None)
    stored = site.call(f"llvm.masked.load.{_suffix(kind)}.p0", kind, *operands)
    return widen(site.context, site.builder, stored, dtype)


@_primitive(lambda memory, at, lanes, vector: types.none)
def store(site: _Site, memory: Any, at: Any, lanes: Any, vector: Vector) -> None:
    stored = narrow(site.context, site.builder, vector, str(site.memory.dtype))
    operands = stored, site.address(memory, at), _INT32(1), site.mask(lanes)
    site.call(f"llvm.masked.store.{_suffix(stored.type)}.p0", ir.VoidType(), *operands)


@_primitive(lambda memory, at, vector: types.none)
def stream(site: _Site, memory: Any, at: Any, vector: Vector) -> None:
    """Store a whole vector past the cache. Its address must be aligned."""
    dtype = str(site.memory.dtype)
    stored = narrow(site.context, site.builder, vector, dtype)
    alignment = min(64, LANES * BYTES[dtype])
    instruction = site.builder.store(stored, site.address(memory, at), align=alignment)
    instruction.set_metadata("nontemporal", site.builder.module.add_metadata([_INT32(1)]))


@_primitive(lambda memory, at: types.none)
def prefetch(site: _Site, memory: Any, at: Any) -> None:
    """Ask L2, which can wait on more lines, for a vector or a matrix entry. Any place is safe."""
    start = site.builder.bitcast(site.element(memory, at), _BYTE_POINTER)
    size = LANES * BYTES[site.memory.dtype] if isinstance(site.memory, ValuesType) else 1
    for offset in range(0, size, 64):
        line = site.builder.gep(start, [_INT32(offset)])
        site.call("llvm.prefetch.p0", ir.VoidType(), line, _INT32(0), _INT32(2), _INT32(1))


@_primitive(lambda values: types.intp)
def address(site: _Site, values: Any) -> Any:
    return site.builder.ptrtoint(values, ir.IntType(64))


@_primitive(lambda number: VectorType(number == types.float64))
def splat(site: _Site, number: Any) -> Vector:
    return site.splat(number)


@_primitive(lambda vector, number: vector)
def full_like(site: _Site, vector: Vector, number: Any) -> Vector:
    return resize(site.builder, site.splat(number), vector.type)


@_primitive(lambda vector: types.boolean)
def is_narrow(site: _Site, vector: Vector) -> Any:
    """A constant: whether the vector is float32."""
    return cgutils.true_bit if vector.type == F32 else cgutils.false_bit


@_primitive(lambda a, b, c: _widest(a, b, c))
def multiply_add(site: _Site, a: Vector, b: Vector, c: Vector) -> Vector:
    operands = site.promote(a, b, c)
    kind = operands[0].type
    return site.call(f"llvm.fmuladd.{_suffix(kind)}", kind, *operands)


@_primitive(lambda vector, floor: _widest(vector, floor))
def at_least(site: _Site, vector: Vector, floor: Vector) -> Vector:
    """The larger of the two in each lane. NaN stays NaN."""
    vector, floor = site.promote(vector, floor)
    return site.builder.select(site.builder.fcmp_ordered(">", floor, vector), floor, vector)


@_primitive(lambda vector, signal, threshold: vector)
def where_above(site: _Site, vector: Vector, signal: Vector, threshold: Any) -> Vector:
    """`vector` in the lanes where `signal` exceeds a number, and zero in the others."""
    threshold = resize(site.builder, site.splat(threshold), signal.type)
    passes = site.builder.fcmp_ordered(">", signal, threshold)
    return site.builder.select(passes, vector, ir.Constant(vector.type, None))


@_primitive(lambda vector, lanes: vector)
def first_lanes(site: _Site, vector: Vector, lanes: Any) -> Vector:
    """`vector` in its first lanes, and zero in the others."""
    return site.builder.select(site.mask(lanes), vector, ir.Constant(vector.type, None))


@_primitive(lambda vector: types.float64)
def lane_sum(site: _Site, vector: Vector) -> Any:
    """The lanes added in float64, pairwise in a fixed order."""
    builder = site.builder
    vector = resize(builder, vector, F64)
    while (half := vector.type.count // 2) > 0:
        picks = ir.VectorType(_INT32, half)
        low, high = (
            builder.shuffle_vector(vector, vector, picks(list(range(start, start + half))))
            for start in (0, half)
        )
        vector = builder.fadd(low, high)
    return builder.extract_element(vector, _INT32(0))


def _define_operator(operation: Callable[..., Any], instruction: str) -> None:
    def result(a: Any, b: Any) -> VectorType | None:
        return _widest(a, b) if isinstance(a, VectorType) and isinstance(b, VectorType) else None

    def lower(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        return getattr(builder, instruction)(*_Site(context, builder, signature).promote(*operands))

    type_callable(operation)(lambda context: result)
    lower_builtin(operation, VectorType, VectorType)(lower)


_define_operator(operator.add, "fadd")
_define_operator(operator.iadd, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
