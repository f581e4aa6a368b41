"""A Triton driver for a GPU that is not there: kernels are compiled and launched, but never run."""

from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_89": GPUTarget("cuda", 89, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


def install(target: GPUTarget, launcher: Any = lambda source, metadata: _nothing) -> None:
    """`launcher` makes the function that would launch a kernel."""
    properties = SimpleNamespace(multi_processor_count=128)
    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: 0,
        get_current_stream=lambda index: 0,
        get_device_interface=lambda: SimpleNamespace(
            device=nullcontext, get_device_properties=lambda index: properties
        ),
        launcher_cls=launcher,
        utils=SimpleNamespace(
            get_device_properties=lambda index: {"max_shared_mem": 48 * 1024},
            load_binary=lambda *arguments: (1, 1, 0, 0, 1024),
            unload_module=_nothing,
        ),
    )
    triton.runtime.driver.set_active(driver)


def _nothing(*arguments: Any) -> None:
    pass
