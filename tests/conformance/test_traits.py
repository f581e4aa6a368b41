"""Checks are remembered for a kind of call, so none may pass for a call that only looks alike."""

from itertools import product

import numpy as np
import pytest

import sparsebn as sb
from sparsebn import dense
from tests.support import assert_same, check_exact, draw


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


@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (2, 3, 1, 5), (1, 3, 2, 2, 3)])
def test_channels_last_images_in_every_mix_of_formats(shape):
    torch = pytest.importorskip("torch")
    x, y_grad = torch.randn(2, *shape)
    formats = [lambda t: t, lambda t: t.movedim(1, -1).contiguous().movedim(-1, 1)]
    for ours, theirs in list(product(formats, repeat=2)) * 2:
        for residual in (None, theirs(y_grad)):
            options = {"y_grad": theirs(y_grad), "residual": residual, "data_layout": "NCHW"}
            y = check_exact(ours(x), **options).y
            assert y.is_contiguous() == ours(x).is_contiguous()


@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (2, 3, 1, 5), (1, 3, 2, 2, 3), (4, 16, 20, 20)])
def test_channels_last_arrays_in_every_mix_of_formats(shape):
    x, y_grad = draw(shape, axis=1), draw(shape, 1, axis=1)
    formats = [np.ascontiguousarray, lambda a: np.moveaxis(np.moveaxis(a, 1, -1).copy(), -1, 1)]
    for ours, theirs in list(product(formats, repeat=2)) * 2:
        for residual in (None, theirs(y_grad), theirs(y_grad.astype(np.float64))):
            options = {"y_grad": theirs(y_grad), "residual": residual, "data_layout": "NCHW"}
            y = check_exact(ours(x), **options).y
            assert y.flags.c_contiguous == ours(x).flags.c_contiguous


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
