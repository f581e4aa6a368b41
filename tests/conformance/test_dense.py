import numpy as np
import pytest

import sparsebn as sb
from sparsebn import dense
from sparsebn.dtypes import dtype_name
from sparsebn.testing import reference_batch_norm
from tests.support import DTYPES, assert_close, assert_same, draw, draw_parameters, f64, golden

IMAGE = (3, 4, 5, 6)
TAGS = {"f16": "float16", "bf16": "bfloat16", "f32": "float32", "f64": "float64"}
RECORDED_ERROR = {"float16": 2e-3, "bfloat16": 2e-2, "float32": 1e-5, "float64": 1e-12}


@pytest.mark.parametrize("name", golden("torch_op"))
def test_recorded_aten_cases(kind, name):
    case = golden("torch_op")[name]
    tag, _, mixed = name.partition("/")[0].partition("_")
    dtype = TAGS[tag]
    x, y_grad = kind(case["x"], dtype), kind(case["dy"], dtype)
    scale, bias, mean, variance = (
        kind(case[key], "float32" if mixed else dtype) if key in case else None
        for key in ("scale", "bias", "mean", "variance")
    )
    training = bool(case["training"])
    y, *saved = dense.native_batch_norm(x, scale, bias, mean, variance, training, 0.1, 1e-5)
    gradients = dense.native_batch_norm_backward(
        y_grad, x, scale, mean, variance, *saved, training, 1e-5, [True] * 3
    )
    keys = "y", "mean_out", "variance_out", "save_mean", "save_invstd", "dx", "dscale", "dbias"
    for key, array in zip(keys, (y, mean, variance, *saved, *gradients), strict=True):
        if key in case and case[key].size:
            assert_close(array, case[key], RECORDED_ERROR[dtype])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(9, 4), (3, 4, 20), IMAGE, (2, 4, 2, 3, 2), (0, 4, 3), (1, 4)])
@pytest.mark.parametrize("training", [False, True])
def test_aten_is_exact(kind, dtype, shape, training):
    x, y_grad = kind(draw(shape, 0, 1), dtype), kind(draw(shape, 1, 1), dtype)
    mean, variance, scale, bias = map(kind, draw_parameters(4))
    exact = reference_batch_norm(x, mean, variance, scale, bias, not training, data_layout="NCHW")
    out = kind(np.zeros(shape), dtype)
    y, *saved = dense.native_batch_norm(
        x, scale, bias, mean, variance, training, 0.1, 1e-5, out=out
    )
    gradients = dense.native_batch_norm_backward(
        y_grad, x, scale, mean, variance, *saved, training, 1e-5
    )
    assert y is out
    assert exact.error(y) <= 1
    assert exact.gradient_error(y_grad, *gradients) <= 1


def test_backward_recentres_a_rounded_mean(kind):
    x, y_grad = kind(1e6 + np.random.default_rng(0).normal(size=IMAGE)), kind(3 + draw(IMAGE, 1))
    exact = reference_batch_norm(x, data_layout="NCHW")
    _, mean, invstd = dense.native_batch_norm(x, None, None, None, None, True, 0.1, 1e-5)
    assert abs(f64(mean) - exact.mean).max() > 1e-3
    gradients = dense.native_batch_norm_backward(y_grad, x, None, None, None, mean, invstd, True, 0)
    assert exact.gradient_error(y_grad, *gradients) <= 1

    _, mean, variance = dense.batchnorm2d_fwd(x, None, None, None, None, 1e-5, 0.1, True)
    x_grad = kind(np.full(IMAGE, np.nan))
    gradients = dense.batchnorm2d_bwd(x_grad, y_grad, x, None, mean, variance, 1e-5)
    assert exact.gradient_error(y_grad, x_grad, *gradients) <= 1


@pytest.mark.parametrize("mask", list(np.ndindex(2, 2, 2)), ids=str)
def test_output_mask(kind, mask):
    x = kind(draw(IMAGE))
    _, *saved = dense.native_batch_norm(x, None, None, None, None, True, 0.1, 1e-5)
    arguments = x * x, x, None, None, None, *saved, True, 1e-5
    whole = dense.native_batch_norm_backward(*arguments)
    masked = dense.native_batch_norm_backward(*arguments, mask)
    for wanted, gradient, expected in zip(mask, masked, whole, strict=True):
        assert (gradient is not None) == wanted
        if wanted:
            assert_same(gradient, expected)


def test_channels_last_memory_stays_channels_last(kind):
    x = kind(np.moveaxis(draw((3, 5, 6, 4)), -1, 1))
    y, *_ = dense.native_batch_norm(x, None, None, None, None, True, 0.1, 1e-5)
    assert f64(y).strides == f64(x).strides != np.empty(IMAGE).strides
    assert reference_batch_norm(x, data_layout="NCHW").error(y) <= 1


def test_a_float16_running_variance_is_kept_from_overflowing(kind):
    x = kind(draw((50, 2)) * [1, 2000], "float16")
    mean, variance = kind([0, 0], "float16"), kind([1, 1], "float16")
    with kind.warns("channel 1"):
        dense.native_batch_norm(x, None, None, mean, variance, True, 0.5, 1e-5)
    assert_close(variance, [0.5 + 0.5 * f64(x)[:, 0].var(ddof=1), 1], 1e-3)


def test_running_statistics_that_cannot_be_updated_are_refused(kind):
    x, mean = kind(draw((5, 2))), kind([0, 0])
    for variance in ([1.0, 1.0], kind([1, 1], "int64")):
        with pytest.raises(TypeError, match="running_var"):
            dense.native_batch_norm(x, None, None, mean, variance, True, 0.1, 1e-5)
    assert_same(mean, 0)
    with pytest.raises(ValueError, match="running statistics were asked for"):
        dense.native_batch_norm(x, None, None, None, None, False, 0.1, 1e-5)


@pytest.mark.parametrize("is_train", [False, True])
def test_adept(kind, is_train):
    x, y_grad, x_grad = (kind(draw(IMAGE, seed)) for seed in range(3))
    mean, variance, scale, bias = map(kind, draw_parameters(4))
    exact = reference_batch_norm(x, mean, variance, scale, bias, not is_train, data_layout="NCHW")
    updated = 0.75 * f64(variance) + 0.25 * exact.variance * (90 / 89 if is_train else 1)
    y, *saved = dense.batchnorm2d_fwd(x, scale, bias, mean, variance, 1e-5, 0.25, is_train)
    gradients = dense.batchnorm2d_bwd(x_grad, y_grad, x, scale, *saved, 1e-5, is_train=is_train)
    assert exact.error(y) <= 1
    assert exact.gradient_error(y_grad, x_grad, *gradients) <= 1
    assert_close(saved[1], exact.variance)
    assert_close(variance, updated)
    with pytest.raises(ValueError, match=r"must be \(N, C, H, W\)"):
        dense.batchnorm2d_fwd(x[0], scale, bias, mean, variance, 1e-5, 0.25, is_train)


@pytest.mark.parametrize("dtype", ["float16", "float64"])
@pytest.mark.parametrize(("order", "axes"), [("NCHW", (0, 2, 3)), ("NHWC", (0, 1, 2))])
def test_caffe2(kind, dtype, order, axes):
    x = kind(300 + draw(IMAGE), dtype)
    mean, square = dense.batch_moments(x, order)
    assert dtype_name(square.dtype) == sb.statistics_dtype(dtype)
    assert_close(mean, f64(x).mean(axes), 1e-7)
    assert_close(square, (f64(x) ** 2).mean(axes), 1e-7)

    dmu, dvar = draw_parameters(len(mean))[:2]
    gradient = dense.batch_moments_gradient(kind(dmu, "float64"), kind(dvar, "float64"), x, order)
    expected = np.expand_dims(dmu, axes) + 2 * f64(x) * np.expand_dims(dvar, axes)
    assert gradient.dtype == x.dtype
    assert_close(gradient, expected * len(mean) / 360, 1e-3 if dtype == "float16" else 1e-14)


def test_caffe2_on_a_sparse_tensor_and_on_nothing(kind):
    x = sb.SparseCOO(kind([[0, 5]], "int64"), kind([[1], [3]]))
    assert [f64(moment).item() for moment in dense.batch_moments(x)] == [2, 5]
    gradient = dense.batch_moments_gradient([4], [1], x)
    assert gradient.indices is x.indices
    assert_same(gradient.values, [[3], [5]])
    assert [f64(moment).item() for moment in dense.batch_moments(x.values[:0])] == [0, 0]
    assert dense.batch_moments_gradient([4], [1], x.values[:0]).shape == (0, 1)


@pytest.mark.parametrize("mode", ["train", "predict"])
@pytest.mark.parametrize("use_global_stats", [False, True])
@pytest.mark.parametrize("affine", [False, True])
def test_dlprimitives_modes(kind, mode, use_global_stats, affine):
    config = dense.BatchNormConfig(affine=affine, use_global_stats=use_global_stats)
    operator = dense.BatchNormOperator(config)
    assert (operator.mode, operator.parameters) == ("predict", [])
    operator.forward(kind(draw((2, 4))))
    assert [f64(p).tolist() for p in operator.parameters] == [
        [start] * 4 for start in (0, 1, 1, 0)[: 2 + 2 * affine]
    ]

    operator.mode = mode
    frozen = mode == "predict" or use_global_stats
    x, y_grad = kind(draw(IMAGE)), kind(draw(IMAGE, 1))
    exact = reference_batch_norm(x, is_test=frozen, data_layout="NCHW")
    assert exact.error(operator.forward(x)) <= 1
    assert_close(operator.parameters[0], 0.1 * exact.mean)
    for gradient, expected in zip(operator.backward(y_grad), exact.gradients(y_grad), strict=True):
        if affine or expected.ndim > 1:
            assert_close(gradient, expected, 1e-5)
        else:
            assert gradient is None


@pytest.mark.parametrize("factor", [0, 0.5])
def test_dlprimitives_accumulates_or_skips(kind, factor):
    operator = dense.BatchNormOperator()
    operator.mode = "train"
    x, y_grad = kind(draw(IMAGE)), kind(draw(IMAGE, 1))
    operator.forward(x)
    fresh = operator.backward(y_grad)
    start = 2.0 if factor else np.nan
    x_grad, beta_grad = kind(np.full(IMAGE, start)), kind(np.full(4, start))

    with pytest.raises(ValueError, match=r"beta_grad has shape \(3,\)"):
        operator.backward(y_grad, dense.Accumulate(x_grad), True, dense.Accumulate(beta_grad[1:]))
    assert_same(x_grad, start)
    given = operator.backward(
        y_grad, dense.Accumulate(x_grad, factor), False, dense.Accumulate(beta_grad, factor)
    )
    assert list(map(id, given)) == list(map(id, (x_grad, None, beta_grad)))
    assert_close(x_grad, f64(fresh[0]) + 2 * factor)
    assert_close(beta_grad, f64(fresh[2]) + 2 * factor)
