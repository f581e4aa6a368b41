"""What is launched: one kernel, or on an NVIDIA card several that take turns.

A launch of several is cooperative: the driver starts all its programs at once, or refuses. So they
can wait for each other between the turns, and within one each plays some of the kernel's programs.

A kernel lists its role, which is (program, programs), then its tensors, numbers and constants.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from triton.compiler import ASTSource

Dtypes = tuple[torch.dtype | None, ...]

ALIGNMENT = 16

_POINTERS = {
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
    torch.float64: "*fp64",
    torch.int64: "*i64",
    None: "constexpr",
}
_NUMBERS = {tl.int64: "i64", tl.float64: "fp64"}

# Two special registers point to the driver's record for the launch. Its second word is a counter.
_COUNTER_ADDRESS = tl.constexpr(
    """{
    .reg .b32 low, high;
    mov.u32 high, %envreg1;
    mov.u32 low, %envreg2;
    mov.b64 $0, {low, high};
    add.u64 $0, $0, 4;
    }"""
)


@dataclass(frozen=True, eq=False)
class Form:
    """A kernel for tensors of these dtypes. Made once for each value, so that it hashes fast."""

    kernel: Any
    dtypes: Dtypes
    constants: tuple[Hashable, ...]
    threads: int
    registers: int = 255


form_of = cache(Form)

Step = tuple[Form, int, tuple[float, ...]]
"""A turn that lacks only its tensors: the form, how many programs it has, and their numbers."""


@dataclass(frozen=True)
class Turns:
    forms: tuple[Form, ...]
    early: bool = False
    """Whether the launch may start while the one before it still runs."""

    @property
    def constants(self) -> Any:
        return tl.tuple([tl.tuple(list(map(tl.constexpr, form.constants))) for form in self.forms])

    @property
    def name(self) -> str:
        return "__".join(form.kernel.__name__ for form in self.forms)

    @property
    def cache_key(self) -> str:
        """For Triton's cache on disk, which would not otherwise notice a change to a kernel."""
        return f"{self} {[form.kernel.cache_key for form in self.forms]}"


def source_of(turns: Turns, aligned: bool) -> Any:
    fixed: dict[tuple[int, ...], Any] = {(3,): turns}
    attributes = {}
    for turn, form in enumerate(turns.forms):
        for place, dtype in enumerate(form.dtypes):
            if dtype is None:
                fixed[0, turn, place] = None
            elif aligned:
                attributes[0, turn, place] = [["tt.divisibility", ALIGNMENT]]
    signature = {
        "tensors": tuple(tuple(map(_POINTERS.get, form.dtypes)) for form in turns.forms),
        "programs": ("i32",) * len(turns.forms),
        "numbers": tuple(_number_types(form.kernel) for form in turns.forms),
        "turns": "constexpr",
    }
    return ASTSource(take_turns, signature, fixed, attributes)


def _number_types(kernel: Any) -> tuple[str, ...]:
    return tuple(_NUMBERS[each] for each in kernel.fn.__annotations__.values() if each in _NUMBERS)


@triton.jit(repr=lambda call: call.constants["turns"].name)
def take_turns(
    tensors: tl.tuple, programs: tl.tuple, numbers: tl.tuple, turns: tl.constexpr
) -> None:
    """The first three have an item for each turn."""
    if turns.early:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()  # For the launch before this one to end.
    own, present = tl.program_id(0), tl.num_programs(0)
    if len(programs) == 1:
        _play(turns, 0, (own, present), tensors, numbers)
    else:
        for turn in tl.static_range(len(programs)):
            if turn > 0:
                _wait_for_all()
            # What the compiler hoists out of this loop costs more in registers than it saves.
            for program in tl.range(own, programs[turn], present, disable_licm=True):
                _play(turns, turn, (program, programs[turn]), tensors, numbers)


@triton.jit
def _play(
    turns: tl.constexpr, turn: tl.constexpr, role: tl.tuple, tensors: tl.tuple, numbers: tl.tuple
) -> None:
    turns.forms[turn].kernel(role, *tensors[turn], *numbers[turn], *turns.constants[turn])


@triton.jit
def _wait_for_all() -> None:
    """The arrivals add up to 2**31, so the last flips the counter's sign, and nothing resets it."""
    address = tl.inline_asm_elementwise(_COUNTER_ADDRESS, "=l", [], tl.int64, True, 1)
    counter = address.to(tl.pointer_type(tl.int32))
    arrival = tl.where(tl.program_id(0) == 0, -(2**31) + 1 - tl.num_programs(0), 1)
    tl.debug_barrier()
    before = tl.atomic_add(counter, arrival, sem="release")
    while (tl.atomic_add(counter, 0, sem="acquire") ^ before) >= 0:
        pass
