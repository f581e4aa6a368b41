"""What only a real GPU can show. `python -m benchmarks.gpu --test` runs this with the rest."""

import numpy as np
import pytest
import torch

import sparsebn as sb
from sparsebn.testing import reference_batch_norm
from sparsebn.torch import BatchNorm
from tests.support import assert_close, assert_same, draw_cloud


def step(layer, x):
    y = layer(x, residual=x, activation="relu")
    return y, *torch.autograd.grad(y, [x, *layer.parameters()], x)


def test_the_host_never_waits():
    layer, x = BatchNorm(5).cuda(), torch.randn(9000, 5, device="cuda", requires_grad=True)
    step(layer, x)
    torch.cuda.set_sync_debug_mode("error")
    try:
        step(layer, x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert layer.num_batches_tracked == 2


def test_a_cuda_graph_replays_on_new_data():
    layer, x = BatchNorm(5).cuda(), torch.randn(9000, 5, device="cuda", requires_grad=True)
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(layer, x)
    with torch.cuda.graph(graph, stream=side):
        captured = step(layer, x)
    x.detach().normal_(3, 2)
    graph.replay()
    for ours, expected in zip(captured, step(layer, x.detach().requires_grad_()), strict=True):
        assert_same(ours, expected)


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
    calls = [
        lambda: sb.batch_norm_coo(x, scale=np.ones(4)),
        lambda: sb.batch_norm_coo(cloud, residual=x.values),
        lambda: sb.Moments.of(cloud) + sb.Moments.of(x),
        lambda: sb.sparse_conv(x, np.ones((1, 1, 1, 4, 4))),
        x.to_scipy,
    ]
    for call in calls:
        with pytest.raises(ValueError, match="cuda"):
            call()
