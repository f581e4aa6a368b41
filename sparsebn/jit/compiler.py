"""Kernels: functions that are compiled on first use, once for each combination of dtypes."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Annotated, Any, NewType, TypeVar, get_args, get_origin, get_type_hints

from numba import types

from sparsebn.dtypes import dtype_name
from sparsebn.jit.machine_code import MachineCode, Variant, compiler_lock, machine_code
from sparsebn.jit.operands import PARAMETER, Parameter, Values, ValuesType
from sparsebn.jit.outlines import UNCHECKED, Unchecked

Table = NewType("Table", Any)  # type: ignore[valid-newtype]
"""A contiguous float64 matrix."""
Matrix = NewType("Matrix", Any)  # type: ignore[valid-newtype]
"""A contiguous matrix whose dtype the variant gives."""

Integers = NewType("Integers", Any)  # type: ignore[valid-newtype]
"""A contiguous int64 vector."""

_Value = TypeVar("_Value")
Constant = Annotated[_Value, "constant"]
"""A function, dtype, flag or tuple of them that the variant gives. These parameters come first."""

_FIXED_TYPES = {
    Table: types.float64[:, ::1],
    Integers: types.int64[::1],
    Parameter: PARAMETER,
    Unchecked: UNCHECKED,
    int: types.intp,
    float: types.float64,
    bool: types.boolean,
}


class Kernel(dict[Any, Callable[..., Any]]):
    """A function whose compiled variants are looked up as `kernel[key](arguments)`.

    The key has an entry for each parameter annotated `Constant`, which is then left out of the
    arguments, and for each annotated `Values` or `Matrix`: its dtype, or None if it is None. A
    variant trusts its caller and checks nothing.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.__wrapped__ = function
        self._by_key: dict[Any, tuple[MachineCode, Variant]] = {}
        self._by_variant: dict[Variant, MachineCode] = {}  # NumPy's and PyTorch's dtypes share one.

    def __missing__(self, key: Any) -> Callable[..., Any]:
        (function, _), variant = self._compiled(key)
        self[key] = partial(function, *variant.constants) if variant.constants else function
        return self[key]

    def address(self, key: Any) -> int:
        """Where `call` finds a variant, for as long as the process lives."""
        code, variant = self._compiled(key)
        if variant.result is None:
            name = self.__wrapped__.__name__
            raise TypeError(f"{name} must return an int to be called by address")
        return code.address

    def _compiled(self, key: Any) -> tuple[MachineCode, Variant]:
        if key not in self._by_key:
            variant = _variant(self.__wrapped__, key if isinstance(key, tuple) else (key,))
            with compiler_lock:
                if variant not in self._by_variant:
                    self._by_variant[variant] = machine_code(variant)
            self._by_key[key] = self._by_variant[variant], variant
        return self._by_key[key]


def _variant(function: Callable[..., Any], key: tuple[Any, ...]) -> Variant:
    hints = get_type_hints(function, include_extras=True)
    result = types.intp if hints.pop("return") is int else None
    variables = [hint for hint in hints.values() if get_origin(hint) is not Annotated]
    constants = key[: len(hints) - len(variables)]
    dtypes = iter(key[len(constants) :])
    return Variant(function, constants, tuple([_numba_type(h, dtypes) for h in variables]), result)


def _numba_type(hint: Any, dtypes: Iterator[Any]) -> Any:
    if hint in _FIXED_TYPES:
        return _FIXED_TYPES[hint]
    if get_origin(hint) is tuple:
        return types.Tuple([_numba_type(part, dtypes) for part in get_args(hint)])
    if hasattr(hint, "_fields"):
        return types.NamedUniTuple(types.intp, len(hint._fields), hint)
    if (dtype := next(dtypes)) is None:
        return types.none
    name = dtype_name(dtype)
    return ValuesType(name) if Values in (hint, *get_args(hint)) else getattr(types, name)[:, ::1]
