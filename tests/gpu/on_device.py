"""What only a real GPU can show. `python -m benchmarks.gpu --test` runs this with the rest."""

import copy

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import sparsebn as sb
from sparsebn import backends, core
from sparsebn.backends.interface import NO_UPDATE
from sparsebn.testing import reference_batch_norm
from sparsebn.torch import BatchNorm, convert
from sparsebn.torch.distributed import Peers
from tests.support import assert_close, assert_same, check_exact, draw_cloud

each_momentum = pytest.mark.parametrize("momentum", [0.1, None])


def layer_and_input(momentum):
    layer = BatchNorm(5, momentum=momentum).cuda()
    return layer, torch.randn(9000, 5, device="cuda", requires_grad=True)


def step(layer, x):
    y = layer(x, residual=x, activation="relu")
    return y, *torch.autograd.grad(y, [x, *layer.parameters()], x)


def test_triton_runs_here():
    assert type(backends.backend_for(torch.ones(1, device="cuda"))).__name__ == "GpuBackend"


@each_momentum
def test_the_host_never_waits(momentum):
    layer, x = layer_and_input(momentum)
    step(layer, x)
    torch.cuda.set_sync_debug_mode("error")
    try:
        step(layer, x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert layer.num_batches_tracked == 2


@each_momentum
def test_a_cuda_graph_replays_on_new_data(momentum):
    layer, x = layer_and_input(momentum)
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(layer, x)
    with torch.cuda.graph(graph, stream=side):
        captured = step(layer, x)
    x.detach().normal_(3, 2)
    eager = copy.deepcopy(layer)
    graph.replay()
    for ours, expected in zip(captured, step(eager, x.detach().requires_grad_()), strict=True):
        assert_same(ours, expected)
    for ours, expected in zip(layer.buffers(), eager.buffers(), strict=True):
        assert_same(ours, expected)


@each_momentum
def test_compiled_with_reduced_overhead(momentum):
    layer, x = layer_and_input(momentum)
    eager = copy.deepcopy(layer)
    compiled = torch.compile(layer, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):  # It warms up, records, and then replays.
        torch.compiler.cudagraph_mark_step_begin()
        x.detach().normal_(3, 2)
        assert_close(step(compiled, x)[1], step(eager, x)[1], 1e-5)
    assert_close(layer.running_var, eager.running_var)


def test_nccl_with_one_rank(tmp_path):
    dist.init_process_group("nccl", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:  # A layer would skip the collectives with one rank, so the core is called.
        x, y_grad = torch.randn(2, 9000, 5, device="cuda")
        peers = Peers(dist.group.WORLD, 1)
        y, _, reserve = core.forward(x, 1, (None,) * 4, 1e-5, NO_UPDATE, peers=peers)
        gradients = core.backward(x, y_grad, reserve)
    finally:
        torch.cuda.synchronize()
        dist.destroy_process_group()
    exact = reference_batch_norm(x)
    assert exact.error(y) <= 1
    assert exact.gradient_error(y_grad, *gradients[:3]) <= 1


@pytest.mark.parametrize("activation", [nn.ReLU, nn.GELU])
def test_a_converted_training_step(activation):
    torch.manual_seed(0)
    stock = nn.Sequential(nn.Linear(4, 32), nn.BatchNorm1d(32), activation(), nn.Linear(32, 3))
    ours, x = convert(copy.deepcopy(stock).cuda()), torch.randn(5000, 4, device="cuda")
    for model, points in [(stock.to("cuda", torch.float64), x.double()), (ours, x)]:
        model(points).square().mean().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
    for name, expected in stock.state_dict().items():
        assert_close(ours.state_dict()[name], expected, 1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("shape", [(1_000_003, 3), (200_000, 64), (24, 32, 5000)])
def test_arrays_that_fill_the_device(dtype, shape):
    x, y_grad = torch.randn(2, *shape, device="cuda").add(2).to(dtype)
    check_exact(x.clone(), y_grad=y_grad.clone(), data_layout="NCL", activation="relu")


def test_tensors_on_the_last_device():
    x = torch.randn(9000, 5, device=torch.cuda.device_count() - 1)
    check_exact(x, y_grad=x)
    assert torch.cuda.current_device() == 0


def test_more_than_2_to_the_31_elements():
    x = torch.zeros(2**29 + 8, 4, dtype=torch.float16, device="cuda")
    x[-(2**20) :] = 1
    share = 2**20 / len(x)
    exact = reference_batch_norm([[0.0], [1.0]], [share], [share * (1 - share)], is_test=True)
    assert exact.error(sb.batch_norm(x, out=x).y[[0, -1], 3:]) <= 1


def test_mixed_devices_and_cpu_only_functions():
    cloud = draw_cloud()
    x = sb.SparseCOO(torch.tensor(cloud.indices).cuda(), torch.tensor(cloud.values).cuda())
    assert_close(sb.batch_norm_coo(x).y.values, sb.batch_norm_coo(cloud).y.values)
    for _ in range(2):  # Checks are remembered for a kind of call, of which the device is a part.
        sb.batch_norm_coo(x, scale=torch.ones(4).cuda())
    calls = [
        lambda: sb.batch_norm_coo(x, scale=torch.ones(4)),
        lambda: sb.batch_norm_coo(x, scale=np.ones(4)),
        lambda: sb.batch_norm_coo(cloud, residual=x.values),
        lambda: sb.Moments.of(cloud) + sb.Moments.of(x),
        lambda: sb.sparse_conv(x, np.ones((1, 1, 1, 4, 4))),
        x.to_scipy,
    ]
    for call in calls:
        with pytest.raises(ValueError, match="cuda"):
            call()
