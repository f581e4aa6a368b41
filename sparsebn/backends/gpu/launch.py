"""Compiles kernels for one device, keeps them, and launches them on its current stream.

`kernel[grid](...)` would examine every argument on every call. Here all but the tensors is settled
beforehand, in a `Step`. What is compiled follows from the steps' forms and the tensors' alignment.
"""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import driver

from sparsebn.backends.gpu.turns import ALIGNMENT, Dtypes, Form, Step, Turns, source_of

Tensors = tuple[torch.Tensor | None, ...]

HARMLESS_SPILLS = 4
"""Words of stack that cost less than a lost program. LLVM can reserve two that it never uses."""

_LOG = logging.getLogger("sparsebn")
_OLDEST_TRITON, _OLDEST_NVIDIA, _OLDEST_TO_START_EARLY = (3, 6), 80, 90
_REGISTER_LIMITS = 64, 80, 128, 255  # Room for 4, 3, 2 and 1 programs of 256 threads.
_JOINED_REGISTERS = 128
# For each processor. Beyond this the device sets the pace, and does better with separate launches.
_MOST_JOINED_PROGRAMS = 32


class Launcher:
    """Raises on construction if Triton cannot run on the device."""

    def __init__(self, index: int) -> None:
        self.index, self.driver = index, driver.active
        # Triton unloads a variant that is dropped, which must not happen during a graph's capture.
        self.variants: list[Any] = []
        self.loaded: dict[tuple[tuple[Form, ...], bool], tuple[Any, ...]] = {}
        device = self.driver.get_device_interface()
        self.on_device = device.device
        self.processors = device.get_device_properties(index).multi_processor_count
        with self.on_device(index):
            self.target = self.driver.get_current_target()
            self.nvidia = self.target.backend == "cuda"
            if tuple(map(int, triton.__version__.split(".")[:2])) < _OLDEST_TRITON:
                raise RuntimeError(f"Triton {triton.__version__} is older than 3.6")
            if self.nvidia and self.target.arch < _OLDEST_NVIDIA:
                raise RuntimeError("Triton needs a card of compute capability 8.0 or more")
            self._load((Form(_nothing, (None,), (), 64),), True)
        self.most_joined = _MOST_JOINED_PROGRAMS * self.processors if self.nvidia else 0

    def __call__(self, steps: Sequence[Step], *operands: Tensors) -> None:
        """Run each step on its tensors. Short steps share a launch, to save the host's time."""
        if self.driver.get_current_device() != self.index:
            with self.on_device(self.index):
                return self(steps, *operands)
        forms, programs, numbers = zip(*steps)  # noqa: B905
        if (most := max(programs)) <= self.most_joined:
            try:
                return self._launch(most, forms, programs, numbers, operands)
            except RuntimeError as error:  # As when the stream has only some of the processors.
                _LOG.warning("sparsebn will launch its kernels one at a time: %r", error)
                self.most_joined = 0
        for (form, count, own), tensors in zip(steps, operands, strict=True):
            self._launch(count, (form,), (count,), (own,), (tensors,))
        return None

    def _launch(
        self,
        wanted: int,
        forms: tuple[Form, ...],
        programs: tuple[int, ...],
        numbers: tuple[Any, ...],
        operands: Sequence[Tensors],
    ) -> None:
        groups, bits = [], 0
        for tensors in operands:
            addresses = []
            for tensor in tensors:
                addresses.append(address := 0 if tensor is None else tensor.data_ptr())
                bits |= address
            groups.append(tuple(addresses))
        if (loaded := self.loaded.get(key := (forms, bits % ALIGNMENT == 0))) is None:
            loaded = self.loaded[key] = self._load(*key)
        run, function, metadata, room = loaded
        stream = self.driver.get_current_stream(self.index)
        # As in Triton's own launch, but with no metadata for profilers, nor their hooks.
        run(
            min(wanted, room), 1, 1, stream, function, metadata, None, None, None,
            tuple(groups), programs, numbers, None,
        )  # fmt: skip

    def _load(self, forms: tuple[Form, ...], aligned: bool) -> tuple[Any, ...]:
        """Compile within the forms' registers, or the next limit at which they fit.

        The last item is how many programs a launch may have. A joined one must fit all at once.
        """
        joined, threads = len(forms) > 1, max(form.threads for form in forms)
        early = self.nvidia and self.target.arch >= _OLDEST_TO_START_EARLY and not joined
        source = source_of(Turns(forms, early), aligned)
        # The paired sums and the ReLU's gate count on every rounding being where it is written.
        options = {"num_warps": threads // self.target.warp_size, "enable_fp_fusion": False}
        fewest = _JOINED_REGISTERS if joined else forms[0].registers
        for limit in (limit for limit in _REGISTER_LIMITS if limit >= fewest):
            own = {"maxnreg": limit, "launch_pdl": early, "launch_cooperative_grid": joined}
            variant = triton.compile(source, self.target, options | own if self.nvidia else options)
            variant[1, 1, 1]  # Builds the launcher and loads the code, but launches nothing.
            self.variants.append(variant)
            if variant.n_spills <= HARMLESS_SPILLS or not self.nvidia:
                break
        room = self.processors * (2**16 // (threads * limit)) if joined else 2**31
        return variant.run, variant.function, variant.packed_metadata, room


class Interpreter:
    """Stands in for a launcher under TRITON_INTERPRET=1, where kernels run on CPU tensors."""

    processors = 2

    def __call__(self, steps: Sequence[Step], *operands: Tensors) -> None:
        for (form, programs, numbers), tensors in zip(steps, operands, strict=True):
            assert dtypes_of(tensors) == form.dtypes  # A launcher takes this on trust.
            with np.errstate(all="ignore"):
                _interpret[programs,](form, tensors, numbers)


def dtypes_of(tensors: Tensors) -> Dtypes:
    return tuple([None if tensor is None else tensor.dtype for tensor in tensors])


@triton.jit
def _interpret(form: tl.constexpr, tensors: tl.tuple, numbers: tl.tuple) -> None:
    form.kernel((tl.program_id(0), tl.num_programs(0)), *tensors, *numbers, *form.constants)


@triton.jit
def _nothing(role: tl.tuple, tensor: tl.tensor) -> None:
    pass
