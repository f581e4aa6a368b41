"""Compiles each kernel on first use, once per combination of dtypes, and caches it on disk."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any, NewType, TypeVar, cast, get_args, get_type_hints

import numba
from numba import types
from numba.extending import register_jitable

from sparsebn.backends.cpu.vectors import Values, ValuesType
from sparsebn.dtypes import dtype_name

Table = NewType("Table", Any)  # type: ignore[valid-newtype]
"""A contiguous float64 matrix."""
Matrix = NewType("Matrix", Any)  # type: ignore[valid-newtype]
"""A contiguous matrix whose dtype the variant gives."""

Integers = NewType("Integers", Any)  # type: ignore[valid-newtype]
"""A contiguous int64 vector."""

Function = TypeVar("Function", bound=Callable[..., Any])

# No reference counting, and division by zero follows IEEE instead of raising.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}

_FIXED_TYPES = {
    Table: types.float64[:, ::1],
    Integers: types.int64[::1],
    int: types.intp,
    float: types.float64,
    bool: types.boolean,
}


def inlined(function: Function) -> Function:
    """Make a helper callable from kernels. LLVM inlines it, so constant arguments fold."""
    register_jitable(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function)
    return function


class Kernel(dict[Any, Callable[..., Any]]):
    """A function whose compiled variants are looked up as `kernel[dtypes](arguments)`.

    `dtypes` has one entry for each parameter annotated `Values` or `Matrix`, in order: its
    dtype, or None for an argument that is None. A variant trusts its caller and checks nothing.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __missing__(self, key: Any) -> Callable[..., Any]:
        dtypes = key if isinstance(key, tuple) else (key,)
        names = [None if dtype is None else dtype_name(dtype) for dtype in dtypes]
        dispatcher = numba.njit(nogil=True, **_OPTIONS)(self._twin(names))
        with suppress(RuntimeError):  # No writable folder: compile in each process.
            dispatcher.enable_caching()
        signature = self._signature(names)
        try:
            dispatcher.compile(signature)
        except OSError:  # A full disk loses the cache entry, not the compiled code.
            if signature not in dispatcher.overloads:
                raise
        self[key] = variant = dispatcher.overloads[signature].entry_point
        _DISPATCHERS.append(dispatcher)
        return cast(Callable[..., Any], variant)

    def _twin(self, names: list[str | None]) -> Callable[..., Any]:
        # Numba names cache files after the function. A name per variant keeps two processes from
        # racing on one index, and the digest retires entries whose helpers have changed.
        twin = FunctionType(self.function.__code__, self.function.__globals__)
        twin.__qualname__ = "_".join([self.function.__name__, *map(str, names), _source_digest()])
        return twin

    def _signature(self, names: list[str | None]) -> tuple[Any, ...]:
        hints = get_type_hints(self.function)
        del hints["return"]
        remaining = iter(names)
        return tuple(_numba_type(hint, remaining.__next__) for hint in hints.values())


_DISPATCHERS: list[Any] = []  # They own the machine code behind each variant.


def _numba_type(hint: Any, next_dtype: Callable[[], str | None]) -> Any:
    hint = next(iter(get_args(hint)), hint)
    if hint in (Values, Matrix):
        dtype = next_dtype()
        if dtype is None:
            return types.none
        return ValuesType(dtype) if hint is Values else getattr(types, dtype)[:, ::1]
    if hasattr(hint, "_fields"):
        return types.NamedUniTuple(types.intp, len(hint._fields), hint)
    return _FIXED_TYPES[hint]


@cache
def _source_digest() -> str:
    backends = Path(__file__).parents[1]
    sources = [backends / "interface.py", *sorted(backends.glob("cpu/*.py"))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]
