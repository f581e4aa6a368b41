import copy
import os
import re
import sys
from collections import OrderedDict
from datetime import timedelta

import pytest

from tests.support import ROOT, assert_close, assert_same, run_python

torch = pytest.importorskip("torch")
import torch.distributed as dist
from torch import nn
from torch.profiler import profile

import sparsebn.spconv as spconv
from sparsebn.torch import convert, fold
from tests.spconv.samples import draw_tensor, gradients, small_unet


def block(*activation, channels=70, kernel_size=3):
    norm = nn.BatchNorm1d(channels)
    for tensor in (*norm.parameters(), norm.running_mean, norm.running_var):
        nn.init.uniform_(tensor, 0.2, 2)
    return spconv.SparseSequential(spconv.SubMConv3d(4, channels, kernel_size), norm, *activation)


def one_by_one(sequence, x):
    features = sequence[0](x).features
    return nn.Sequential(*list(sequence)[1:])(features)


def test_the_ways_to_fill_a_sequence():
    first, second, third = nn.ReLU(), nn.Tanh(), spconv.Identity()
    sequence = spconv.SparseSequential(OrderedDict(a=first), b=second)
    sequence.add(third)
    assert list(dict(sequence.named_children())) == ["a", "b", "2"]
    assert (len(sequence), sequence[0], sequence[-1]) == (3, first, third)
    with pytest.raises(ValueError, match="two modules are named 'a'"):
        spconv.SparseSequential(OrderedDict(a=first), a=second)


def test_dense_layers_follow_to_dense():
    model = spconv.SparseSequential(block(nn.ReLU()), spconv.ToDense(), nn.MaxPool3d(9))
    assert model(draw_tensor(dtype=torch.float32)).shape == (2, 70, 1, 1, 1)


def test_a_stock_norm_trains_on_our_kernels():
    ours, x = block(nn.ReLU()), draw_tensor(300, dtype=torch.float32)
    stock = copy.deepcopy(ours)
    with profile() as recorded:
        y = ours(x).features
    assert not any(
        re.search("aten::.*(batch_norm|relu)", event.name) for event in recorded.events()
    )
    expected = one_by_one(stock, x)
    for each in (y, expected):
        each.sin().mean().backward()
    assert_close(y, expected, 1e-5)
    assert_close(gradients(ours), gradients(stock), 1e-5)
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())


@pytest.mark.parametrize("after", [(), (nn.ReLU(),), (nn.LeakyReLU(0.2), nn.Tanh()), (nn.Tanh(),)])
@pytest.mark.parametrize("scale", [1, 1e35])
def test_a_norm_inside_the_convolution_gives_the_bits_of_a_separate_one(after, scale):
    model, x = block(*after).eval(), draw_tensor(300, dtype=torch.float32)
    model[1].weight.data *= scale  # Beyond what float32 coefficients can hold exactly.
    separate = model(x).features
    with torch.no_grad():
        assert_same(model(x).features, separate)
        assert_close(separate / scale, one_by_one(model, x) / scale, 1e-5)


def test_no_grad_alone_does_not_freeze_a_norm():
    model, x = block(nn.ReLU()), draw_tensor(300, dtype=torch.float32)
    with torch.no_grad():
        assert_close(model(x).features, one_by_one(model, x), 1e-5)
    assert model[1].num_batches_tracked == 2


@pytest.mark.parametrize("hooked", range(3))
def test_a_hook_sees_its_own_modules_output(hooked):
    model, x, seen = block(nn.ReLU()).eval(), draw_tensor(dtype=torch.float32), []
    model[hooked].register_forward_hook(lambda _, __, y: seen.append(getattr(y, "features", y)))
    with torch.no_grad():
        model(x), one_by_one(model, x)
    assert_close(*seen, 1e-5)


@pytest.mark.parametrize("kernel_size", [1, 3])
def test_fold(kernel_size):
    model = block(nn.ReLU(), channels=4, kernel_size=kernel_size).double().eval()
    folded, x = fold(model), draw_tensor(300)
    assert not any(isinstance(module, nn.BatchNorm1d) for module in folded.modules())
    with torch.no_grad():
        assert_close(folded(x).features, one_by_one(model, x), 1e-12)


def test_no_rows_leave_the_running_statistics_alone():
    model = block(nn.ReLU())
    before = model[1].running_mean.clone()
    model(draw_tensor(0, dtype=torch.float32)).features.sum().backward()
    assert_same(model[1].running_mean, before)
    assert not gradients(model).any()


def train_on_one_cloud(rank, store):
    """Two processes with a cloud each, one of them empty at times, beside one with both."""
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=120), 2, rank)
    torch.manual_seed(0)
    alone = small_unet().double()
    shared = nn.parallel.DistributedDataParallel(convert(copy.deepcopy(alone), sync=True))

    def part(x, rows):
        return spconv.SparseConvTensor(x.features[rows], x.indices[rows], x.spatial_shape, 2)

    whole = draw_tensor(400)
    for x in (whole, part(whole, whole.indices[:, 0] == 0)):
        alone(x).features.sin().sum().backward()
        (2 * shared(part(x, x.indices[:, 0] == rank)).features.sin().sum()).backward()
        assert_close(gradients(shared), gradients(alone), 1e-8)
    torch.testing.assert_close(shared.module.state_dict(), alone.state_dict())
    dist.destroy_process_group()


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="it forks")
def test_distributed_training_with_synchronized_norms(tmp_path):
    code = f"""
        from torch.multiprocessing import start_processes
        from tests.spconv.test_modules import train_on_one_cloud
        start_processes(train_on_one_cloud, ("{tmp_path}/store",), 2, start_method="fork")
    """
    run_python(code, GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")


@pytest.mark.slow
def test_the_example_learns_to_label_a_real_scan(clouds):
    arguments = ["", str(clouds / "aerial_pf8_extrabytes.laz"), "--voxel-size=0.25"]
    code = f"""
        import runpy, sys
        sys.argv = {arguments!r}
        runpy.run_path({str(ROOT / "examples" / "label_a_scan.py")!r}, run_name="__main__")
    """
    guessing, learned = map(float, re.findall(r"([\d.]+)%", run_python(code)))
    assert learned > guessing + 20


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_inference_rounds_once_for_the_whole_block(dtype):
    narrow, x = block(nn.GELU()).to(dtype).eval(), draw_tensor(300, dtype=dtype)
    wide = copy.deepcopy(narrow).float()
    with torch.no_grad():
        expected = wide(x.replace_feature(x.features.float())).features.to(dtype)
        torch.testing.assert_close(narrow(x).features, expected, rtol=0, atol=0)
