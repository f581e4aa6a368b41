"""How a kernel sees an argument that nobody has checked: as its outline, without its data.

Python takes two microseconds to ask five tensors for their dtype, shape and device. NumPy's array
struct and DLPack's exchange table, both public, answer in a tenth of that.
"""

from typing import Any, NewType

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import NativeValue, models, register_model, unbox

from sparsebn.jit.operands import call_method, interned, made_once
from sparsebn.jit.primitives import BYTE_POINTER, INT32, WORD, Site, call, primitive

Unchecked = NewType("Unchecked", object)
"""Any Python object."""

ABSENT, FOREIGN = 0, -1
"""The kinds of None, and of all but tensors with data and plain NumPy arrays."""


class UncheckedType(types.Type):  # type: ignore[misc]
    pass


UNCHECKED = UncheckedType("Unchecked")

_SIZES, _BYTE = WORD.as_pointer(), ir.IntType(8)
_OUTLINE = ir.LiteralStructType([WORD, WORD, _SIZES, _SIZES, WORD])
_HEAD = ir.ArrayType(_BYTE, object.__basicsize__)
_DESCRIPTOR = ir.LiteralStructType([_HEAD, BYTE_POINTER, INT32, INT32, WORD, WORD])
_ARRAY = ir.LiteralStructType(
    [_HEAD, BYTE_POINTER, INT32, _SIZES, _SIZES, BYTE_POINTER, _DESCRIPTOR.as_pointer(), INT32]
)
_WRITEABLE = 0x400
_DL_TENSOR = ir.LiteralStructType([BYTE_POINTER, INT32, INT32, INT32, INT32, _SIZES, _SIZES, WORD])
_DL_READER = ir.FunctionType(INT32, [BYTE_POINTER, _DL_TENSOR.as_pointer()]).as_pointer()
_DL_TABLE = ir.LiteralStructType([INT32, INT32, *[BYTE_POINTER] * 4, _DL_READER])
_DL_MAJOR_VERSION = 1

register_model(UncheckedType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _OUTLINE))


@primitive(
    lambda _: types.Tuple([types.intp] * 2 + [types.CPointer(types.intp)] * 2 + [types.intp])
)
def outline(site: Site, argument: Any) -> Any:
    """(kind, rank, sizes, strides, the stride from one element to the next in memory).

    Two arguments of one kind are of one library, dtype and device, and are alike in being
    writeable.
    """
    return argument


@unbox(UncheckedType)  # type: ignore[untyped-decorator]
def _unbox(kind: UncheckedType, argument: Any, unboxer: Any) -> Any:
    builder, python = unboxer.builder, unboxer.pyapi
    is_none = builder.icmp_unsigned("==", argument, python.borrow_none())
    unknown = builder.select(is_none, WORD(ABSENT), WORD(FOREIGN))
    found = cgutils.alloca_once_value(builder, builder.insert_value(_OUTLINE(None), unknown, 0))
    ndarray = made_once(unboxer, lambda: python.unserialize(python.serialize_object(np.ndarray)))
    with builder.if_then(builder.not_(is_none)):
        is_array = builder.icmp_unsigned("==", python.get_type(argument), ndarray)
        with builder.if_else(is_array) as (array, other):
            with array:
                _outline_array(builder, argument, found)
            with other:
                _outline_tensor(unboxer, argument, found)
    return NativeValue(builder.load(found), python.c_api_error())


def _outline_array(builder: Any, argument: Any, found: Any) -> None:
    *_, rank, sizes, strides, _, descriptor, flags = _fields(builder, argument, _ARRAY)
    *_, letters, number, _, itemsize = _fields(builder, descriptor, _DESCRIPTOR)
    low = builder.or_(builder.shl(number, INT32(11)), builder.and_(flags, INT32(_WRITEABLE)))
    # The byte order is one of the letters.
    _fill(builder, found, letters, low, rank, sizes, strides, itemsize)


def _outline_tensor(unboxer: Any, argument: Any, found: Any) -> None:
    builder, python = unboxer.builder, unboxer.pyapi
    done = builder.append_basic_block()

    def require(condition: Any) -> None:
        with builder.if_then(builder.not_(condition), likely=False):
            python.err_clear()
            builder.branch(done)

    negated = call_method(unboxer, argument, "is_neg")
    python.decref(negated)  # Only its identity is needed, and it may be null.
    require(builder.icmp_unsigned("==", negated, python.get_c_object("_Py_FalseStruct")))
    capsule = python.object_getattr(argument, interned(unboxer, "__dlpack_c_exchange_api__"))
    require(cgutils.is_not_null(builder, capsule))
    name = unboxer.context.insert_const_string(builder.module, "dlpack_exchange_api")
    table = call(builder, "PyCapsule_GetPointer", BYTE_POINTER, capsule, name)
    python.decref(capsule)
    require(cgutils.is_not_null(builder, table))
    version, *_, read = _fields(builder, table, _DL_TABLE)
    require(builder.icmp_signed("==", version, INT32(_DL_MAJOR_VERSION)))
    require(cgutils.is_not_null(builder, read))
    tensor = cgutils.alloca_once(builder, _DL_TENSOR)
    require(cgutils.is_null(builder, builder.call(read, [argument, tensor])))
    data, device, index, rank, dtype, sizes, strides, _ = _fields(builder, tensor, _DL_TENSOR)
    require(cgutils.is_not_null(builder, data))
    place = builder.add(builder.shl(index, INT32(8)), builder.shl(device, INT32(1)))
    _fill(builder, found, dtype, builder.or_(place, INT32(1)), rank, sizes, strides, WORD(1))
    builder.branch(done)
    builder.position_at_end(done)


def _fields(builder: Any, address: Any, struct: Any) -> list[Any]:
    fields = builder.load(builder.bitcast(address, struct.as_pointer()))
    return [builder.extract_value(fields, index) for index in range(len(struct.elements))]


def _fill(builder: Any, found: Any, high: Any, low: Any, rank: Any, *extent: Any) -> None:
    kind = builder.or_(builder.shl(builder.zext(high, WORD), WORD(31)), builder.zext(low, WORD))
    fields = kind, builder.sext(rank, WORD), *extent
    builder.store(cgutils.make_anonymous_struct(builder, fields), found)
