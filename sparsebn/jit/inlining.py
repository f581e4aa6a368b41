"""Python functions that kernels call, and that LLVM inlines, so that constant arguments fold.

Numba's `register_jitable` would optimize each one and generate machine code for it, only to do both
again for every function above it. Leaving that to the kernel takes a third off the first call.
"""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from numba.core import compiler, types
from numba.core.codegen import JITCodeLibrary
from numba.core.registry import cpu_target

from sparsebn.jit.primitives import Site, define

Function = TypeVar("Function", bound=Callable[..., Any])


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


class _ForLinking(JITCodeLibrary):  # type: ignore[misc]
    def _optimize_functions(self, module: Any) -> None:
        pass

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


@cache
def _lowered(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.forceinline = True
    flags.nrt, flags.error_model = False, "numpy"
    typing, target = cpu_target.typing_context, cpu_target.target_context
    library = _ForLinking(target.codegen(), function.__name__)
    return compiler.compile_extra(typing, target, function, arguments, None, flags, {}, library)
