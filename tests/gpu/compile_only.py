"""Compiles the kernels for a GPU that need not exist, and holds their machine code to its costs.

Run as `python -m tests.gpu.compile_only sm_90`. The public functions run as usual, so the variants
are the real ones, but the launcher does nothing. It prints a line for each kernel. With `common`
as a second argument it stops after the cases that networks mostly use.
"""

import ast
import sys
from typing import NamedTuple

import torch
import triton
from triton.compiler.code_generator import CodeGenerator

import sparsebn as sb
from benchmarks import absent_gpu
from sparsebn import dense
from sparsebn.backends.gpu.launch import HARMLESS_SPILLS
from tests.gpu.machine_code import costs_of

SUMMING, WRITING = ("measure", "sum_gradients"), ("normalize", "input_gradient")
MOST_FLOAT64, MOST_SPILLED = 320, 4 * HARMLESS_SPILLS
# A gfx942 has the registers to keep as many threads going at 128 as an NVIDIA card does at 64.
AMD_REGISTERS = 128
OLD_TRITON_REGISTERS = 80


class Case(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    activation: str | None = None
    residual: bool = False
    registers: int = 64
    load: int = 16
    """The bytes in each load."""
    in_flight: int = 64
    """The bytes that each thread has asked for at once."""


CASES = [
    Case((1000, 64), torch.float16, "relu"),
    Case((1000, 64), torch.float16, "relu", residual=True),
    Case((1000, 64), torch.float32, "relu"),
    Case((1000, 64), torch.float32),
    Case((1000, 96), torch.bfloat16, "relu"),
    Case((5, 48, 1000), torch.float16, "relu"),
    Case((5, 48, 1004), torch.float16, load=8),
    Case((5, 48, 1004), torch.float32, "leaky_relu", residual=True),
    Case((5, 48, 49), torch.float32, load=4, in_flight=16),
    Case((1001, 3), torch.float16, "relu", registers=80),
    Case((1001, 5), torch.float32, registers=80),
    Case((1000, 64), torch.float16, "gelu", registers=128, in_flight=32),
    Case((1000, 64), torch.float32, "silu", residual=True, registers=128, in_flight=32),
    Case((1000, 64), torch.float32, "gelu_tanh", registers=128, in_flight=32),
    Case((1000, 64), torch.float64, "relu", registers=80),
    Case((1000, 64), torch.float64, "gelu", registers=128, in_flight=32),
]
COMMON = 6


def step(case, is_test=False):
    x = torch.empty(case.shape, dtype=case.dtype)
    vectors = [torch.empty(case.shape[1])] * 4
    options = {"activation": case.activation, "residual": x if case.residual else None}
    sb.batch_norm_grad(x, x, sb.batch_norm(x, *vectors, is_test, data_layout="NCHW", **options))


def faults(case, kernel, costs, allowance):
    """The names of the promises that this kernel breaks."""
    promises = {"spills": costs.spilled <= MOST_SPILLED, "float64": costs.float64 <= MOST_FLOAT64}
    if kernel in SUMMING + WRITING:
        halved = kernel == "sum_gradients" and case.dtype.itemsize == 2
        wide = [size for size in costs.in_flight if size >= min(case.load, 8 if halved else 16)]
        promises["loads in flight"] = sum(wide) >= case.in_flight
        promises["registers"] = costs.registers <= max(case.registers, allowance)
        if case.dtype == torch.float64:
            del promises["float64"]
        else:
            streaming = costs.float64 if kernel in WRITING else costs.float64_in_loop
            promises["no float64 for each element"] = streaming == 0
    return [promise for promise, kept in promises.items() if not kept]


def refuse_lost_assignments():
    """Triton carries a name out of a loop only if the first round changes its value.

    With `a = b` before a loop and again inside it, later rounds therefore leave `a` as it was. The
    interpreter runs the loop as Python, so only a device would show that.
    """
    find = CodeGenerator._find_carries

    def checked(generator, loop, before, ignore=frozenset()):
        carried, *rest = find(generator, loop, before, ignore)
        names = (node for line in loop.body for node in ast.walk(line) if type(node) is ast.Name)
        assigned = {name.id for name in names if type(name.ctx) is ast.Store}
        assert not (lost := assigned & {*before} - {*carried, *ignore}), f"a loop loses {lost}"
        return carried, *rest

    CodeGenerator._find_carries = checked


def main(target, extent="all"):
    refuse_lost_assignments()
    launched = []
    driver = absent_gpu.driver_for(absent_gpu.TARGETS[target])
    driver.launcher_cls = lambda source, metadata: lambda *_: launched.append(source.name)
    variants, broken = absent_gpu.install(driver).launch.variants, []
    allowance = AMD_REGISTERS if target.startswith("gfx") else 0
    if triton.__version__.startswith("3.6."):
        allowance = max(allowance, OLD_TRITON_REGISTERS)
    for case in CASES if extent == "all" else CASES[:COMMON]:
        variants.clear()
        step(case)
        for kernel in {variant.name: variant for variant in variants}.values():
            costs = costs_of(kernel)
            print(*case[:4], kernel.name, costs)
            if found := faults(case, kernel.name, costs, allowance):
                broken.append(f"{found}: {case[:4]} {kernel.name} {costs}")
    assert not broken, "\n".join(broken)

    variants.clear()
    for rows in (0, 1, 16, 99_999, 2**24):
        launched.clear()
        step(CASES[0]._replace(shape=(rows, 64)))
        assert len(launched) == 6
    step(CASES[5]._replace(shape=(77, 48, 24)))
    assert not variants, "a row count or a run's length caused a compile"

    launched.clear()
    step(CASES[0], is_test=True)
    assert launched[:2] == ["from_running", "normalize"]
    assert len(launched) == 5

    from sparsebn.torch import BatchNorm  # Only now does it find the absent GPU's backend.

    layer, x = BatchNorm(64), torch.empty(CASES[0].shape, dtype=CASES[0].dtype)
    layer(x, activation="relu")
    variants.clear()
    layer(x, activation="relu")
    assert not variants, "a step after the first compiled, which a graph's capture would not allow"
    assert layer.num_batches_tracked == 0, "the count took a launch of its own"

    for dtype in (torch.float16, torch.bfloat16):
        variants.clear()
        layer.to(dtype)(x, activation="relu")
        (merging,) = variants
        assert merging.src.signature["report"] == "constexpr", "the layer allocated a report"
        assert merging.src.signature["scale"].endswith("16"), "the weights took launches to widen"

    if extent == "all":
        compile_the_rest(variants)
    print("all costs hold")


def compile_the_rest(variants):
    """The rarer variants need only compile, and fit their registers."""
    step(CASES[0]._replace(shape=(2**24 + 1, 64)))
    step(CASES[5]._replace(shape=(2**15, 48, 1000)))
    step(CASES[0]._replace(shape=(9, 5, 7)))
    x, vector = torch.empty(9 * 64 + 1)[1:].view(9, 64), torch.empty(64)
    result = sb.batch_norm(x, residual=x.double(), activation="silu", epsilon=0.0)
    result.reserve_space.table = result.reserve_space.table[:7]
    sb.batch_norm_grad(x, x.half(), result)
    dense.native_batch_norm_backward(x, x, *[vector] * 5, True, 1e-5)
    last = {variant.src.hash(): variant for variant in variants}
    assert all(costs_of(variant).spilled <= MOST_SPILLED for variant in last.values())


if __name__ == "__main__":
    main(*sys.argv[1:])
