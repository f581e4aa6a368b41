"""A pytest plugin that compiles the kernels for an NVIDIA card, and runs their PTX on CPU tensors.

SPARSEBN_SIMULATED_GPU names the target, such as sm_89.
"""

import os

from benchmarks import absent_gpu
from sparsebn.backends.gpu.launch import Launcher
from tests.gpu import ptx_machine


class Simulator(Launcher):
    def __call__(self, steps, *operands):
        for step, tensors in zip(steps, operands, strict=True):
            self.tensors = [tensor for tensor in tensors if tensor is not None]
            super().__call__([step], tensors)


def launcher_for(source, metadata):
    def launch(programs, _y, _z, _stream, _function, _packed, _info, _enter, _exit, *arguments):
        variant = next(each for each in simulator.variants if each.run is launch)
        kinds, threads = source.signature.values(), metadata.num_warps * ptx_machine.WARP
        given = zip(kinds, arguments, strict=True)
        parameters = [float(v) if kind == "fp64" else v for kind, v in given if kind != "constexpr"]
        ptx = variant.asm["ptx"]
        ptx_machine.run(ptx, programs, threads, metadata.shared, parameters, simulator.tensors)

    return launch


driver = absent_gpu.driver_for(absent_gpu.TARGETS[os.environ["SPARSEBN_SIMULATED_GPU"]])
driver.launcher_cls = launcher_for
backend = absent_gpu.install(driver)
simulator = backend.launch = Simulator(0)
