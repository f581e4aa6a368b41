import os
import subprocess
import sys
import textwrap
from contextlib import nullcontext
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import sparsebn as sb
from sparsebn.core import activation_of
from sparsebn.dtypes import numpy_dtype
from sparsebn.testing import reference_batch_norm

ROOT = Path(__file__).parents[1]
CLOUDS = Path(os.environ.get("SPARSEBN_CLOUDS", ROOT.parent / "shared" / "clouds"))
WINDOWS = os.name == "nt"
DTYPES = ["float16", "bfloat16", "float32", "float64"]
KINDS = os.environ.get("SPARSEBN_TEST_ARRAYS", "numpy,cpu").split(",")


class Kind:
    """Makes NumPy arrays, or PyTorch tensors on the device called `name`."""

    def __init__(self, name):
        self.name = name
        self.torch = None if name == "numpy" else pytest.importorskip("torch")

    def __call__(self, array, dtype="float32"):
        """A copy of `array` in `dtype`, with its axes in the same order in memory."""
        if self.torch:
            tensor = self.torch.from_numpy(np.array(array, np.float64))
            return tensor.to(self.name, getattr(self.torch, dtype))
        return np.array(array).astype(numpy_dtype(dtype))

    def warns(self, match):
        """Only the CPU looks at its results, since a GPU would have to wait for them."""
        return nullcontext() if self.on_triton else pytest.warns(RuntimeWarning, match=match)

    def many(self, count):
        """Fewer where the GPU's kernels run on the CPU, and take milliseconds for each tile."""
        return count // 15 if self.emulated else count

    @property
    def emulated(self):
        simulated = "SPARSEBN_SIMULATED_GPU" in os.environ
        return self.name == "cpu" and (simulated or os.environ.get("TRITON_INTERPRET") == "1")

    @property
    def on_triton(self):
        return self.name == "cuda" or self.emulated


def f64(array):
    """A float64 NumPy copy of any array or tensor."""
    return np.array(
        array.detach().double().cpu().numpy() if hasattr(array, "detach") else array, "f8"
    )


def assert_same(actual, expected):
    np.testing.assert_array_equal(f64(actual), f64(expected), strict=np.ndim(expected) > 0)


def assert_close(actual, expected, tolerance=1e-6):
    np.testing.assert_allclose(f64(actual), f64(expected), rtol=tolerance, atol=tolerance)


def draw(shape, seed=0, axis=-1):
    """Normal data with a different mean and deviation in each channel."""
    rng = np.random.default_rng(seed)
    per_channel = [size if at == axis % len(shape) else 1 for at, size in enumerate(shape)]
    return rng.normal(rng.normal(0, 3, per_channel), rng.uniform(0.3, 3, per_channel), shape)


def draw_parameters(channels, seed=1):
    """mean, variance, scale and bias."""
    rng = np.random.default_rng(seed)
    mean, scale, bias = rng.normal(size=(3, channels))
    return mean, rng.uniform(0.5, 2, channels), scale, bias


def draw_cloud(rows=50, channels=4, seed=0, dtype=np.float32, **metadata):
    sites = np.random.default_rng(seed).choice(2 * 9**3, rows, replace=False)
    indices = np.stack(np.unravel_index(sites, (2, 9, 9, 9)))
    values = draw((rows, channels), seed).astype(dtype)
    return sb.SparseCOO(indices, values, (2, 9, 9, 9, channels), **metadata)


def check_exact(x, *parameters, y_grad=None, out=None, **options):
    """Run batch_norm, and its gradient if asked, and hold both to the accuracy guarantee."""
    exact = reference_batch_norm(x, *parameters, **options)
    result = sb.batch_norm(x, *parameters, out=out, **options)
    assert exact.error(result.y) <= 1
    if y_grad is not None:
        gradients = sb.batch_norm_grad(x, y_grad, result)
        activation, gated = activation_of(options.get("activation")), f64(y_grad)
        if activation and not activation.is_smooth:
            gated = gated * np.where(f64(result.y) > 0, 1, activation.slope)
        assert exact.gradient_error(gated, *gradients[:3]) <= 1
        if options.get("residual") is not None and activation in (None, activation_of("relu")):
            assert_same(gradients.residual_grad, gated)
    return result


@cache
def golden(name):
    """The cases recorded from Paddle or PyTorch, as {"<dtype>/<case>": {field: array}}."""
    cases = {}
    with np.load(ROOT / "tests" / "golden" / f"{name}.npz") as arrays:
        for key in set(arrays) - {"version"}:
            case, _, field = key.rpartition("/")
            cases.setdefault(case, {})[field] = arrays[key]
    return dict(sorted(cases.items()))


def run_python(code, *, timeout=200, cwd=ROOT, **environment):
    """What a fresh interpreter prints. It must exit cleanly."""
    process = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env=os.environ | environment,
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout.strip()
