import copy
import pickle

import numpy as np
import pytest

import sparsebn as sb
from tests.support import assert_close, assert_same

torch = pytest.importorskip("torch")
from torch import nn

from sparsebn.torch import BatchNorm, SyncBatchNorm, convert


class OwnForward(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x).relu()


class AlwaysFrozen(nn.BatchNorm1d):
    def train(self, mode=True):
        return super().train(False)


def test_everything_but_the_arithmetic_is_kept():
    shared = nn.BatchNorm1d(3).eval()
    model = nn.Sequential(
        shared, nn.ReLU(), nn.Sequential(nn.BatchNorm1d(3), shared), OwnForward(3)
    )
    calls = []
    shared.register_forward_hook(lambda *_: calls.append(1))
    x, state = torch.randn(9, 3), model.state_dict(keep_vars=True)
    expected = copy.deepcopy(model)(x)
    calls.clear()

    assert convert(convert(model)) is model
    assert list(map(type, model.modules()))[1:] == [
        BatchNorm,
        nn.ReLU,
        nn.Sequential,
        BatchNorm,
        OwnForward,
    ]
    assert_close(model(x), expected, 1e-5)
    assert (len(calls), shared.training) == (2, False)
    assert [(key, id(tensor)) for key, tensor in model.state_dict(keep_vars=True).items()] == [
        (key, id(tensor)) for key, tensor in state.items()
    ]


@pytest.mark.parametrize(("sync", "ours"), [(False, BatchNorm), (True, SyncBatchNorm)])
def test_a_subclass_keeps_its_other_methods(sync, ours):
    layer = pickle.loads(pickle.dumps(convert(convert(AlwaysFrozen(3)), sync)))
    assert isinstance(layer, ours)
    assert isinstance(layer, AlwaysFrozen)
    assert not layer.train().training
    assert_same(layer(-torch.ones(1, 3), activation="relu"), np.zeros((1, 3)))


def test_a_half_model_gets_float32_statistics():
    assert convert(nn.BatchNorm1d(3).half()).running_var.dtype == torch.float32


def test_which_layers_become_synchronized():
    def model():
        stock = nn.SyncBatchNorm(2, process_group="theirs")
        return nn.Sequential(nn.BatchNorm1d(2), nn.BatchNorm2d(2), nn.BatchNorm3d(2), stock)

    plain = convert(model())
    assert list(map(type, plain)) == [BatchNorm, nn.BatchNorm2d, nn.BatchNorm3d, SyncBatchNorm]
    synchronized = convert(plain, sync=True, process_group="ours")
    assert [layer.process_group for layer in synchronized] == ["ours"] * 3 + ["theirs"]
    for start in (model(), convert(model()), synchronized):
        converted = convert(nn.SyncBatchNorm.convert_sync_batchnorm(start))
        assert set(map(type, converted)) == {SyncBatchNorm}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_inside_pytorch_geometric():
    geometric = pytest.importorskip("torch_geometric.nn")
    theirs = geometric.MLP([4, 8, 8, 2], norm="batch_norm")
    ours = convert(copy.deepcopy(theirs))
    assert [type(norm.module) for norm in ours.norms] == [BatchNorm] * 2
    x = torch.randn(40, 4)
    assert_close(ours(x), theirs(x), 1e-5)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.fixture
def scan(clouds):
    return sb.read_points(clouds / "kitti_000000.bin").voxelize(0.8).to_spconv()


@pytest.mark.parametrize("fused", [False, True])
def test_a_spconv_unet_trains_the_same_converted_or_not(spconv, scan, fused):
    from benchmarks.unet import UNet, training_step

    torch.manual_seed(0)
    theirs = UNet(width=8)
    ours = convert(copy.deepcopy(theirs)).fuse(fused)
    steps = [training_step(model, scan) for model in (ours, theirs)]
    losses = np.array([[step() for step in steps] for _ in range(20)])
    assert losses[-1, 0] < losses[0, 0] / 2
    np.testing.assert_allclose(losses[:, 0], losses[:, 1], rtol=1e-3)

    for source, target in ((ours, UNet(width=8)), (theirs, convert(UNet(width=8)))):
        target.load_state_dict(source.state_dict())
        assert_close(target.eval()(scan).features, source.eval()(scan).features, 1e-4)


def test_fit_recalibrates_statistics_that_a_small_momentum_left_behind():
    layer, batches = BatchNorm(2, momentum=0.01), 50 + 3 * torch.randn(20, 100, 2)
    for batch in batches:
        layer(batch)
    rows = batches.flatten(0, 1)
    assert layer.eval()(rows).mean() > 10
    fitted = sb.BatchNorm(2, unbiased=True).fit(list(batches))
    layer.running_mean.copy_(torch.tensor(fitted.running_mean))
    layer.running_var.copy_(torch.tensor(fitted.running_var))
    assert_close(torch.stack(torch.std_mean(layer(rows), dim=0)), [[1, 1], [0, 0]], 1e-5)
