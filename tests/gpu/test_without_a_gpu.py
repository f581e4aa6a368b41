"""The Triton kernels: interpreted, compiled, simulated, and sent to the launcher."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT, run_python

pytest.importorskip("torch")
pytest.importorskip("triton")

pytestmark = pytest.mark.slow

# The oldest Triton that is supported, if CI has installed it beside the newest.
VERSIONS = {"installed": ""}
if "SPARSEBN_OLD_TRITON" in os.environ:
    VERSIONS["oldest"] = os.environ["SPARSEBN_OLD_TRITON"]

EDGES = "tests/gpu/kernel_edges.py"
LAYER = ["tests/torch/test_layer.py", "-k", "not ordinary_tensors"]  # Those are large.
CONFORMANCE = [
    f"tests/conformance/test_{part}.py"
    for part in ("accuracy", "activations", "rules", "dense", "per_cloud")
]


def run(version, *arguments, **environment):
    search_path = os.pathsep.join(filter(None, [VERSIONS[version], os.environ.get("PYTHONPATH")]))
    process = subprocess.run(
        [sys.executable, "-m", *arguments],
        env=os.environ | {"PYTHONPATH": search_path} | environment,
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout[-5000:] + process.stderr[-5000:]
    return process.stdout


def assert_passes(version, plugin, tests, **environment):
    arguments = "pytest", "-q", "-p", "no:cacheprovider", "-p", f"tests.gpu.{plugin}", *tests
    assert " passed" in run(version, *arguments, SPARSEBN_TEST_ARRAYS="cpu", **environment)


@pytest.mark.parametrize("tests", [[EDGES, *LAYER], CONFORMANCE[:1], CONFORMANCE[1:]])
def test_under_the_interpreter(tests):
    assert_passes("installed", "faithful_interpreter", tests, TRITON_INTERPRET="1")


@pytest.mark.parametrize(
    ("version", "target", "chosen"),
    [("installed", "sm_89", "")] + [("oldest", "sm_90", "pivot or sums")] * ("oldest" in VERSIONS),
)
def test_compiled_and_run_on_a_simulated_gpu(version, target, chosen):
    assert_passes(version, "simulated_gpu", [EDGES, "-k", chosen], SPARSEBN_SIMULATED_GPU=target)


@pytest.mark.parametrize(
    ("version", "target", "extent"),
    [("installed", "sm_89", "all")]
    + [("installed", target, "common") for target in ("sm_80", "sm_90", "gfx942")]
    + [("oldest", "sm_90", "common")] * ("oldest" in VERSIONS),
)
def test_the_machine_code_keeps_to_its_costs(version, target, extent):
    assert "all costs hold" in run(version, "tests.gpu.compile_only", target, extent)


@pytest.mark.skipif(not shutil.which("cc"), reason="Triton's launcher needs a C compiler")
@pytest.mark.parametrize("version", VERSIONS)
def test_through_tritons_own_launcher(version):
    assert "all launches arrived" in run(version, "tests.gpu.real_launcher")


def test_a_device_that_triton_cannot_use_has_no_backend():
    code = """
        import logging, sys, triton
        from benchmarks.absent_gpu import Device, GPUTarget, driver_for
        from sparsebn.backends import tensor_backend

        logging.basicConfig(stream=sys.stdout)
        for index, capability, version in [(0, 75, "3.6.0"), (1, 80, "3.5.1"), (2, 80, "3.10.0")]:
            triton.runtime.driver.set_active(driver_for(GPUTarget("cuda", capability, 32)))
            triton.__version__ = version
            print(type(tensor_backend(Device(index=index))).__name__)
    """
    old_card, nothing, old_triton, nothing_again, backend = run_python(code).splitlines()
    assert "compute capability 8.0" in old_card
    assert "older than 3.6" in old_triton
    assert (nothing, nothing_again, backend) == ("NoneType", "NoneType", "GpuBackend")
