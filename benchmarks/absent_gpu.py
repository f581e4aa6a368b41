"""A GPU that is not there: kernels are compiled and dispatched for CPU tensors, but never run."""

import re
import subprocess
import tempfile
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget

from sparsebn import backends

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_89": GPUTarget("cuda", 89, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


class Device(NamedTuple):
    type: str = "cuda"
    index: int = 0


def driver_for(target: GPUTarget) -> Any:
    """A Triton driver whose launcher does nothing."""
    properties = SimpleNamespace(multi_processor_count=128)
    return SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: 0,
        get_current_stream=lambda index: 0,
        get_device_interface=lambda: SimpleNamespace(
            device=nullcontext, get_device_properties=lambda index: properties
        ),
        launcher_cls=lambda source, metadata: _nothing,
        utils=SimpleNamespace(
            get_device_properties=lambda index: {"max_shared_mem": 48 * 1024},
            load_binary=_load_binary if target.backend == "cuda" else lambda *_: (1, 1, 0, 0, 1024),
            unload_module=_nothing,
        ),
    )


def install(driver: Any) -> Any:
    """Send CPU tensors to the GPU backend, and give that. Import sparsebn.torch afterwards."""
    triton.runtime.driver.set_active(driver)
    backend = backends.tensor_backend(Device())
    backend.device = torch.device("cpu")
    backends.tensor_backend = lambda device: backend
    return backend


def dump(cubin: bytes, *options: str) -> str:
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, *options, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def _load_binary(name: str, cubin: bytes, shared: int, index: int) -> tuple[int, ...]:
    """(module, function, registers, spilled words, the most threads)."""
    usage = dict(re.findall(r"(REG|STACK|LOCAL):(\d+)", dump(cubin, "-res-usage")))
    return 1, 1, int(usage["REG"]), (int(usage["STACK"]) + int(usage["LOCAL"])) // 4, 1024


def _nothing(*arguments: Any) -> None:
    pass
