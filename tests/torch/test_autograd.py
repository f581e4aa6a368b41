"""The interfaces outside `sparsebn.torch`, given tensors that need a gradient."""

import numpy as np
import pytest

import sparsebn as sb
from sparsebn import dense
from tests.support import assert_same

torch = pytest.importorskip("torch")

MEAN, VARIANCE = [0.5, -1.0], [2.0, 0.5]
CALLS = {
    "training": lambda x, w, b: sb.batch_norm(x, None, None, w, b, activation="relu").y,
    "inference": lambda x, w, b: sb.batch_norm(x, MEAN, VARIANCE, w, b, True, residual=x).y,
    "a list for scale": lambda x, w, b: sb.batch_norm(x, scale=[2, 3], bias=w * b).y,
    "sparse": lambda x, w, b: sb.batch_norm_coo(sb.SparseCOO([[0, 1]], x[0] * w + b)).y.values,
    "aten": lambda x, w, b: dense.native_batch_norm(x, w, b, None, None, True, 0.1, 1e-5)[0],
}


@pytest.mark.parametrize("name", CALLS)
def test_y_stays_on_the_graph(device, name):
    inputs = [
        torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)
        for shape in [(2, 2, 2), 2, 2]
    ]
    assert torch.autograd.gradcheck(CALLS[name], inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(CALLS[name], inputs, fast_mode=True)
    plain, recorded = (
        torch.autograd.grad(CALLS[name](*inputs).exp().sum(), inputs, create_graph=create_graph)
        for create_graph in (False, True)
    )
    torch.testing.assert_close(plain, recorded)


def test_autograd_and_the_explicit_gradient_agree(device):
    x, y_grad = torch.randn(2, 9, 3, device=device)
    result = sb.batch_norm(x.requires_grad_(), activation="relu")
    result.y.backward(y_grad)
    assert_same(x.grad, sb.batch_norm_grad(x, y_grad, result).x_grad)


def test_out_is_refused_while_autograd_watches(device):
    x, out = torch.randn(9, 3, device=device, requires_grad=True), torch.ones(9, 3, device=device)
    with pytest.raises(ValueError, match="off from autograd"):
        sb.batch_norm(x, out=out)
    assert_same(out, 1)
    with torch.no_grad():
        assert_same(sb.batch_norm(x, out=out).y, sb.batch_norm(x).y)


def test_overwriting_what_another_op_saved_is_caught(device):
    x, weight = torch.randn(9, 3, device=device), torch.ones(3, device=device, requires_grad=True)
    loss = (x * weight).sum()
    sb.batch_norm(x, out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_lazy_tensors_count_as_their_numbers():
    x = torch.randn(9, 3)
    assert_same(sb.batch_norm(torch._neg_view(x)).y, sb.batch_norm(-x).y)
    zeros = torch._efficientzerotensor(9, 3)
    assert_same(sb.batch_norm(x, residual=zeros, bias=zeros[0]).y, sb.batch_norm(x).y)


def test_numpy_operands_may_go_with_a_tensor():
    x, residual, out = torch.randn(9, 3), np.arange(27.0).reshape(9, 3)[::-1], np.empty((9, 3))
    sb.batch_norm(x, scale=np.full(3, 2), residual=residual, out=out)
    wide = sb.batch_norm(x.numpy(), scale=[2] * 3, residual=residual, out=np.empty((9, 3)))
    assert_same(out, wide.y)


@pytest.mark.filterwarnings("error")
def test_a_batch_whose_warning_is_an_error_is_not_counted():
    from sparsebn.torch import BatchNorm

    layer, x = BatchNorm(3), torch.randn(9, 3)
    layer(x), layer(x)
    with pytest.raises(Warning, match="NaN"):
        layer(x * torch.nan)
    assert layer.num_batches_tracked == 2
