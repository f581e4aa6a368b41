"""The Triton kernels, run by the interpreter and built by the compiler."""

import os
import subprocess
import sys

import pytest

from tests.support import ROOT, run_python

pytest.importorskip("torch")
pytest.importorskip("triton")

# The oldest Triton that is supported, if CI has installed it beside the newest.
VERSIONS = {"installed": ""}
if "SPARSEBN_OLD_TRITON" in os.environ:
    VERSIONS["oldest"] = os.environ["SPARSEBN_OLD_TRITON"]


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


@pytest.mark.parametrize(
    ("version", "tests"),
    [("installed", f"tests/conformance/test_{part}.py") for part in ("accuracy", "rules", "dense")]
    + [("installed", "tests/torch/test_layer.py")]
    + [("oldest", "tests/conformance/test_rules.py")] * ("oldest" in VERSIONS),
)
def test_under_the_interpreter(version, tests):
    environment = {"TRITON_INTERPRET": "1", "SPARSEBN_TEST_ARRAYS": "cpu"}
    assert " passed" in run(version, "pytest", "-q", "-p", "no:cacheprovider", tests, **environment)


def test_the_interpreter_really_gets_cpu_tensors():
    check = "import torch, sparsebn.backends as b; print(type(b.backend_for(torch.ones(1))))"
    assert "GpuBackend" in run_python(check, TRITON_INTERPRET="1")


@pytest.mark.parametrize(
    ("version", "target"),
    [("installed", target) for target in ("sm_80", "sm_90", "gfx942")]
    + [("oldest", "sm_90")] * ("oldest" in VERSIONS),
)
def test_every_variant_compiles_to_wide_loads_without_spills(version, target):
    assert "variants" in run(version, "tests.gpu.compile_only", target)
