"""Compiles every kernel variant for a GPU that need not exist, and inspects its machine code.

Run as `python -m tests.gpu.compile_only sm_90`. The public functions run as usual, but each launch
stops after compiling, so the arguments and their specialization are the real ones.
"""

import itertools
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

import sparsebn as sb
from sparsebn import backends, dense
from sparsebn.backends.gpu.backend import LAUNCH_OPTIONS, GpuBackend

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Compiling(GpuBackend):
    def __init__(self, target):
        super().__init__(torch.device("cpu"))
        self.kernels, self.launches, self.options = {}, 0, LAUNCH_OPTIONS[target.backend]

    def launch(self, kernel, grid, *arguments):
        compiled = kernel.warmup(*arguments, grid=grid, **self.options)
        self.kernels[compiled.hash] = compiled
        self.launches += 1

    def launches_of(self, call, *arguments, **options):
        before = self.launches
        return call(*arguments, **options), self.launches - before


def exercise(backend, shape, dtype, fusions):
    x = torch.empty(shape, dtype=dtype)
    vectors = [torch.empty(shape[1], dtype=getattr(torch, sb.statistics_dtype(dtype).name))] * 4
    for is_test, (activation, residual) in itertools.product((False, True), fusions):
        options = {"activation": activation, "residual": x if residual else None}
        result, forward = backend.launches_of(
            sb.batch_norm, x, *vectors, is_test, data_layout="NCHW", **options
        )
        _, backward = backend.launches_of(sb.batch_norm_grad, x, x, result)
        assert (forward, backward) == (1 if is_test else 3, 3)
    _, forward = backend.launches_of(dense.native_batch_norm, x, *vectors, True, 0.1, 1e-5)
    _, backward = backend.launches_of(
        dense.native_batch_norm_backward, x, x, *vectors[:3], *vectors[:2], True, 1e-5
    )
    assert (forward, backward) == (3, 3)


def spills(kernel):
    if "amdgcn" in kernel.asm:
        return int(re.search(r"\.vgpr_spill_count:\s*(\d+)", kernel.asm["amdgcn"])[1])
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return sum(map(int, re.findall(r"(?:STACK|LOCAL):(\d+)", usage)))


def loop_loads(kernel):
    """The load instructions in the blocks that LLVM's comments mark as part of a loop."""
    code = kernel.asm["amdgcn" if "amdgcn" in kernel.asm else "ptx"]
    blocks = re.split(r"^(?:\.LBB|\$L__BB|(?:;|//) %bb\.)", code, flags=re.MULTILINE)
    loops = "".join(block for block in blocks if re.search("Loop Header|in Loop", block))
    return set(re.findall(r"(?:ld\.global|(?:global|buffer)_load_)\S+", loops))


def main(name):
    driver = SimpleNamespace(
        get_current_target=lambda: TARGETS[name],
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    backend = Compiling(TARGETS[name])
    backends.tensor_backend = lambda device: backend

    fusions = [(None, False), ("relu", False), ("relu", True)]
    for dtype in DTYPES:
        exercise(backend, (1001, 3), dtype, fusions)
        exercise(backend, (5, 48, 1024), dtype, fusions)
    exercise(backend, (300, 1024), torch.float16, fusions[1:2])
    for kernel in backend.kernels.values():
        if kernel.name not in ("from_batch", "merge_gradients"):
            loads = loop_loads(kernel)
            assert loads, kernel.name
            wide = all(re.search(r"v4\.[bfu]32|v2\.[bfu]64|dwordx4", load) for load in loads)
            assert wide, (kernel.name, loads, kernel.src.signature)

    count = len(backend.kernels)
    for shape in [(0, 3), (1, 3), (16, 3), (99_999, 3), (2**30, 3), (77, 48, 1024)]:
        exercise(backend, shape, torch.float16, fusions)
    # HIP has one more set of variants, for tensors over 2 GB.
    assert len(backend.kernels) == count or name == "gfx942", "a row count caused a compile"

    for shape in [(9, 5, 7), (9, 5, 49)]:  # Runs that 16-byte loads would straddle.
        exercise(backend, shape, torch.float16, fusions[1:2])
    for kernel in backend.kernels.values():
        assert spills(kernel) == 0, (kernel.name, kernel.src.signature)
    print(f"{len(backend.kernels)} variants")


if __name__ == "__main__":
    main(sys.argv[1])
