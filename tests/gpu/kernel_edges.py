"""What is particular to the Triton kernels, on a GPU, a simulated one, or the interpreter."""

from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import sparsebn as sb
from sparsebn import backends, core
from sparsebn.backends.gpu import tiles
from sparsebn.backends.gpu.plan import GpuPlan
from sparsebn.backends.gpu.steps import measuring
from sparsebn.backends.interface import NO_UPDATE
from sparsebn.backends.tables import TABLE_ROWS
from sparsebn.testing import reference_batch_norm
from tests.support import assert_close, assert_same, check_exact, draw, draw_parameters, f64

FLOATS = "float32", "float64"


@pytest.fixture
def fresh_tilings():
    def forget():
        GpuPlan.forward_steps.cache_clear()
        GpuPlan.backward_steps.cache_clear()

    forget()
    yield
    forget()


def test_a_pivot_that_the_sampled_rows_mislead(kind):
    # Under the interpreter, every sampled row is one of the few that stand out.
    rng, row = np.random.default_rng(0), np.arange(4096)[:, None]
    x = kind(np.where(row % 32 == 0, 1e3, 1.0) * rng.uniform(1, 2, 64))
    assert_close(f64(check_exact(x).variance_out) / f64(x).var(axis=0), 1, 2.5e-7)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_an_outlier_does_not_magnify_the_sums_roundings(kind, dtype):
    # Few distinct values make the roundings repeat, and the outlier is 130 deviations out.
    rng, row = np.random.default_rng(1), np.arange(32768)[:, None]
    x = rng.uniform(-1, 1, (3, 8))[row % 3, np.arange(8)]
    x[:, 4:] += 1e5 if dtype == "float32" else 30
    x[7] += 100
    y_grad = np.broadcast_to(rng.uniform(1, 9, 8), x.shape)
    x, y_grad = kind(x, dtype), kind(y_grad, dtype)
    gradients = sb.batch_norm_grad(x, y_grad, sb.batch_norm(x))
    assert reference_batch_norm(x).gradient_error(y_grad, *gradients[:3]) <= 0.25


@pytest.mark.parametrize("shape", [(301, 3), (3, 3, 40)])
def test_sums_beyond_float32_leave_the_other_channels_alone(kind, shape):
    per_channel = 3, *[1] * (len(shape) - 2)
    x, y_grad = draw(shape, 0, 1), np.abs(draw(shape, 1, 1)) * (-1) ** np.indices(shape)[0]

    def run(x, y_grad):
        x, y_grad = kind(x), kind(y_grad)
        result = check_exact(x, y_grad=y_grad, data_layout="NCL")
        return result.y[:, 1], sb.batch_norm_grad(x, y_grad, result).x_grad[:, 1]

    x_sizes, g_sizes = np.reshape([[1e30, 1, 1], [1e35, 1, 1e-33]], (2, *per_channel))
    extreme = run(x * x_sizes, y_grad * g_sizes)
    for ours, expected in zip(extreme, run(x, y_grad), strict=True):
        assert_same(ours, expected)


@pytest.mark.parametrize(
    ("x_size", "g_size"), [(1e-30, 1e-42), (1e-41, 1e-20), (1e37, 1e37), (1e37, 1e20), (1, 1e-37)]
)
@pytest.mark.parametrize("is_test", [False, True])
def test_gradients_at_the_ends_of_float32(kind, x_size, g_size, is_test):
    x, y_grad = kind(draw((90, 4)) * x_size), kind(draw((90, 4), 1) * g_size)
    vectors = (f64(x).mean(axis=0), f64(x).var(axis=0)) if is_test else (None, None)
    vectors = [v if v is None else kind(v, "float64") for v in (*vectors, np.full(4, 1e-3), None)]
    exact = reference_batch_norm(x, *vectors, is_test, epsilon=0)
    result = sb.batch_norm(x, *vectors, is_test, epsilon=0)
    x_grad = sb.batch_norm_grad(x, y_grad, result).x_grad
    assert exact.error(result.y) <= 1
    assert exact.gradient_error(y_grad, x_grad, *exact.gradients(y_grad)[1:]) <= 1


@pytest.mark.parametrize(
    "shape", [(3, 2, inner) for inner in (16, 18, 20, 49)] + [(70, 24), (9, 96), (9, 259)]
)
def test_every_width_of_load(kind, shape):
    x, y_grad = (kind(draw(shape, seed, 1), "float16") for seed in range(2))
    check_exact(x, y_grad=y_grad, data_layout="NCL", activation="relu")


def test_arrays_that_start_at_any_address(kind):
    x, y_grad = (kind(draw((601, 1), seed))[1:].reshape(75, 8) for seed in range(2))
    check_exact(x, y_grad=y_grad)


@pytest.mark.parametrize("shape", [(301, 3), (3, 2, 40)])
def test_64_bit_offsets(kind, shape, fresh_tilings, monkeypatch):
    monkeypatch.setattr(tiles, "_MAX_INT32_SIZE", 0)
    x, y_grad = (kind(draw(shape, seed, 1)) for seed in range(2))
    check_exact(x, y_grad=y_grad, data_layout="NCL")


def test_remembered_steps_serve_only_their_own_kind_of_call(kind):
    x, y_grad = draw((40, 8)), draw((40, 8), 1)
    for vectors, gradient, epsilon in product(FLOATS, FLOATS, (1e-5, 0.5)):
        parameters = [kind(vector, vectors) for vector in draw_parameters(8)]
        for is_test in (False, True):
            options = {"y_grad": kind(y_grad, gradient), "epsilon": epsilon}
            check_exact(kind(x), *parameters, is_test, **options)


def test_more_parts_than_one_tile_of_them(kind):
    x = kind(draw((5200, 33)))  # The interpreter merges 8 parts at a time, and here are 32.
    check_exact(x, y_grad=kind(draw((5200, 33), 1)))


@pytest.mark.parametrize(("channels", "parts"), [(200, 4), (100_001, 8)])
def test_few_rows_of_many_channels_make_few_parts(channels, parts):
    layout = 2, channels, 1
    form = measuring(tiles.pattern_of(layout), torch.float16, False)
    assert tiles.share_out(form, layout, 132)[1] == parts


def test_a_table_without_this_backends_rows(kind):
    x, y_grad = kind(draw((50, 3))), kind(draw((50, 3), 1))
    result = sb.batch_norm(x, activation="relu")
    expected = sb.batch_norm_grad(x, y_grad, result)
    result.reserve_space.table = result.reserve_space.table[:TABLE_ROWS].clone()
    for ours, whole in zip(sb.batch_norm_grad(x, y_grad, result)[:3], expected, strict=False):
        assert_same(ours, whole)


def test_peers_who_hold_the_same_rows(kind):
    twin = SimpleNamespace(gather=lambda moments: moments.repeat(2, 1), add=lambda sums: 2 * sums)
    x, y_grad = kind(1e5 + draw((50, 3))), kind(draw((50, 3), 1))
    y, _, reserve = core.forward(x, 1, (None,) * 4, 1e-5, NO_UPDATE, peers=twin)
    exact = reference_batch_norm(x)
    assert exact.error(y) <= 1
    assert exact.gradient_error(y_grad, *core.backward(x, y_grad, reserve)[:3]) <= 1


def test_these_tests_reach_the_kernels(kind):
    assert type(backends.backend_for(kind([[1.0]]))).__name__ == "GpuBackend"
