"""The fused activations, on every backend."""

import numpy as np
import pytest

import sparsebn as sb
from sparsebn.dtypes import precision_of
from sparsebn.testing import reference_batch_norm
from tests.support import assert_close, assert_same, check_exact, draw, draw_parameters, f64

SMOOTH = ["gelu", "gelu_tanh", "silu"]
ALL = [("leaky_relu", 0.2), *SMOOTH]
IDENTITY = [0.0], [1.0], None, None, True


def parameters(kind, channels):
    return [kind(vector, "float64") for vector in draw_parameters(channels)]


@pytest.mark.parametrize("activation", ALL, ids=str)
@pytest.mark.parametrize("with_residual", [False, True])
def test_forward_and_backward(kind, activation, with_residual):
    x, y_grad, residual = (kind(draw((700, 19), seed)) for seed in range(3))
    options = {"activation": activation, "residual": residual if with_residual else None}
    result = check_exact(x, *parameters(kind, 19), y_grad=y_grad, **options)
    if with_residual:
        gradients = sb.batch_norm_grad(x, y_grad, result)
        assert_close(f64(gradients.residual_grad).sum(axis=0), gradients.bias_grad, 1e-4)


@pytest.mark.parametrize(
    ("activation", "dtype"), [("gelu", "float16"), ("silu", "bfloat16"), ("leaky_relu", "float64")]
)
def test_other_dtypes_with_channels_first(kind, activation, dtype):
    x, y_grad = (kind(draw((5, 3, 70), seed, axis=1), dtype) for seed in range(2))
    check_exact(x, *parameters(kind, 3), y_grad=y_grad, activation=activation, data_layout="NCL")


@pytest.mark.parametrize("activation", SMOOTH)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_smooth_ones_and_their_derivatives_over_the_whole_line(kind, activation, dtype):
    far = np.geomspace(1e-30, 1e38, 300)
    z = kind(np.concatenate([np.linspace(-12, 12, 4001), far, -far])[:, None], dtype)
    options = {"epsilon": 0, "activation": activation}
    exact = reference_batch_norm(z, *IDENTITY, **options)
    result = sb.batch_norm(z, *IDENTITY, **options)
    derivative = sb.batch_norm_grad(z, kind(np.ones(z.shape), dtype), result).x_grad
    assert exact.error(result.y) <= 0.5
    assert_close(
        derivative, exact.gradients(np.ones(z.shape))[0], precision_of(dtype).tolerance / 2
    )


@pytest.mark.parametrize("activation", ALL, ids=str)
def test_nan_stays_nan(kind, activation):
    y = sb.batch_norm(kind([[np.nan], [np.inf], [0]]), *IDENTITY, activation=activation).y
    assert_same(y, [[np.nan], [np.inf], [0]])


def test_a_residual_that_the_backward_needs_may_not_be_overwritten(kind):
    x, residual = (kind(draw((9, 3), seed)) for seed in range(2))
    result = sb.batch_norm(x, residual=residual, activation="gelu", out=residual)
    with pytest.raises(ValueError, match="overwrote residual"):
        sb.batch_norm_grad(x, x, result)


def test_a_float64_residual_is_added_in_float64(kind):
    residual = kind([[-1 + 2.0**-30]], "float64")
    y = sb.batch_norm(kind([[1.0]]), *IDENTITY, epsilon=0, residual=residual).y
    assert_same(y, [[2.0**-30]])


@pytest.mark.parametrize("size", [1e-3, 1.0])
def test_the_largest_bfloat16_values_have_gradients(kind, size):
    x = kind(np.repeat([[1e38], [-1e38]], 512, axis=0), "bfloat16")
    with kind.warns("too large"):  # For a float32 variance_out.
        check_exact(x, y_grad=kind(size * draw((1024, 1)), "bfloat16"))


@pytest.mark.parametrize("activation", ["leaky_relu", *SMOOTH])
def test_the_oracle_means_what_pytorch_means(activation):
    torch = pytest.importorskip("torch")
    z = torch.linspace(-8, 8, 999, dtype=torch.float64)[:, None].requires_grad_()
    options = {"approximate": "tanh"} if activation == "gelu_tanh" else {}
    y = getattr(torch.nn.functional, activation.removesuffix("_tanh"))(z, **options)
    exact = reference_batch_norm(z, *IDENTITY, epsilon=0, activation=activation)
    assert_close(exact.y, y, 1e-14)
    if activation in SMOOTH:
        assert_close(
            exact.gradients(np.ones(z.shape))[0], torch.autograd.grad(y.sum(), z)[0], 1e-14
        )
