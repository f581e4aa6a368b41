"""The accuracy guarantee, on every backend, for ordinary data and for hostile data."""

import numpy as np
import pytest

import sparsebn as sb
from sparsebn import dense
from sparsebn.testing import reference_batch_norm
from tests.support import DTYPES, assert_same, check_exact, draw, draw_parameters, f64

SHAPES = {
    "NHWC": [(2, 1), (37, 3), (300, 16), (45, 33), (4, 5, 6, 7)],
    "NCHW": [(3, 5, 7), (2, 3, 4, 4), (37, 4, 7, 7), (2, 2, 3, 11, 17)],
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", SHAPES)
@pytest.mark.parametrize("fusion", ["", "relu", "relu+residual"])
@pytest.mark.parametrize("is_test", [False, True])
def test_forward_and_backward(kind, dtype, layout, fusion, is_test):
    axis = -1 if layout == "NHWC" else 1
    for shape in SHAPES[layout]:
        x, y_grad, residual = (kind(draw(shape, seed, axis), dtype) for seed in range(3))
        check_exact(
            x,
            *(kind(vector) for vector in draw_parameters(shape[axis])),
            is_test,
            y_grad=y_grad,
            data_layout=layout,
            activation="relu" if fusion else None,
            residual=residual if "residual" in fusion else None,
        )


@pytest.mark.parametrize("shape", [(9, 1030), (23_000, 3), (1, 2, 40_001)])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_shapes_that_are_shared_out(kind, shape, dtype):
    x, y_grad = (kind(draw(shape, seed, 1), dtype) for seed in range(2))
    check_exact(x, y_grad=y_grad, data_layout="NCL", activation="relu")


@pytest.mark.parametrize(("dtype", "other"), [("float32", "float64"), ("float64", "float32")])
def test_a_residual_and_y_grad_of_another_dtype(kind, dtype, other):
    y_grad, residual = (kind(draw((70, 5), seed), other) for seed in (1, 2))
    check_exact(kind(draw((70, 5)), dtype), y_grad=y_grad, residual=residual, activation="relu")


def test_residual_without_relu(kind):
    x, y_grad, residual = (kind(draw((70, 5), seed)) for seed in range(3))
    check_exact(x, y_grad=y_grad, residual=residual)


def hostile_channels(rows):
    rng = np.random.default_rng(0)
    noise, row = rng.normal(size=rows), np.arange(rows)
    return np.stack(
        [
            1e6 + noise,
            -3e4 + 0.03 * noise,
            np.where(row == 0, 1e7, noise),
            np.where(row == rows - 1, -1e5, 1000 + noise),
            np.where(row % 1000 == 17, 300.0, 0.1),
            np.sort(noise) + 5e5,
            np.where(row < rows // 2, 0.1, 0.7),
            np.where(row % 16 == 0, 4096.3, 1.00037),
            245_000 + row * 1e-4,
            rng.standard_cauchy(rows),
            1e-3 * noise,
        ],
        axis=1,
    )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("gradient", ["noise", "constant"])
def test_offsets_outliers_and_row_order(kind, dtype, order, gradient):
    x = np.asarray(hostile_channels(kind.many(60_000)), order=order)
    y_grad = draw(x.shape) if gradient == "noise" else np.full(x.shape, 0.3)
    check_exact(kind(x, dtype), y_grad=kind(y_grad, dtype))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("gradient", ["constant", "trend", "two-valued"])
def test_16_bit_gradients_where_roundings_repeat_and_cancel(kind, dtype, gradient):
    rng, row = np.random.default_rng(0), np.arange(kind.many(60_000))[:, None]
    x = np.where(row % 3 == 0, *rng.uniform(0, 1, (2, 8)))
    x[5] = 300
    two_valued = np.where(row % 2 == 0, *rng.uniform(-999, 999, (2, 8)))
    y_grad = {"constant": 0 * x + rng.uniform(1, 999, 8), "trend": x, "two-valued": two_valued}
    check_exact(kind(x, dtype), y_grad=kind(y_grad[gradient], dtype))


def test_a_float32_gradient_of_16_bit_values_meets_its_own_bound(kind):
    rng, row = np.random.default_rng(0), np.arange(kind.many(400_000))[:, None]
    x = np.where(row % 2 == 0, rng.uniform(-1, 0, 16), rng.uniform(0, 1, 16))
    x[5] = 0.4 * len(x) ** 0.5
    y_grad = rng.uniform(1, 9, 16) * (1 + 0.3 * (-1.0) ** (row // 96))
    x, y_grad = (kind(array[..., None, None], "float16") for array in (x, y_grad))
    x_grad = kind(np.zeros(x.shape), "float32")
    _, *saved = dense.batchnorm2d_fwd(x, None, None, None, None, 1e-5, 0.1, True)
    others = dense.batchnorm2d_bwd(x_grad, y_grad, x, None, *saved, 1e-5)
    assert reference_batch_norm(x, data_layout="NCHW").gradient_error(y_grad, x_grad, *others) <= 1


@pytest.mark.parametrize("magnitude", [1e-25, 1e18])
def test_bfloat16_extremes(kind, magnitude):
    x, y_grad = (kind(draw((500, 3), seed) * magnitude, "bfloat16") for seed in range(2))
    check_exact(x, y_grad=y_grad, epsilon=0.0)


def test_an_outlier_in_any_row(kind):
    x = 100 + draw((200, 200))
    x[np.diag_indices(200)] = 1e8
    check_exact(kind(x), y_grad=kind(draw(x.shape, 1)))


def test_a_million_rows_far_from_zero(kind):
    check_exact(kind(np.random.default_rng(0).normal(1000, 1, (kind.many(1_000_000), 4))))


@pytest.mark.parametrize("magnitude", [1e-36, 1e-25, 1e18])
def test_float32_extremes(kind, magnitude):
    x, y_grad = kind(draw((500, 3)) * magnitude), kind(draw((500, 3), 1) * magnitude)
    check_exact(x, y_grad=y_grad, epsilon=0.0, activation="relu")


def test_values_whose_variance_overflows_float32(kind):
    x = kind([[3e38, 1e25], [-3e38, 3e25], [3e38, -1e25], [2e38, 0.0]])
    with kind.warns("channels 0, 1"):
        check_exact(x, y_grad=kind(draw((4, 2)) * 1e20))


def test_float16_variance_beyond_float16(kind):
    x = kind(np.random.default_rng(0).normal(0, 300, (20_000, 16)), "float16")
    np.testing.assert_allclose(f64(check_exact(x).variance_out), f64(x).var(axis=0), rtol=1e-6)


def test_float64_parameters_lose_nothing(kind):
    x = kind(245_000 + draw((100, 3)) / 10)
    vectors = f64(x).mean(axis=0), f64(x).var(axis=0), np.ones(3), np.zeros(3)
    check_exact(x, *(kind(vector, "float64") for vector in vectors), True)


@pytest.mark.parametrize(("dtype", "out_dtype"), [("float32", "float16"), ("float32", "float64")])
def test_out_sets_the_accuracy(kind, dtype, out_dtype):
    x = kind(np.random.default_rng(0).uniform(0, 100_000, (3000, 2)), dtype)
    out = kind(np.zeros((3000, 2)), out_dtype)
    assert check_exact(x, out=out, activation="relu", y_grad=kind(draw((3000, 2)))).y is out


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("epsilon", [1e-5, 0.0])
def test_a_constant_channel_is_exactly_its_bias(kind, dtype, epsilon):
    largest = 6e4 if dtype == "float16" else 3e38
    x = kind(np.tile([0.0, 0.1, -1234.567, largest, 1e-7], (1001, 1)), dtype)
    bias = [0.5, -2.0, 0.0, 7.0, 1.25]
    result = sb.batch_norm(x, scale=kind([3.0] * 5), bias=kind(bias), epsilon=epsilon)
    assert_same(result.y, np.tile(bias, (1001, 1)))
    assert_same(result.variance_out, 0)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_relu_passes_the_gradient_exactly_where_the_output_is_positive(kind, dtype):
    # Outputs on both sides of half the smallest subnormal, which rounds to zero.
    smallest = float(np.finfo(dtype).smallest_subnormal)
    x = kind(np.arange(-8, 9)[:, None] / 4, dtype)
    vectors = (kind([value], "float64") for value in (0, 1, smallest, 0))
    result = sb.batch_norm(x, *vectors, True, epsilon=0.0, activation="relu")
    gradients = sb.batch_norm_grad(x, kind(np.ones((17, 1)), dtype), result)
    assert f64(gradients.bias_grad) == np.count_nonzero(f64(result.y)) == 6


def test_gradients_match_finite_differences(kind):
    inputs = [draw((6, 3)), *draw_parameters(3)[2:], draw((6, 3), 4)]
    y_grad = draw((6, 3), 5)

    def forward(*arrays):
        x, scale, bias, residual = (kind(array, "float64") for array in arrays)
        return sb.batch_norm(x, scale=scale, bias=bias, residual=residual, activation="relu")

    x = kind(inputs[0], "float64")
    gradients = sb.batch_norm_grad(x, kind(y_grad, "float64"), forward(*inputs))
    for which, gradient in enumerate(gradients):
        direction = draw(inputs[which].shape, 6)
        ahead, behind = (
            f64(
                forward(
                    *(a + step * direction if n == which else a for n, a in enumerate(inputs))
                ).y
            )
            for step in (1e-6, -1e-6)
        )
        slope = ((ahead - behind) * y_grad).sum() / 2e-6
        assert (f64(gradient) * direction).sum() == pytest.approx(slope, rel=1e-6)
