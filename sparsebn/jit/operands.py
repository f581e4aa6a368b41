"""How NumPy arrays and PyTorch tensors reach a kernel: as bare addresses.

That spares each call its reshapes and views, and read-only input a second compile.
"""

from collections.abc import Callable
from typing import Any, NewType

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import NativeValue, models, register_model, unbox

from sparsebn.jit.primitives import BYTE_POINTER, WORD, Site, call, primitive

Values = NewType("Values", object)
"""A contiguous array of any rank, addressed by flat position. The variant gives its dtype."""

Parameter = NewType("Parameter", object)
"""A contiguous float32 or float64 vector, or None. One variant serves every mix of them."""


class ValuesType(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: str) -> None:
        self.dtype = dtype
        super().__init__(f"Values_{dtype}")


class ParameterType(types.Type):  # type: ignore[misc]
    pass


PARAMETER = ParameterType("Parameter")
_PAIR = ir.LiteralStructType([BYTE_POINTER] * 2)
_NULL = ir.Constant(BYTE_POINTER, None)
_ANY_ARRAY = types.Array(types.uint8, 64, "A")  # Room for NumPy's highest rank.

register_model(ValuesType)(lambda manager, kind: models.PrimitiveModel(manager, kind, BYTE_POINTER))
register_model(ParameterType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _PAIR))


@primitive(lambda parameter: types.Tuple((ValuesType("float32"), ValuesType("float64"))))
def views(site: Site, parameter: Any) -> Any:
    """A parameter as float32 values and as float64 values. What it is not has the address 0."""
    return parameter


@unbox(ValuesType)  # type: ignore[untyped-decorator]
def _unbox_values(kind: ValuesType, array: Any, unboxer: Any) -> Any:
    builder = unboxer.builder
    address = cgutils.alloca_once_value(builder, _NULL)
    with builder.if_then(builder.icmp_unsigned("!=", array, unboxer.pyapi.borrow_none())):
        builder.store(_locate(unboxer, array, sized=False)[0], address)
    return NativeValue(builder.load(address), unboxer.pyapi.c_api_error())


@unbox(ParameterType)  # type: ignore[untyped-decorator]
def _unbox_parameter(kind: ParameterType, vector: Any, unboxer: Any) -> Any:
    builder = unboxer.builder
    pair = cgutils.alloca_once_value(builder, _PAIR(None))
    with builder.if_then(builder.icmp_unsigned("!=", vector, unboxer.pyapi.borrow_none())):
        address, itemsize = _locate(unboxer, vector, sized=True)
        views = [
            builder.select(builder.icmp_signed("==", itemsize, WORD(size)), address, _NULL)
            for size in (4, 8)
        ]
        builder.store(cgutils.make_anonymous_struct(builder, views), pair)
    return NativeValue(builder.load(pair), unboxer.pyapi.c_api_error())


def _locate(unboxer: Any, array: Any, sized: bool) -> tuple[Any, Any]:
    """The address of an array's or a tensor's data, and if `sized` the size of an element."""
    builder, python = unboxer.builder, unboxer.pyapi
    found = unboxer.context.make_array(_ANY_ARRAY)(unboxer.context, builder)
    failed = python.numba_array_adaptor(array, builder.bitcast(found._getpointer(), BYTE_POINTER))
    with builder.if_then(cgutils.is_not_null(builder, failed)):
        found.data = builder.inttoptr(_integer(unboxer, array, "data_ptr", True), BYTE_POINTER)
        if sized:
            found.itemsize = _integer(unboxer, array, "itemsize", False)
    return found.data, found.itemsize


def _integer(unboxer: Any, tensor: Any, member: str, is_method: bool) -> Any:
    builder, python = unboxer.builder, unboxer.pyapi
    if is_method:
        answer = call_method(unboxer, tensor, member)
    else:
        answer = python.object_getattr(tensor, interned(unboxer, member))
    number = cgutils.alloca_once_value(builder, WORD(0))
    with python.if_object_ok(answer):
        builder.store(python.long_as_longlong(answer), number)
        python.decref(answer)
    return builder.load(number)


def call_method(unboxer: Any, owner: Any, name: str) -> Any:
    builder, python = unboxer.builder, unboxer.pyapi
    arguments = cgutils.alloca_once_value(builder, owner), WORD(1), python.get_null_object()
    return call(
        builder, "PyObject_VectorcallMethod", python.pyobj, interned(unboxer, name), *arguments
    )


def interned(unboxer: Any, text: str) -> Any:
    """A Python string that is made once, since making and hashing it would outlast the lookup."""
    builder, pyobj = unboxer.builder, unboxer.pyapi.pyobj
    characters = unboxer.context.insert_const_string(builder.module, text)
    return made_once(
        unboxer, lambda: call(builder, "PyUnicode_InternFromString", pyobj, characters)
    )


def made_once(unboxer: Any, make: Callable[[], Any]) -> Any:
    builder, python = unboxer.builder, unboxer.pyapi
    kept = cgutils.add_global_variable(builder.module, python.pyobj, "kept")
    kept.linkage, kept.initializer = "internal", python.get_null_object()
    with builder.if_then(cgutils.is_null(builder, builder.load(kept))):
        builder.store(make(), kept)
    return builder.load(kept)
