"""What batch norm does at its edges, on every backend."""

import itertools

import numpy as np
import pytest

import sparsebn as sb
from sparsebn.dtypes import dtype_name
from tests.support import DTYPES, assert_close, assert_same, check_exact, draw, draw_parameters, f64


@pytest.fixture
def x(kind):
    return kind(draw((40, 3)))


@pytest.fixture
def parameters(kind):
    return [kind(vector) for vector in draw_parameters(3)]


@pytest.mark.parametrize("flags", list(itertools.product([False, True], repeat=3)), ids=str)
def test_flags_choose_the_statistics(x, parameters, flags):
    is_test, use_global_stats, trainable_statistics = flags
    result = sb.batch_norm(x, *parameters, is_test, 0.7, 1e-3, "NHWC", *flags[1:])
    running = f64(parameters[0]), f64(parameters[1])
    frozen = use_global_stats or (is_test and not trainable_statistics)
    mean, variance = running if frozen else (f64(x).mean(axis=0), f64(x).var(axis=0))
    assert_close(result.saved_mean, mean)
    assert_close(result.saved_variance, (variance + 1e-3) ** -0.5)
    assert_close(result.mean_out, 0.7 * running[0] + 0.3 * mean)
    assert_close(result.variance_out, 0.7 * running[1] + 0.3 * variance)


def test_left_out_statistics_are_the_batchs_own(x):
    assert_close(sb.batch_norm(x).mean_out, f64(x).mean(axis=0))
    assert_close(sb.batch_norm(x).variance_out, f64(x).var(axis=0))
    assert_close(sb.batch_norm(x, unbiased=True).variance_out, f64(x).var(axis=0, ddof=1))


@pytest.mark.parametrize("is_test", [False, True])
def test_nothing_is_written_to_or_shared(x, parameters, is_test):
    before = [f64(array) for array in (x, *parameters)]
    result = sb.batch_norm(x, *parameters, is_test)
    sb.batch_norm_grad(x, x, result)
    for output in result[:5]:
        output[...] = 0
    for array, original in zip((x, *parameters), before, strict=True):
        assert_same(array, original)


def test_the_gradient_uses_the_forwards_parameters(x, parameters):
    result = sb.batch_norm(x, *parameters, activation="relu")
    expected = sb.batch_norm_grad(x, x, result)
    for array in (*parameters, *result[:5]):
        array[...] = 9
    assert_same(sb.batch_norm_grad(x, x, result).x_grad, expected.x_grad)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("parameter_dtype", [*DTYPES, "int64"])
def test_the_values_decide_every_dtype(kind, dtype, parameter_dtype):
    x = kind(draw((9, 2)), dtype)
    result = check_exact(x, *[kind([1, 2], parameter_dtype)] * 4)
    gradients = sb.batch_norm_grad(x, x, result)
    assert type(result.y) is type(result.mean_out) is type(gradients.scale_grad) is type(x)
    assert result.y.dtype == gradients.x_grad.dtype == x.dtype
    statistics = {dtype_name(array.dtype) for array in (*result[1:5], *gradients[1:3])}
    assert statistics == {"float64" if dtype == "float64" else "float32"}


def test_parameters_may_be_lists(x):
    check_exact(x, [0, 1, 2], [1, 2, 3], [0.1, 0.2, 0.3], (1, 1, 1), True)


def test_parameters_may_be_strided(kind, x):
    check_exact(x, *kind(np.abs(draw((3, 4)))).T, True)


@pytest.mark.parametrize("dtype", ["int32", "uint8", "bool", "complex64"])
def test_other_values_name_the_cast(kind, dtype):
    with pytest.raises(TypeError, match=rf"not {dtype}: cast first, as in x\.(astype|float)"):
        sb.batch_norm(kind(np.ones((3, 2)), dtype))


@pytest.mark.parametrize("layout", ["NHWC", "ndhwc", "Nlc", "NC", "NCHW", "ncdhw", "NCL"])
def test_layouts_agree_on_a_matrix(x, layout):
    assert_same(sb.batch_norm(x, data_layout=layout).y, sb.batch_norm(x).y)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_any_axis_order_in_memory(kind, order):
    shape = np.array((5, 3, 18))[list(order)]
    x = kind(draw(tuple(shape)).transpose(np.argsort(order)))
    y_grad, residual = (kind(draw((5, 3, 18), seed)) for seed in (1, 2))
    check_exact(x, y_grad=y_grad, residual=residual, activation="relu", data_layout="NCL")


def test_sliced_input_and_output(kind):
    wide, out = kind(draw((60, 9))), kind(np.zeros((30, 8)))
    check_exact(wide[::2, 1:5], y_grad=wide[1::2, ::2][:, :4], out=out[:, ::2])
    assert_same(out[:, 1::2], 0)


def test_in_place(x):
    expected = sb.batch_norm(x).y
    result = sb.batch_norm(x, out=x)
    assert result.y is x
    assert_same(x, expected)
    with pytest.raises(ValueError, match="overwrote x"):
        sb.batch_norm_grad(x, x, result)


def test_out_may_be_the_residual(kind, x):
    residual = kind(draw((40, 3), 1))
    expected = sb.batch_norm(x, residual=residual).y
    assert_same(sb.batch_norm(x, residual=residual, out=residual[:]).y, expected)


def test_partial_overlap_is_refused(kind, x):
    block = kind(draw((41, 3)))
    before = f64(block)
    with pytest.raises(ValueError, match="out partly overlaps x"):
        sb.batch_norm(block[:-1], out=block[1:])
    with pytest.raises(ValueError, match="out partly overlaps residual"):
        sb.batch_norm(x, residual=block[:-1], out=block[1:])
    assert_same(block, before)


@pytest.mark.parametrize("shape", [(0, 3), (0, 3, 20), (2, 3, 0)])
@pytest.mark.parametrize("is_test", [False, True])
def test_no_rows(kind, parameters, shape, is_test):
    x = kind(np.empty(shape))
    result = sb.batch_norm(x, *parameters, is_test, data_layout="NCL")
    gradients = sb.batch_norm_grad(x, x, result)
    assert result.y.shape == gradients.x_grad.shape == shape
    assert_same(result.mean_out, parameters[0])
    assert_same(result.variance_out, parameters[1])
    assert_same(gradients.scale_grad, np.zeros(3))
    assert_same(gradients.bias_grad, np.zeros(3))


@pytest.mark.parametrize("unbiased", [False, True])
def test_one_row(x, parameters, unbiased):
    result = sb.batch_norm(x[:1], *parameters, unbiased=unbiased)
    gradients = sb.batch_norm_grad(x[:1], x[1:2], result)
    assert_same(result.y[0], parameters[3])
    assert_same(result.mean_out, parameters[0])
    assert_same(result.variance_out, parameters[1])
    assert_same(gradients.x_grad, 0)
    assert_same(gradients.scale_grad, 0)
    assert_same(gradients.bias_grad, x[1])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("row", [0, 39])
def test_non_finite_values_stay_in_their_channel(kind, parameters, dtype, poison, row):
    x = kind(draw((40, 3)), dtype)
    clean = sb.batch_norm(x, *parameters, activation="relu")
    x[row, 1] = poison
    with kind.warns("in channel 1; the running statistics there were not updated"):
        result = sb.batch_norm(x, *parameters, activation="relu")
    assert np.isnan(f64(result.y)[:, 1]).all()
    assert_same(result.y[:, ::2], clean.y[:, ::2])
    for output in (1, 2):
        assert_same(result[output][::2], clean[output][::2])
        assert_same(result[output][1], parameters[output - 1][1])


def test_inference_does_not_look(kind, x, parameters):
    x[5, 1] = np.nan
    result = sb.batch_norm(x, *parameters, True, activation="relu")
    assert np.argwhere(np.isnan(f64(result.y))).tolist() == [[5, 1]]
    result = sb.batch_norm(x, *parameters, True)
    assert np.isfinite(f64(sb.batch_norm_grad(x, kind(np.ones((40, 3))), result).x_grad)).all()


def test_float64_overflow_is_not_silent(kind):
    x = kind(draw((10, 2)) * [1, 1e200], "float64")
    with kind.warns("channel 1"):
        y = f64(sb.batch_norm(x).y)
    assert np.isnan(y[:, 1]).all()
    assert np.isfinite(y[:, 0]).all()


def test_runs_are_bit_identical(kind):
    x, y_grad = kind(draw((30_000, 5))), kind(draw((30_000, 5), 1))
    first, second = sb.batch_norm(x), sb.batch_norm(x)
    assert_same(first.y, second.y)
    assert_same(*(sb.batch_norm_grad(x, y_grad, result).x_grad for result in (first, second)))


BAD_ARGUMENTS = [
    ({"epsilon": -1e-5}, ValueError, "epsilon is -1e-05, but must be finite and at least 0"),
    ({"epsilon": np.nan}, ValueError, "epsilon is nan"),
    ({"epsilon": "1e-5"}, TypeError, "epsilon is '1e-5', but must be a number"),
    ({"momentum": 1.5}, ValueError, r"momentum is 1.5, but must be within \[0, 1\]"),
    ({"momentum": None}, TypeError, "momentum is None"),
    ({"data_layout": "CHW"}, ValueError, "'CHW', but must be one of NHWC"),
    ({"activation": "tanh"}, ValueError, "'tanh', but must be None, 'relu', "),
    ({"activation": ("relu", 0.1)}, ValueError, "activation is"),
    ({"activation": ("leaky_relu", np.nan)}, ValueError, "activation is"),
    ({"is_test": "no"}, TypeError, "is_test is 'no', but must be True or False"),
    ({"scale": [1, 2]}, ValueError, r"scale has shape \(2,\).*must be \(3,\)"),
    ({"bias": 1.0}, ValueError, r"bias has shape \(\)"),
    ({"scale": [1j, 1, 1]}, TypeError, "scale must hold real numbers"),
    ({"mean": [0, 0, 0]}, ValueError, "both the running mean and the running variance"),
    ({"is_test": True}, ValueError, "running statistics were asked for"),
    ({"use_global_stats": True}, ValueError, "running statistics were asked for"),
]


@pytest.mark.parametrize(("arguments", "error", "message"), BAD_ARGUMENTS, ids=str)
def test_bad_arguments_write_nothing(x, arguments, error, message):
    before = f64(x)
    with pytest.raises(error, match=message):
        sb.batch_norm(x, **arguments, out=x)
    assert_same(x, before)


def test_bad_arrays(kind, x):
    result = sb.batch_norm(x)
    calls = {
        "needs rows and channels": lambda: sb.batch_norm(x[0]),
        "no channels": lambda: sb.batch_norm(x[:, :0]),
        r"residual has shape \(39, 3\)": lambda: sb.batch_norm(x, residual=x[1:]),
        r"out has shape \(40, 2\)": lambda: sb.batch_norm(x, out=kind(np.ones((40, 2)))),
        "out must be float16": lambda: sb.batch_norm(x, out=kind(np.ones((40, 3)), "int32")),
        "out is written to": lambda: sb.batch_norm(x, out=f64(x).tolist()),
        r"y_grad has shape \(3, 40\)": lambda: sb.batch_norm_grad(x, x.T, result),
        "the forward ran on": lambda: sb.batch_norm_grad(x[1:], x[1:], result),
        "what the forward returned": lambda: sb.batch_norm_grad(x, x, result.y),
    }
    for message, call in calls.items():
        with pytest.raises((ValueError, TypeError), match=message):
            call()


def test_moments_merge_exactly(kind):
    x = 1e6 + np.sort(draw((3000, 3)), axis=0)
    pieces = np.split(x, [0, 1, 8, 8, 2000])
    moments = sum(sb.Moments.of(kind(piece, "float64")) for piece in pieces)
    assert moments.count == 3000
    np.testing.assert_allclose(f64(moments.mean), (x - 1e6).mean(axis=0) + 1e6, rtol=3e-16)
    np.testing.assert_allclose(f64(moments.variance), (x - 1e6).var(axis=0), rtol=1e-13)


@pytest.mark.parametrize("dtype", DTYPES)
def test_moments_are_float64(kind, dtype):
    x = kind(draw((7, 4, 30), axis=1), dtype)
    moments = sb.Moments.of(x, "NCL")
    assert type(moments.mean) is type(x)
    assert_close(moments.mean, f64(x).mean(axis=(0, 2)), 1e-14)
    assert_close(moments.variance, f64(x).var(axis=(0, 2)), 1e-14)
