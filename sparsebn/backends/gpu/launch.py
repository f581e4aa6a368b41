"""Compiles kernels for one device, keeps them, and launches them on its current stream.

`kernel[grid](...)` would examine every argument on every call. Here all but the tensors is settled
beforehand, in a `Step`. Its variant follows from its constants, its tensors' dtypes and their
alignment alone, so no row count causes a compile.

A kernel lists its tensors first, then its numbers, then its constants.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.compiler import ASTSource
from triton.runtime import driver

Tensors = tuple[torch.Tensor | None, ...]
Dtypes = tuple[torch.dtype | None, ...]

HARMLESS_SPILLS = 4
"""Words of stack that cost less than a lost program. LLVM can reserve two that it never uses."""

_OLDEST_TRITON, _OLDEST_NVIDIA = (3, 6), 80
_POINTERS = {
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
    torch.float64: "*fp64",
    torch.int64: "*i64",
}
_NUMBERS = {tl.int64: "i64", tl.float64: "fp64"}
_ALIGNMENT = 16
_REGISTER_LIMITS = 64, 80, 128, 255  # Room for 4, 3, 2 and 1 programs of 256 threads.


@dataclass(frozen=True, eq=False)
class Form:
    """A kernel for tensors of these dtypes. Made once for each value, to keep what is compiled."""

    kernel: Any
    dtypes: Dtypes
    constants: tuple[Hashable, ...]
    threads: int
    registers: int = _REGISTER_LIMITS[-1]
    loaded: dict[tuple[int, bool], tuple[Any, ...]] = field(default_factory=dict)
    """By the device, and by whether all the tensors are aligned."""


form_of = cache(Form)

Step = tuple[Form, int, tuple[float, ...]]
"""A launch that lacks only its tensors: the form, how many programs run it, and their numbers."""


class Launcher:
    """Raises on construction if Triton cannot run on the device."""

    def __init__(self, index: int) -> None:
        self.index, self.driver = index, driver.active
        # Triton unloads a variant that is dropped, which must not happen during a graph's capture.
        self.variants: list[Any] = []
        device = self.driver.get_device_interface()
        self.on_device = device.device
        self.processors = device.get_device_properties(index).multi_processor_count
        with self.on_device(index):
            self.target = self.driver.get_current_target()
            if tuple(map(int, triton.__version__.split(".")[:2])) < _OLDEST_TRITON:
                raise RuntimeError(f"Triton {triton.__version__} is older than 3.6")
            if self.target.backend == "cuda" and self.target.arch < _OLDEST_NVIDIA:
                raise RuntimeError("Triton needs a card of compute capability 8.0 or more")
            self._compile(Form(_nothing, (None,), (), 64), True)

    def __call__(self, steps: Sequence[Step], *operands: Tensors) -> None:
        """Launch each step on its tensors."""
        if self.driver.get_current_device() != self.index:
            with self.on_device(self.index):
                return self(steps, *operands)
        stream = self.driver.get_current_stream(self.index)
        for place, (form, programs, numbers) in enumerate(steps):
            addresses, bits = [], 0
            for tensor in operands[place]:
                addresses.append(address := 0 if tensor is None else tensor.data_ptr())
                bits |= address
            key = self.index, bits % _ALIGNMENT == 0
            if (loaded := form.loaded.get(key)) is None:
                variant = self._compile(form, key[1])
                loaded = form.loaded[key] = variant.run, variant.function, variant.packed_metadata
            run, function, metadata = loaded
            # As in Triton's own launch, but with no metadata for profilers, nor their hooks.
            run(
                programs, 1, 1, stream, function, metadata, None, None, None,
                *addresses, *numbers, *form.constants,
            )  # fmt: skip
        return None

    def _compile(self, form: Form, aligned: bool) -> Any:
        kernel, constants, names = form.kernel, form.constants, form.kernel.arg_names
        pointers = dict(zip(names, form.dtypes, strict=False))
        fixed: dict[str, Any] = {name: None for name, dtype in pointers.items() if dtype is None}
        fixed |= zip(names[len(names) - len(constants) :], constants, strict=True)
        signature, attributes = {}, {}
        for place, name in enumerate(names):
            if name in fixed:
                signature[name] = "constexpr"
            elif dtype := pointers.get(name):
                signature[name] = _POINTERS[dtype]
                attributes[place,] = [["tt.divisibility", _ALIGNMENT]] if aligned else []
            else:
                signature[name] = _NUMBERS[kernel.fn.__annotations__[name]]

        return self._load(ASTSource(kernel, signature, fixed, attributes), form)

    def _load(self, source: Any, form: Form) -> Any:
        """Compile within the form's registers, or the next limit at which the kernel fits."""
        # The paired sums and the ReLU's gate count on every rounding being where it is written.
        options = {"num_warps": form.threads // self.target.warp_size, "enable_fp_fusion": False}
        limits = [{"maxnreg": limit} for limit in _REGISTER_LIMITS if limit >= form.registers]
        for limit in limits if self.target.backend == "cuda" else [{}]:
            variant = triton.compile(source, self.target, options | limit)
            variant[1, 1, 1]  # Builds the launcher and loads the code, but launches nothing.
            self.variants.append(variant)
            if variant.n_spills <= HARMLESS_SPILLS:
                break
        return variant


class Interpreter:
    """Stands in for a launcher under TRITON_INTERPRET=1, where kernels run on CPU tensors."""

    processors = 2

    def __call__(self, steps: Sequence[Step], *operands: Tensors) -> None:
        for (form, programs, numbers), tensors in zip(steps, operands, strict=True):
            assert dtypes_of(tensors) == form.dtypes  # A launcher takes this on trust.
            with np.errstate(all="ignore"):
                form.kernel[programs,](*tensors, *numbers, *form.constants)


def dtypes_of(tensors: Tensors) -> Dtypes:
    return tuple([None if tensor is None else tensor.dtype for tensor in tensors])


@triton.jit
def _nothing(tensor: tl.tensor) -> None:
    pass
