"""What the layers do off the CPU. The meta device has no data, so any wait for it is an error."""

import pytest

import sparsebn as sb
from tests.support import assert_close, assert_same, draw_cloud

torch = pytest.importorskip("torch")
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from sparsebn.torch import BatchNorm, batch_norm, register_container


class Subclass(torch.Tensor):
    """Takes the route of a device without kernels, but has numbers to check."""


def operators_in(function, *arguments):
    nodes = make_fx(function)(*arguments).graph.nodes
    return {str(node.target).split(".")[1]: node for node in nodes if "aten." in str(node.target)}


@pytest.mark.parametrize("momentum", [0.1, None])
def test_a_step_never_waits_for_the_device(momentum):
    x = torch.empty(9, 3, device="meta", dtype=torch.float16, requires_grad=True)
    y = BatchNorm(3, momentum=momentum, device="meta").half()(x, residual=x, activation="relu")
    y.sum().backward()
    assert (y.device.type, y.dtype, x.grad.shape) == ("meta", torch.float16, (9, 3))


def test_a_device_checks_the_sites_of_a_residual_itself():
    class Voxels(tuple):
        pass

    register_container(Voxels, lambda x: x[1], lambda x, y: Voxels((x[0], y)), lambda x: x[0])

    def step(sites, others, x):
        return batch_norm(
            Voxels((sites, x)), None, None, training=True, residual=Voxels((others, x))
        )[1]

    sites, x = torch.arange(9), torch.randn(9, 3)
    assert "_assert_async" in operators_in(step, *(t.to("meta") for t in (sites, sites, x)))
    with pytest.raises(ValueError, match="residual is on other sites"):
        step(*(t.to("meta") for t in (sites, sites[1:], x)))

    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    assert_same(compiled(sites, sites.clone(), x), step(sites, sites, x))
    with pytest.raises(RuntimeError, match="residual is on other sites"):
        compiled(sites, sites.flip(0), x)


def test_uncoalesced_input_that_needs_a_gradient_never_waits():
    x = draw_cloud().to_torch().to("meta")._coalesced_(False).requires_grad_()
    assert BatchNorm(4, device="meta")(x, residual=x).shape == x.shape


def test_an_unknown_device_is_never_given_mixed_dtypes():
    layer, x = BatchNorm(3, device="meta").half().eval(), torch.empty(9, 3, device="meta").half()
    (norm,) = (node for name, node in operators_in(layer, x).items() if "batch_norm" in name)
    assert {node.meta["val"].dtype for node in norm.all_input_nodes} == {torch.float32}


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("rows", [0, 1, 30])
def test_pytorchs_operator_gives_what_our_kernels_do(dtype, rows):
    x, outcomes = torch.randn(rows, 3).to(dtype), []
    for given in (x, x.as_subclass(Subclass)):
        layer = BatchNorm(3)
        y = layer(given, given, nn.SiLU()).as_subclass(torch.Tensor)
        outcomes.append([y, layer.state_dict()])
    torch.testing.assert_close(*outcomes, rtol=2e-3, atol=2e-3)


def test_a_captured_graph_goes_on_averaging():
    layer, batches = BatchNorm(3, momentum=None), torch.randn(4, 30, 3)
    graphs = []
    step = torch.compile(layer, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    for batch in batches:
        step(batch)
    assert len(graphs) == 1
    assert ".item()" not in graphs[0].code
    assert_close(layer.running_mean, sb.Moments.of(batches.flatten(0, 1).numpy()).mean)
    assert_close(layer.running_var, batches.var(1).mean(0))
