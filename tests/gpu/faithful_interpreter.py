"""A pytest plugin that makes Triton's interpreter round as a device does, and run faster.

Left alone, the interpreter truncates to bfloat16 and garbles its subnormals.
"""

from dataclasses import replace

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction

convert = interpreter._convert_float


def convert_to_nearest(values, source, target, rounding):
    if (source, target) == (tl.float32, tl.bfloat16):
        return torch.tensor(values).bfloat16().view(torch.uint16).numpy()
    if (source, target) == (tl.bfloat16, tl.float32):
        return values.astype(np.uint32) << 16
    return convert(values, source, target, rounding)


def call_without_patching(function, *arguments, **options):
    """Patching the language takes most of a call's time. A launch or a first call has done it."""
    if function.fn.__module__.startswith("sparsebn") or function.fn in patched:
        return function.rewrite()(*arguments, **options)
    patched.add(function.fn)
    return call(function, *arguments, **options)


call, patched = InterpretedFunction.__call__, set()
# Outside debug mode, Triton works out whether each integer overflows and then ignores the answer.
builder = interpreter.interpreter_builder
builder.options = replace(builder.options, sanitize_overflow=False)
interpreter._convert_float = convert_to_nearest
InterpretedFunction.__call__ = call_without_patching
