"""Launches through Triton's own C launcher, into a libcuda that only records what it is given.

Run as `python -m tests.gpu.real_launcher`. Every launch must arrive with its grid, its stream, and
the bytes that the compiled kernel's parameters call for.
"""

import ctypes
import os
import re
import shutil
import struct
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
import triton
from triton.backends.nvidia import driver as nvidia

import sparsebn as sb
from benchmarks import absent_gpu
from sparsebn import backends

STREAM = 0x7F00_0000_1234
WORKING_FUNCTIONS = """
int (*on_launch)(void *, long, void *);
int cuLaunchKernelEx(void *config, long f, void *values) { return on_launch(config, f, values); }
int cuCtxGetCurrent(long *context) { *context = 1; return 0; }
int cuModuleLoadData(long *module) { *module = 1; return 0; }
int cuModuleGetFunction(long *function) { static long count; *function = ++count; return 0; }
int cuFuncGetAttribute(int *value, int which) { *value = which == 0 ? 1024 : 0; return 0; }
int cuDeviceGetAttribute(int *value) { *value = 49152; return 0; }
"""


def build_libcuda(folder):
    header = Path(nvidia.include_dirs[0], "cuda.h").read_text()
    others = {*re.findall(r"\bcu[A-Z]\w+", header)} - {*re.findall(r"\w+", WORKING_FUNCTIONS)}
    source = WORKING_FUNCTIONS + "".join(f"int {name}() {{ return 0; }}\n" for name in others)
    path = f"{folder}/libcuda.so.1"
    command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", path, "-x", "c", "-"]
    subprocess.run(command, input=source, text=True, check=True)
    os.environ["TRITON_LIBCUDA_PATH"] = folder
    return ctypes.CDLL(path)


def check_launches(libcuda):
    driver, current = absent_gpu.driver_for(absent_gpu.TARGETS["sm_89"]), [1]

    @contextmanager
    def on_device(index):
        current.append(index)
        yield
        current.pop()

    interface = driver.get_device_interface()
    interface.device, driver.get_device_interface = on_device, lambda: interface
    driver.get_current_device = lambda: current[-1]  # Another than the tensors' own.
    driver.get_current_stream = lambda index: STREAM + index
    driver.utils, driver.launcher_cls = nvidia.CudaUtils(), nvidia.CudaLauncher
    backend = absent_gpu.install(driver)
    launcher, sent, arrived = backend.launch, [], []

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_long, ctypes.POINTER(ctypes.c_void_p))
    def on_launch(config, function, parameters):
        variant = next(variant for variant in launcher.variants if variant.function == function)
        entry = re.search(r"\.entry \w+\((.*?)\)", variant.asm["ptx"], re.DOTALL)[1]
        sizes = [int(bits) // 8 for bits in re.findall(r"\.param \.[a-z](\d+)", entry)]
        values = [ctypes.string_at(parameters[at], size) for at, size in enumerate(sizes)]
        *shape, _, stream = struct.unpack("7IP", ctypes.string_at(config, 40))
        arrived.append((variant.name, current[-1], stream, shape, values[:-2]))  # Less its scratch.
        return 0

    def launch(steps, *operands):
        for (form, programs, numbers), tensors in zip(steps, operands, strict=True):
            values = [tensor.data_ptr() for tensor in tensors if tensor is not None]
            packed = [struct.pack("d" if type(v) is float else "q", v) for v in (*values, *numbers)]
            shape = [programs, 1, 1, form.threads, 1, 1]
            sent.append((form.kernel.__name__, 0, STREAM, shape, packed))
        launcher(steps, *operands)

    ctypes.c_void_p.in_dll(libcuda, "on_launch").value = ctypes.cast(
        on_launch, ctypes.c_void_p
    ).value
    backend.launch, launch.processors = launch, launcher.processors
    vector = torch.empty(64)
    for rows, is_test in [(5000, False), (3, False), (70, True)]:
        x = torch.empty(rows, 64, dtype=torch.float16)
        result = sb.batch_norm(x, vector, vector, None, vector, is_test, activation="relu")
        sb.batch_norm_grad(x, x, result)
    assert len(sent) == 17
    assert arrived == sent
    assert current == [1]


def check_that_a_missing_compiler_is_noticed(folder):
    driver = absent_gpu.driver_for(absent_gpu.TARGETS["sm_89"])
    driver.launcher_cls = lambda source, metadata: nvidia.CudaUtils()
    triton.runtime.driver.set_active(driver)
    os.environ["CC"] = f"{folder}/cc"  # Triton remembers the name, so the file appears afterwards.
    with mock.patch.dict(os.environ, TRITON_CACHE_DIR=f"{folder}/cache"):
        assert backends.tensor_backend(absent_gpu.Device(index=1)) is None
    os.symlink(shutil.which("cc"), os.environ["CC"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        library = build_libcuda(scratch)
        check_that_a_missing_compiler_is_noticed(scratch)
        check_launches(library)
    print("all launches arrived")
