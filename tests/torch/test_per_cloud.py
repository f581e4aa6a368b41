"""The instance and group norm layers. The conformance tests hold their arithmetic to the bound."""

import pytest

torch = pytest.importorskip("torch")
from torch.nn import functional

import sparsebn as sb
from sparsebn.torch import GroupNorm, InstanceNorm
from tests.support import assert_close, assert_same, draw_cloud


def layer_and_input(groups, dtype=torch.float64):
    torch.manual_seed(0)
    layer = (InstanceNorm(4) if groups == 4 else GroupNorm(groups, 4)).to(dtype)
    for parameter in layer.parameters():
        parameter.data.normal_()
    batch = torch.tensor([3, 0, 3, 0, 0, 3, 7, 7, 3, 7])
    return layer, torch.randn(10, 4, dtype=dtype, requires_grad=True), batch


@pytest.mark.parametrize("groups", [1, 2, 4])
def test_each_cloud_gets_what_pytorch_gives_it_alone(groups):
    layer, x, batch = layer_and_input(groups)
    y = layer(x, batch)
    for cloud in batch.unique():
        alone = functional.group_norm(x[batch == cloud].T[None], groups, layer.weight, layer.bias)
        assert_close(y[batch == cloud], alone[0].T, 1e-12)
    torch.nn.GroupNorm(groups, 4).load_state_dict(layer.state_dict())


@pytest.mark.parametrize(("groups", "activation"), [(4, None), (2, "relu")])
def test_first_second_and_batched_derivatives(groups, activation):
    layer, x, batch = layer_and_input(groups)

    def run(x, weight, bias):
        layer._parameters.update(weight=weight, bias=bias)
        return layer(x, batch, activation=activation)

    inputs = x, layer.weight, layer.bias
    assert torch.autograd.gradcheck(run, inputs, check_batched_grad=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(run, inputs)


def test_containers_say_which_cloud_a_row_is_in():
    spconv = pytest.importorskip("sparsebn.spconv")
    cloud, layer = draw_cloud(4), InstanceNorm(4)  # Square indices do not show their orientation.
    expected = sb.instance_norm_coo(cloud).y.values
    coords, features = torch.tensor(cloud.indices.T).int(), torch.tensor(cloud.values)
    assert_same(layer(cloud).values, expected)
    assert_same(layer(cloud.to_torch()).detach()._values(), expected)
    assert_same(layer(spconv.SparseConvTensor(features, coords, [9] * 3, 2)).features, expected)


def test_compiled_and_under_autocast():
    layer, x, batch = layer_and_input(2, torch.float32)
    compiled = torch.compile(layer, backend="eager")
    assert_same(compiled(x, batch, activation=torch.nn.ReLU()), layer(x, batch).relu())
    with torch.autocast("cpu", torch.bfloat16):
        y = layer(x @ torch.eye(4), batch)
    y.sum().backward()
    assert (y.dtype, layer.weight.grad.dtype) == (torch.bfloat16, torch.float32)


def test_bad_arguments():
    layer, x, batch = layer_and_input(2)
    calls = {
        "batch must give each row's cloud": lambda: layer(x),
        "batch must hold integers": lambda: layer(x, batch.float()),
        r"batch has shape \(9,\)": lambda: layer(x, batch[1:]),
        r"input has shape \(10, 2\)": lambda: layer(x[:, :2], batch),
        "num_groups is 3": lambda: GroupNorm(3, 4),
    }
    for message, call in calls.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()
