"""Compiles each kernel on first use, once per combination of dtypes, and caches it on disk."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from pickle import UnpicklingError
from types import FunctionType
from typing import Annotated, Any, NewType, TypeVar, get_args, get_origin, get_type_hints

import numba
from numba import types

from sparsebn.dtypes import dtype_name
from sparsebn.jit.operands import PARAMETER, Parameter, Values, ValuesType

Table = NewType("Table", Any)  # type: ignore[valid-newtype]
"""A contiguous float64 matrix."""
Matrix = NewType("Matrix", Any)  # type: ignore[valid-newtype]
"""A contiguous matrix whose dtype the variant gives."""

Integers = NewType("Integers", Any)  # type: ignore[valid-newtype]
"""A contiguous int64 vector."""

_Value = TypeVar("_Value")
Constant = Annotated[_Value, "constant"]
"""A function, dtype or flag that the variant gives. These parameters come first."""


# No reference counting, and division by zero follows IEEE instead of raising.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}

_FIXED_TYPES = {
    Table: types.float64[:, ::1],
    Integers: types.int64[::1],
    Parameter: PARAMETER,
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
        self.function = function
        self._compiled: dict[str, Any] = {}  # By name, which NumPy's and PyTorch's dtypes share.

    def __missing__(self, key: Any) -> Callable[..., Any]:
        compiled, constants = self._variant(key)
        variant: Callable[..., Any] = compiled.entry_point
        self[key] = variant = partial(variant, *constants) if constants else variant
        return variant

    def address(self, key: Any) -> int:
        """Where `call` finds a variant, for as long as the process lives."""
        if get_type_hints(self.function)["return"] is not int:
            raise TypeError(f"{self.function.__name__} must return an int to be called by address")
        compiled, _ = self._variant(key)
        return int(compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name))

    def _variant(self, key: Any) -> tuple[Any, tuple[Any, ...]]:
        hints = get_type_hints(self.function, include_extras=True)
        returns_int = hints.pop("return") is int
        entries = key if isinstance(key, tuple) else (key,)
        constants = entries[: sum(get_origin(hint) is Annotated for hint in hints.values())]
        dtypes = [None if kind is None else dtype_name(kind) for kind in entries[len(constants) :]]
        labels = [getattr(entry, "__name__", entry) for entry in (self.function, *constants)]
        name = "_".join(map(str, [*labels, *dtypes]))
        if name not in self._compiled:
            remaining = iter([*constants, *dtypes])
            signature = tuple(_numba_type(hint, remaining.__next__) for hint in hints.values())
            signature = types.intp(*signature) if returns_int else signature
            self._compiled.setdefault(name, self._compile(name, signature))
        (compiled,) = self._compiled[name].overloads.values()
        return compiled, constants

    def _compile(self, name: str, signature: tuple[Any, ...]) -> Any:
        # Numba names cache files after the function. A name per variant keeps two processes from
        # racing on one index, and the digest retires entries whose helpers have changed.
        twin = FunctionType(self.function.__code__, self.function.__globals__)
        twin.__qualname__ = f"{name}_{_source_digest(twin.__code__.co_filename)}"
        dispatcher = numba.njit(nogil=True, **_OPTIONS)(twin)
        with suppress(RuntimeError):  # No writable folder: compile in each process.
            dispatcher.enable_caching()
        try:
            dispatcher.compile(signature)
        except (EOFError, UnpicklingError):  # A crash left the entry incomplete.
            dispatcher.recompile()  # Empties the cache.
            dispatcher.compile(signature)
        except OSError:  # A full disk loses the cache entry, not the compiled code.
            if not dispatcher.overloads:
                raise
        return dispatcher


def _numba_type(hint: Any, next_entry: Callable[[], Any]) -> Any:
    if get_origin(hint) is Annotated:
        return types.Omitted(next_entry())
    if hint in _FIXED_TYPES:
        return _FIXED_TYPES[hint]
    if get_origin(hint) is tuple:
        return types.Tuple([_numba_type(part, next_entry) for part in get_args(hint)])
    if hasattr(hint, "_fields"):
        return types.NamedUniTuple(types.intp, len(hint._fields), hint)
    dtype = next_entry()
    if dtype is None:
        return types.none
    return ValuesType(dtype) if Values in (hint, *get_args(hint)) else getattr(types, dtype)[:, ::1]


@cache
def _source_digest(kernel_file: str) -> str:
    package = Path(__file__).parents[1]
    shared = "dtypes.py", "jit/*.py", "backends/*.py", "backends/cpu/*.py"
    sources = [Path(kernel_file), *sorted(path for part in shared for path in package.glob(part))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]
