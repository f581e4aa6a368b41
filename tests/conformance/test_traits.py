"""Checks are remembered for a kind of call, so none may pass for a call that only looks alike."""

import numpy as np
import pytest

import sparsebn as sb
from sparsebn import dense
from sparsebn.core import gradients, normalization
from sparsebn.core.operands import Inputs, Operands
from sparsebn.testing import reference_batch_norm
from tests.support import assert_same, check_exact, draw, f64


@pytest.fixture
def call(kind):
    """x and its parameters, after a forward and a backward on them have been approved."""
    x, vectors = kind(draw((12, 4))), [kind(np.arange(1, 5)) for _ in range(4)]
    for _ in range(2):
        check_exact(x, *vectors, y_grad=x, residual=x)
        check_exact(x, *vectors, y_grad=x)
    return x, vectors


def test_other_shapes_are_refused(call):
    x, vectors = call
    for place in range(4):
        for wrong in (vectors[place][:3], vectors[place][None], x):
            with pytest.raises(ValueError, match="has shape"):
                sb.batch_norm(x, *vectors[:place], wrong, *vectors[place + 1 :])
    result = sb.batch_norm(x, *vectors)
    for wrong in (x[:6], x.reshape(6, 2, 4), x[0]):
        with pytest.raises(ValueError, match="has shape"):
            sb.batch_norm(x, *vectors, residual=wrong)
        with pytest.raises(ValueError, match="has shape"):
            sb.batch_norm_grad(x, wrong, result)
        with pytest.raises(ValueError, match="the forward ran on"):
            sb.batch_norm_grad(wrong, wrong, result)


def test_other_strides_ranks_and_dtypes_are_right(kind, call):
    x, vectors = call
    for other in (x[::2], x[:4].T, x.reshape(3, 4, 4), kind(draw((12, 4)), "float64")):
        for layout in ("NHWC", "NCHW"):
            check_exact(other, *vectors, y_grad=other, data_layout=layout)
    for scale in (x[:4, 0], kind([1, 2, 3, 4], "int32"), kind([1, 2, 3, 4], "float64")):
        check_exact(x, *vectors[:2], scale, vectors[3])


def test_arrays_that_differ_in_a_flag():
    x, mean, variance = draw((12, 4)), np.zeros(4), np.ones(4)
    for _ in range(2):
        y, *_ = dense.native_batch_norm(x, None, None, mean, variance, True, 0.1, 1e-5)
    swapped = x.astype(x.dtype.newbyteorder())
    assert_same(dense.native_batch_norm(swapped, None, None, mean, variance, True, 0.1, 1e-5)[0], y)
    with pytest.raises(TypeError, match="masked"):
        dense.native_batch_norm(np.ma.array(x), None, None, mean, variance, True, 0.1, 1e-5)
    variance.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        dense.native_batch_norm(x, None, None, mean, variance, True, 0.1, 1e-5)


def test_tensors_whose_numbers_are_not_at_their_address():
    torch = pytest.importorskip("torch")
    x = torch.randn(12, 4)
    expected = [sb.batch_norm(-x).y for _ in range(2)]
    assert_same(sb.batch_norm(torch._neg_view(x)).y, expected[1])
    assert_same(sb.batch_norm(torch._efficientzerotensor(12, 4)).y, 0)
    for wrong in (x.to_sparse(), x.to_mkldnn(), x.to("meta")):
        with pytest.raises((TypeError, ValueError), match=r"^x "):
            sb.batch_norm(wrong)


class Forgetful(dict):
    def __setitem__(self, key, value):
        pass


def laid_out_at_random(kind, numbers, rng):
    """With its axes in any order, and perhaps with gaps along one of them."""
    order = rng.permutation(numbers.ndim) if rng.random() < 0.6 else np.arange(numbers.ndim)
    steps = np.where(np.arange(numbers.ndim) == rng.integers(2 * numbers.ndim), 2, 1)
    spread = np.kron(numbers.transpose(order), np.ones(steps, numbers.dtype))
    array = kind(np.ascontiguousarray(spread))[tuple(slice(None, None, step) for step in steps)]
    return (getattr(array, "permute", None) or array.transpose)(*np.argsort(order).tolist())


def strides_of(array):
    strides = array.stride() if hasattr(array, "stride") else array.strides
    return [stride for stride, size in zip(strides, array.shape, strict=True) if size > 1]


@pytest.mark.parametrize(
    "shape", [(9, 4), (1, 4), (9, 1), (3, 4, 5), (2, 3, 1, 5), (2, 2, 3, 2, 3)]
)
def test_any_strides_give_the_same_once_checks_are_remembered(kind, shape, monkeypatch):
    rng = np.random.default_rng(0)

    def step(x, y_grad, residual, data_layout, activation):
        options = {"residual": residual, "activation": activation, "data_layout": data_layout}
        result = check_exact(x, y_grad=y_grad, **options)
        return result.y, *sb.batch_norm_grad(x, y_grad, result)[::3]

    for _ in range(kind.many(40)):
        seed, alike = rng.integers(1000), rng.random() < 0.5
        x, y_grad, residual = (
            laid_out_at_random(kind, draw(shape, n), np.random.default_rng(seed) if alike else rng)
            for n in range(3)
        )
        call = x, y_grad, residual, rng.choice(["NHWC", "NCHW"]), rng.choice(["relu", "leaky_relu"])
        with monkeypatch.context() as patch:
            for module in (normalization, gradients):
                patch.setattr(module, "_approved", Forgetful())
            expected = step(*call)
        for _ in range(2):
            for ours, theirs in zip(step(*call), expected, strict=True):
                assert_same(ours, theirs)
                assert strides_of(ours) == strides_of(theirs)
        assert_same(x, kind(draw(shape, 0)))


def test_broadcast_and_reversed_arrays_after_others_were_approved():
    x = draw((12, 4))
    others = np.broadcast_to(x[0], x.shape), np.broadcast_to(x[:, :1], x.shape), x[::-1], x[:, ::-1]
    for other in others * 2:
        assert check_exact(other, y_grad=x).y.flags.c_contiguous
        check_exact(x, y_grad=other, residual=other)
    with_a_new_axis = x.T[:, None]
    check_exact(with_a_new_axis, y_grad=np.ascontiguousarray(with_a_new_axis))


def test_a_backward_from_saved_statistics_keeps_the_axis_order(kind):
    x, y_grad = (kind(draw((4, 12), seed)).T for seed in range(2))
    for _ in range(3):
        _, *saved = dense.native_batch_norm(x, None, None, None, None, True, 0.1, 1e-5)
        found = dense.native_batch_norm_backward(y_grad, x, None, None, None, *saved, True, 1e-5)
        assert reference_batch_norm(x).gradient_error(y_grad, *found) <= 1
        assert strides_of(found[0]) == strides_of(x)


def test_the_layer_keeps_giving_row_major_output():
    torch = pytest.importorskip("torch")
    from sparsebn.torch import BatchNorm

    layer, x = BatchNorm(4), torch.randn(3, 5, 4).transpose(1, 2)
    for _ in range(3):
        y = layer(x)
        assert y.is_contiguous()
        assert_same(y, layer(x.contiguous()))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int32"])
def test_parameters_of_other_dtypes_are_read_anew_by_each_call(kind, dtype, monkeypatch):
    x, vectors = kind(draw((12, 19))), [kind(np.arange(1, 20), dtype) for _ in range(4)]

    def step():
        for is_test in (False, True):
            check_exact(x, *vectors, is_test, y_grad=x)
        found = dense.native_batch_norm_backward(x, x, *vectors[:3], None, None, False, 1e-5)
        exact = reference_batch_norm(x, *vectors[1:3], vectors[0], is_test=True)
        assert exact.gradient_error(x, *found) <= 1

    step()
    monkeypatch.setattr(Inputs, "parameters", None)  # Nothing is checked again.
    for place in range(4):
        vectors[place] += place + 1
        step()


def test_16_bit_running_statistics_are_written_by_each_call(kind):
    x, running = kind([[7.0], [9.0]]), [kind([0], "float16"), kind([0], "float16")]
    for expected in ([4, 1], [6, 1.5], [7, 1.75]):
        dense.native_batch_norm(x, None, None, *running, True, 0.5, 1e-5)
        assert [float(vector[0]) for vector in running] == expected


def test_slices_and_transposes_are_checked_only_once(kind, monkeypatch):
    wide = kind(draw((12, 8)))
    calls = [(wide[:, :4], wide[:, 4:]), (wide.T, wide.T), (wide.T, kind(draw((8, 12))))]

    def step(x, other):
        sb.batch_norm_grad(x, other, sb.batch_norm(x, residual=other, activation="relu"))

    for call in calls:
        step(*call)
    checks = []
    monkeypatch.setattr(Operands, "__init__", lambda *arguments: checks.append(arguments))
    for call in calls:
        step(*call)
    assert not checks


def test_an_out_like_x_does_not_bring_the_other_checks_back(kind, monkeypatch):
    monkeypatch.setattr(normalization, "_approved", {})
    block = kind(draw((25, 4)))
    x, out = block[:12], block[12:24]
    expected = f64(check_exact(x, out=out).y)
    monkeypatch.setattr(Inputs, "parameters", None)
    out[...] = 0
    assert check_exact(x, y_grad=x, out=out).y is out
    assert_same(out, expected)
    for first, second in [(block[11:23], x), (x, block[11:23])]:
        with pytest.raises(ValueError, match="out partly overlaps x"):
            sb.batch_norm(first, out=second)
    with pytest.raises(ValueError, match="out has shape"):
        sb.batch_norm(x, out=block[12:])
    result = sb.batch_norm(x, out=block[:12])
    assert_same(x, expected)
    with pytest.raises(ValueError, match="overwrote x"):
        sb.batch_norm_grad(x, x, result)


def test_an_out_unlike_x_is_right_and_leaves_later_calls_alone(kind, monkeypatch):
    monkeypatch.setattr(normalization, "_approved", {})
    x, zeros = kind(draw((12, 4))), np.zeros((12, 4))
    for out in [kind(zeros, "float64"), kind(zeros, "float16"), kind(zeros.T.copy()).T] * 2:
        assert check_exact(x, out=out).y is out
        assert check_exact(x).y.dtype == x.dtype


@pytest.mark.parametrize("shape", [(3000, 8), (4, 16, 20, 20)])
def test_large_outputs_keep_the_axis_order(shape):
    x = np.moveaxis(draw(shape), -1, 1).T
    for _ in range(2):
        assert strides_of(check_exact(x, y_grad=x).y) == strides_of(x)


@pytest.mark.parametrize("role", ["x", "residual", "y_grad"])
def test_channels_last_arrays_in_the_other_byte_order(role):
    arrays = {
        name: np.moveaxis(draw((2, 4, 5, 3), seed).astype(np.float32), -1, 1)
        for seed, name in enumerate(["x", "residual", "y_grad"])
    }

    def step(x, residual, y_grad):
        result = sb.batch_norm(x, data_layout="NCHW", residual=residual)
        return result.y, sb.batch_norm_grad(x, y_grad, result).x_grad

    expected = step(**arrays)
    arrays[role] = arrays[role].astype(arrays[role].dtype.newbyteorder())
    for _ in range(3):
        for ours, theirs in zip(step(**arrays), expected, strict=True):
            assert_same(ours, theirs)


def test_a_forward_mode_tangent_is_not_dropped():
    torch = pytest.importorskip("torch")
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        sb.batch_norm(torch.autograd.forward_ad.make_dual(*torch.randn(2, 5, 3)))
