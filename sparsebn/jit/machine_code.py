"""Turns a function and its types into machine code, by way of the cache.

Numba's own cache is not used. It looks only at the date of the function's own file, checks nothing
that it loads, and starts the whole compiler first, which doubles the time to the first result.
"""

import copy
import gc
import operator
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.machinery import EXTENSION_SUFFIXES
from types import FunctionType
from typing import Any, NamedTuple

import llvmlite
import numba
import numpy as np
from llvmlite import binding
from numba import types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from sparsebn.jit import operands, outlines
from sparsebn.jit.cache import read_entry, write_entry
from sparsebn.jit.fingerprints import fingerprint
from sparsebn.jit.inlining import WholeLibrary, as_constant, forget_changed_helpers, lower
from sparsebn.jit.primitives import DEFINITIONS, define

_SETTINGS = (
    "BOUNDSCHECK",
    "DEBUG_JIT",
    "DEBUGINFO_DEFAULT",
    "EXTEND_VARIABLE_LIFETIMES",
    "LOOP_VECTORIZE",
    "OPT",
    "SLP_VECTORIZE",
    "USING_SVML",
)

compiler_lock = global_compiler_lock

# A child would inherit a lock that no thread of its own will release, so a fork waits for both.
if hasattr(os, "register_at_fork"):
    for _lock in (binding.ffi.lib._lock._lock, compiler_lock):  # Taken last to first.
        os.register_at_fork(
            before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
        )


class MachineCode(NamedTuple):
    from_python: Callable[..., Any]
    address: int
    """For other kernels, in Numba's calling convention."""


class Variant(NamedTuple):
    function: Any
    constants: tuple[Any, ...]
    """The values of its first parameters."""
    arguments: tuple[Any, ...]
    """The types of the others."""
    result: Any
    """A type, or None to infer it."""


def machine_code(variant: Variant) -> MachineCode:
    with compiler_lock:
        variant = variant._replace(constants=tuple(map(as_constant, variant.constants)))
        toolchain = _toolchain()
        digest = fingerprint(variant, toolchain, _implied())
        name = f"{variant.function.__name__.strip('<>')[:20]}_{digest[:32]}"
        if entry := read_entry(name):
            return _linked(*_loaded(entry))
        forget_changed_helpers()
        with _collector_paused():
            compiled = _compiled(name, variant)
        if "numba_gil_ensure" in _needed_symbols(compiled):  # It prints, for debugging.
            for environment in compiled._find_referenced_environments():  # Or a helper would hang.
                compiled.library.codegen.set_env(environment.env_name, environment)
        # Numba reads its settings again as it compiles, and may embed this process's addresses.
        elif _toolchain() == toolchain and not compiled.library.has_dynamic_globals:
            write_entry(name, _saved(compiled))
        return _linked(compiled.library, compiled.fndesc, compiled.environment)


def _toolchain() -> tuple[Any, ...]:
    return (
        cpu_target.target_context.codegen().magic_tuple(),  # The system, the CPU and its features.
        [library.__version__ for library in (numba, llvmlite, np)],
        (binding.llvm_version_info, sys.version, EXTENSION_SUFFIXES),
        [repr(getattr(numba.config, setting)) for setting in _SETTINGS],
    )


def _implied() -> tuple[Any, ...]:
    """The toolkit's code that shapes a kernel without being named in it."""
    operators = [DEFINITIONS.get(getattr(operator, name)) for name in operator.__all__]
    members = *vars(operands).values(), *vars(outlines).values()
    unboxing = [member for member in members if isinstance(member, FunctionType)]
    return operators, unboxing, define, _compiled, _saved, _loaded


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Or a tenth of the time would go to searching the compiler's objects for cycles."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _compiled(name: str, variant: Variant) -> Any:
    if numba.config.DISABLE_JIT:
        raise RuntimeError("sparsebn's kernels cannot run uncompiled: unset NUMBA_DISABLE_JIT")
    function, constants, arguments, result = variant
    # All machine code shares one table of symbols, where only the digest keeps names apart.
    twin = FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    twin.__qualname__ = name
    arguments = (*map(types.Omitted, constants), *arguments)
    library = WholeLibrary(cpu_target.target_context.codegen(), name)
    library.enable_object_caching()
    return lower(twin, arguments, result, library, release_gil=True)


def _saved(compiled: Any) -> bytes:
    description = copy.copy(compiled.fndesc)
    # Only its names are needed, and its types may hold closures.
    description.typemap = description.calltypes = description.argtypes = description.restype = None
    code = compiled.library.serialize_using_object_code()
    return pickle.dumps((_needed_symbols(compiled), code, description, compiled.environment))


def _needed_symbols(compiled: Any) -> list[str]:
    module = compiled.library.get_function(compiled.fndesc.llvm_func_name).module
    symbols = *module.functions, *module.global_variables
    declared = [symbol.name for symbol in symbols if symbol.is_declaration]
    return list(filter(binding.address_of_symbol, declared))  # The rest are LLVM's intrinsics.


def _loaded(entry: bytes) -> tuple[Any, Any, Any]:
    needed, code, description, environment = pickle.loads(entry)
    context = cpu_target.target_context
    if not all(map(binding.address_of_symbol, needed)):
        context.refresh()  # Starts the compiler, which brings the rest of Numba's runtime.
    return context.codegen().unserialize_library(code), description, environment


def _linked(library: Any, description: Any, environment: Any) -> MachineCode:
    return MachineCode(
        cpu_target.target_context.get_executable(library, description, environment),
        library.get_pointer_to_function(description.llvm_func_name),
    )
