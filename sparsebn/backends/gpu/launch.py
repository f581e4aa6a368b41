"""Compiles kernels for one device, keeps them, and launches them on its current stream.

`kernel[grid](...)` would examine every argument on every call. Here a variant is chosen by its
constants, its tensors' dtypes and their alignment alone, so no row count causes a compile.

A kernel lists its tensors first, then its numbers, then its constants.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from triton.compiler import ASTSource
from triton.runtime import driver

Tensors = tuple[torch.Tensor | None, ...]

HARMLESS_SPILLS = 4
"""Words of stack that cost less than a lost program. LLVM can reserve two that it never uses."""

_OLDEST_TRITON, _OLDEST_NVIDIA = (3, 6), 80
_POINTERS = {
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
    torch.float64: "*fp64",
}
_NUMBERS = {tl.int64: "i64", tl.float64: "fp64"}
_ALIGNMENT = 16
_REGISTER_LIMITS = 64, 80, 128, 255  # Room for 4, 3, 2 and 1 programs of 256 threads.


class Grid(NamedTuple):
    """How many programs to run, and what each gets. The last two must follow from the variant."""

    programs: int
    threads: int
    registers: int = _REGISTER_LIMITS[-1]


class Launcher:
    """Raises on construction if Triton cannot run on the device."""

    def __init__(self, index: int) -> None:
        self.index, self.driver = index, driver.active
        self.loaded: dict[Hashable, tuple[Any, ...]] = {}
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
            self._compile(_nothing, Grid(1, 64), [None], (), True)

    def __call__(
        self,
        kernel: Any,
        grid: Grid,
        tensors: Tensors,
        numbers: tuple[float, ...],
        constants: tuple[Hashable, ...],
    ) -> None:
        if self.driver.get_current_device() != self.index:
            with self.on_device(self.index):
                return self(kernel, grid, tensors, numbers, constants)
        kinds: list[Any] = [kernel.fn, constants]
        addresses, bits = [], 0
        for tensor in tensors:
            if tensor is None:
                kinds.append(None)
                addresses.append(0)
            else:
                kinds.append(tensor.dtype)
                addresses.append(address := tensor.data_ptr())
                bits |= address
        key = *kinds, (aligned := bits % _ALIGNMENT == 0)
        if (loaded := self.loaded.get(key)) is None:
            variant = self._compile(kernel, grid, kinds[2:], constants, aligned)
            loaded = self.loaded[key] = variant.run, variant.function, variant.packed_metadata
        run, function, metadata = loaded
        stream = self.driver.get_current_stream(self.index)
        # As in Triton's own launch, but with no metadata for profilers and neither of their hooks.
        run(
            grid[0], 1, 1, stream, function, metadata, None, None, None,
            *addresses, *numbers, *constants,
        )  # fmt: skip
        return None

    def _compile(
        self,
        kernel: Any,
        grid: Grid,
        dtypes: list[torch.dtype | None],
        constants: tuple[Hashable, ...],
        aligned: bool,
    ) -> Any:
        names = kernel.arg_names
        pointers = dict(zip(names, dtypes, strict=False))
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

        return self._load(ASTSource(kernel, signature, fixed, attributes), grid)

    def _load(self, source: Any, grid: Grid) -> Any:
        """Compile within the grid's registers, or the next limit at which the kernel fits."""
        # The paired sums and the ReLU's gate count on every rounding being where it is written.
        options = {"num_warps": grid.threads // self.target.warp_size, "enable_fp_fusion": False}
        limits = [{"maxnreg": limit} for limit in _REGISTER_LIMITS if limit >= grid.registers]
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

    def __call__(
        self,
        kernel: Any,
        grid: Grid,
        tensors: Tensors,
        numbers: tuple[float, ...],
        constants: tuple[Hashable, ...],
    ) -> None:
        with np.errstate(all="ignore"):
            kernel[grid.programs,](*tensors, *numbers, *constants)


@triton.jit
def _nothing(tensor: tl.tensor) -> None:
    pass
