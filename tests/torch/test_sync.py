"""Real processes on loopback, against one process on the concatenated rows."""

import os
import time
from datetime import timedelta

import pytest

from sparsebn.testing import reference_batch_norm
from tests.support import DTYPES, assert_close, assert_same, draw, draw_cloud, run_python

torch = pytest.importorskip("torch")
import torch.distributed as dist
from torch import nn

from sparsebn.torch import BatchNorm, SyncBatchNorm, convert


def launch(scenario, ranks, folder):
    """Forks from a fresh interpreter, so that the imports are paid for once."""
    code = f"""
        import multiprocessing
        from tests.torch import test_sync
        common = {ranks}, "{folder}/store", "{scenario.__name__}"
        arguments = [(rank, *common) for rank in range({ranks})]
        context = multiprocessing.get_context("fork")
        workers = [context.Process(target=test_sync.join, args=each) for each in arguments]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
        assert not any(worker.exitcode for worker in workers)
    """
    run_python(code, GLOO_SOCKET_IFNAME="lo0" if os.uname().sysname == "Darwin" else "lo")


def join(rank, ranks, store, scenario):
    timeout = timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{store}", timeout, ranks, rank)
    torch.manual_seed(0)
    globals()[scenario](rank)


def gathered(tensor):
    pieces = [None] * dist.get_world_size()
    dist.all_gather_object(pieces, tensor.detach())
    return pieces


def matches_one_process(rank):
    cases = [((0, 7, 5000), (), dtype) for dtype in DTYPES]
    cases += [(rows, (), "float32") for rows in ((1, 1, 0), (0, 1, 0), (0, 0, 0))]
    cases += [((2, 1, 3), tail, "float32") for tail in ((20,), (3, 4), (2, 2, 2))]
    for rows, tail, dtype in cases:
        shape, offset = (sum(rows), 3, *tail), 1e5 if dtype in ("float32", "float64") else 0
        x, y_grad, residual = (
            torch.tensor(draw(shape, seed, 1) + offset * (seed == 0)).to(getattr(torch, dtype))
            for seed in range(3)
        )
        layer, alone = SyncBatchNorm(3).double(), SyncBatchNorm(3).double()
        alone._peers = lambda: None
        alone(x)
        mine = x.split(rows)[rank].clone().requires_grad_()
        y = layer(mine, residual.split(rows)[rank], "relu")
        y.backward(y_grad.split(rows)[rank])

        exact = reference_batch_norm(x, data_layout="NCHW", residual=residual, activation="relu")
        y, x_grad = torch.cat(gathered(y)), torch.cat(gathered(mine.grad))
        totals = (sum(gathered(parameter.grad)) for parameter in layer.parameters())
        assert exact.error(y) <= 1
        assert exact.gradient_error(y_grad * (y > 0), x_grad, *totals) <= 1
        for ours, expected in zip(layer.buffers(), alone.buffers(), strict=True):
            assert_close(ours, expected)
            assert len({piece.numpy().tobytes() for piece in gathered(ours)}) == 1


def counts_collectives(rank):
    def collectives(action):
        with torch.profiler.profile() as profile:
            result = action()
        return result, sum(event.name.startswith("c10d::") for event in profile.events())

    layer, x = SyncBatchNorm(4), draw_cloud(10 + rank).to_torch()
    y, forward = collectives(lambda: layer(x))
    _, backward = collectives(lambda: y.to_dense().sum().backward())
    _, inference = collectives(lambda: layer.eval()(x))
    assert (forward, backward, inference) == (1, 1, 0)


def trains_under_ddp(rank):
    def model():
        torch.manual_seed(0)
        return nn.Sequential(
            nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1)
        ).double()

    x, rows, alone = torch.tensor(draw((20, 3))), (0, 3, 17), model()
    alone(x).square().sum().backward()
    for converted in (
        convert(model(), sync=True),
        convert(nn.SyncBatchNorm.convert_sync_batchnorm(model())),
    ):
        parallel = nn.parallel.DistributedDataParallel(converted)
        (3 * parallel(x.split(rows)[rank]).square().sum()).backward()
        for ours, expected in zip(converted.parameters(), alone.parameters(), strict=True):
            assert_close(ours.grad, expected.grad, 1e-10)


def keeps_to_its_group(rank):
    group = dist.new_group([0, 2])
    layer = (
        SyncBatchNorm(1, momentum=1, process_group=group) if rank != 1 else BatchNorm(1, momentum=1)
    )
    layer(torch.full((2, 1), 10.0**rank))
    assert layer.running_mean.item() == (10 if rank == 1 else 50.5)


def everything_on_three_ranks(rank):
    for scenario in (matches_one_process, counts_collectives, trains_under_ddp, keeps_to_its_group):
        scenario(rank)


@pytest.mark.slow
def test_three_ranks(tmp_path):
    launch(everything_on_three_ranks, 3, tmp_path)


def empty_spconv_tensor(rank):
    import spconv.pytorch as spconv

    cloud = draw_cloud(50 * rank)
    built = spconv.SparseSequential(nn.Sequential(SyncBatchNorm(4, momentum=1)), nn.ReLU())
    converted = convert(
        spconv.SparseSequential(nn.BatchNorm1d(4, momentum=1), nn.ReLU()), sync=True
    )
    wrapped = spconv.SparseSequential(convert(nn.BatchNorm1d(4, momentum=1), sync=True))
    for model in (built, converted, wrapped):
        model(cloud.to_spconv()).features.sum().backward()
        assert_close(next(model.buffers()), draw_cloud(50).values.mean(axis=0))


def test_spconv_does_not_skip_the_layer_on_an_empty_rank(tmp_path, spconv):
    launch(empty_spconv_tensor, 2, tmp_path)


def one_rank_dies(rank):
    layer = SyncBatchNorm(2)
    layer(torch.randn(5, 2))
    before = [buffer.clone() for buffer in layer.buffers()]
    dist.barrier()
    if rank == 1:
        time.sleep(0.2)
        os._exit(0)
    with pytest.raises(RuntimeError):
        layer(torch.randn(5, 2))
    for buffer, expected in zip(layer.buffers(), before, strict=True):
        assert_same(buffer, expected)


def test_a_dead_rank_is_an_error_that_leaves_the_statistics_whole(tmp_path):
    launch(one_rank_dies, 2, tmp_path)


def test_importing_and_converting_add_no_global_hook(spconv):
    code = """
        import spconv.pytorch as spconv
        from torch import nn
        from sparsebn.torch import BatchNorm, convert

        convert(spconv.SparseSequential(BatchNorm(2), nn.ReLU()), sync=True)
        hooks = vars(nn.modules.module).items()
        print([name for name, value in hooks if name.startswith("_global_") and value])
    """
    assert run_python(code) == "[]"
