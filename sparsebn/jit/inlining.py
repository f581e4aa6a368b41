"""Python functions that kernels call, and that LLVM inlines, so that constant arguments fold.

Numba's `register_jitable` would optimize each one and generate machine code for it, only to do both
again for every function above it. Leaving that to the kernel takes a third off the first call.
"""

import inspect
from collections.abc import Callable, Iterator
from functools import cache
from types import FunctionType
from typing import Any, TypeVar

from numba.core import compiler, types
from numba.core.codegen import JITCodeLibrary
from numba.core.registry import cpu_target

from sparsebn.jit.fingerprints import fingerprint
from sparsebn.jit.primitives import DEFINITIONS, Site, define

Function = TypeVar("Function", bound=Callable[..., Any])

_known: dict[str, tuple[Any, ...]] = {}


def inlined(function: Function) -> Function:
    """Make `function` callable from kernels. From Python it stays as it is."""

    def result(*arguments: Any) -> Any:
        return _lowered(function, arguments).signature.return_type

    def emit(site: Site, *operands: Any) -> Any:
        lowered = _lowered(function, site.types)
        site.context.add_linking_libs([lowered.library])
        return site.context.call_internal(site.builder, lowered.fndesc, lowered.signature, operands)

    result.pysig = inspect.signature(function)  # type: ignore[attr-defined]
    define(function, result, emit, (types.VarArg(types.Any),))
    return function


def as_constant(value: Any) -> Any:
    """`value` in a form that a kernel can take as a `Constant`. Plain functions are inlined."""
    if isinstance(value, tuple):
        return _ConstantTuple(value)
    return inlined(value) if isinstance(value, FunctionType) and value not in DEFINITIONS else value


class _ConstantTuple:
    """Numba finds no type for a tuple of functions, so this one names its own."""

    def __init__(self, parts: tuple[Any, ...]) -> None:
        self.kind, self.parts = type(parts), [as_constant(part) for part in parts]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.parts)

    @property
    def _numba_type_(self) -> Any:
        kinds = map(cpu_target.typing_context.resolve_value_type_prefer_literal, self.parts)
        return types.BaseTuple.from_types(list(kinds), self.kind)


def forget_changed_helpers() -> None:
    """Call this before compiling, or code that a notebook has since reloaded would be linked in."""
    if changed := any(fingerprint(*names) != digest for digest, names in _known.items()):
        _lowered.cache_clear()
    if changed or tuple(DEFINITIONS) not in _known.values():
        _known.clear()
        _known[fingerprint(*DEFINITIONS)] = tuple(DEFINITIONS)


class WholeLibrary(JITCodeLibrary):  # type: ignore[misc]
    """Optimized only once all its functions have been linked."""

    def _optimize_functions(self, module: Any) -> None:
        pass


class _ForLinking(WholeLibrary):
    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


def lower(function: Any, arguments: Any, result: Any, library: Any, **options: bool) -> Any:
    """Compile into `library`, without reference counting. Division by zero follows IEEE."""
    flags = compiler.Flags()
    flags.nrt, flags.error_model, flags.no_cfunc_wrapper = False, "numpy", True
    for name, value in options.items():
        setattr(flags, name, value)
    typing, target = cpu_target.typing_context, cpu_target.target_context
    return compiler.compile_extra(typing, target, function, arguments, result, flags, {}, library)


@cache
def _lowered(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    library = _ForLinking(cpu_target.target_context.codegen(), function.__name__)
    options = {"no_compile": True, "no_cpython_wrapper": True, "forceinline": True}
    return lower(function, arguments, None, library, **options)
