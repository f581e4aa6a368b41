"""A digest of Python objects as they are in memory, and of all the code and data that they reach.

Files, line numbers, comments and docstrings play no part. Nor does the inside of Python, NumPy,
Numba or llvmlite, for which the caller adds their versions.
"""

import hashlib
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from sparsebn.jit.primitives import DEFINITIONS

_LIBRARIES = sys.stdlib_module_names | {"numpy", "numba", "llvmlite"}
_ATOMS = {type(None), bool, int, float, complex, str, bytes}


def fingerprint(*roots: Any) -> str:
    """Hexadecimal digits that are the same in every process that has the same `roots`."""
    tokens: list[Any] = []
    numbers: dict[Any, int] = {}

    def visit(value: Any) -> None:
        if type(value) in _ATOMS:
            tokens.append(value)
        elif isinstance(value, FunctionType | type) and value in numbers:
            tokens.append([numbers[value]])
        else:
            if isinstance(value, FunctionType | type):
                numbers[value] = len(numbers)
            parts = [type(value)] if type(value) is not type else []
            parts += _parts(value)
            tokens.append((len(parts),))
            for part in parts:
                visit(part)

    visit(roots)
    return hashlib.sha256(ascii(tokens).encode()).hexdigest()


def _parts(value: Any) -> Iterable[Any]:
    """What, beside its class, decides how `value` behaves."""
    if value is DEFINITIONS:  # Each entry counts where its name is reached.
        return ()
    if isinstance(value, tuple | list):
        return value
    if isinstance(value, FunctionType):
        return _function_parts(value)
    if isinstance(value, type):
        return _class_parts(value)
    if isinstance(value, ModuleType):
        return (value.__name__,)
    if hasattr(value, "__wrapped__"):
        return (value.__wrapped__,)
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, set | frozenset):
        return sorted(map(fingerprint, value))
    if isinstance(value, property):
        return (value.fget,)
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, types.Type):
        return (value.key,)
    if isinstance(value, ir.Type | ir.Constant):
        return (str(value),)
    if type(value).__module__.startswith(("numba.", "llvmlite.", "_abc")):  # Their machinery.
        return ()
    try:
        recipe = value.__reduce_ex__(4)
    except TypeError:
        return (repr(value),)
    return [list(part) if isinstance(part, Iterator) else part for part in recipe]


def _function_parts(function: FunctionType) -> Iterable[Any]:
    module = function.__globals__.get("__name__", "")
    if _in_library(module):
        return module, function.__qualname__
    names: list[str] = []
    code = _code_parts(function.__code__, function.__doc__, names)
    scope = function.__globals__ | {
        name: cell.cell_contents
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        )
    }
    reached = _named(scope, dict.fromkeys(names), {module})
    defaults = function.__defaults__, function.__kwdefaults__
    return module, function.__qualname__, code, *defaults, *DEFINITIONS.get(function, ()), *reached


def _code_parts(code: CodeType, docstring: str | None, names: list[str]) -> tuple[Any, ...]:
    """Adds the names that the code uses to `names`."""
    names += code.co_names + code.co_freevars
    constants = [
        _code_parts(constant, None, names) if isinstance(constant, CodeType) else constant
        for constant in code.co_consts
        if docstring is None or constant is not docstring
    ]
    counts = code.co_argcount, code.co_kwonlyargcount, code.co_flags
    variables = code.co_names, code.co_varnames, code.co_freevars
    return code.co_code, code.co_exceptiontable, repr((counts, variables)), *constants


def _named(scope: dict[str, Any], names: Iterable[str], entered: set[str]) -> Iterator[Any]:
    """Those of `names` that are in `scope`, or in a module that one of them stands for."""
    for name in names:
        if name in scope and not name.startswith("__"):
            yield from (name, value := scope[name])
            if isinstance(value, ModuleType) and not _in_library(module := value.__name__):
                yield from (
                    () if module in entered else _named(vars(value), names, entered | {module})
                )


def _class_parts(kind: type) -> Iterator[Any]:
    yield from (kind.__module__, kind.__qualname__)
    if not _in_library(kind.__module__):
        yield kind.__bases__
        for name, member in vars(kind).items():
            if isinstance(member, FunctionType) or not name.startswith("__"):
                yield from (name, member)


def _in_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES
