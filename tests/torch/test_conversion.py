import copy
import pickle

import numpy as np
import pytest

import sparsebn as sb
from tests.support import assert_close, assert_same

torch = pytest.importorskip("torch")
from torch import nn
from torch.nn.utils import parametrize

from sparsebn.torch import BatchNorm, BatchNorm2d, BatchNorm3d, SyncBatchNorm, convert, revert
from tests.torch.modules import AlwaysFrozen

PUBLIC = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm


class OwnForward(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x).relu()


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
    assert list(map(type, plain)) == [BatchNorm, BatchNorm2d, BatchNorm3d, SyncBatchNorm]
    synchronized = convert(plain, sync=True, process_group="ours")
    assert [layer.process_group for layer in synchronized] == ["ours"] * 3 + ["theirs"]
    for start in (model(), convert(model()), synchronized):
        converted = convert(nn.SyncBatchNorm.convert_sync_batchnorm(start))
        assert set(map(type, converted)) == {SyncBatchNorm}


@pytest.mark.parametrize("stock", PUBLIC[:3])
def test_a_synchronized_layer_is_still_of_its_own_class_and_no_other(stock):
    layer = convert(stock(2), sync=True)
    assert isinstance(layer, SyncBatchNorm)
    assert [cls for cls in PUBLIC if isinstance(layer, cls)] == [stock]


def test_code_that_looks_for_pytorchs_classes_finds_a_synchronized_layer():
    for layer in (convert(nn.SyncBatchNorm(2)), SyncBatchNorm(2)):
        assert [isinstance(layer, cls) for cls in PUBLIC] == [True, True, True, False]
        layer.to("meta")
        assert [isinstance(layer, cls) for cls in PUBLIC] == [False, False, False, True]
        assert isinstance(layer, SyncBatchNorm)
        assert type(layer.to_empty(device="cpu")) is SyncBatchNorm
    assert isinstance(SyncBatchNorm(2, device="meta"), nn.SyncBatchNorm)
    assert not isinstance(BatchNorm(2), SyncBatchNorm)


@pytest.mark.parametrize("sync", [False, True])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_a_lazy_layer_is_ours_from_its_first_call(rank, sync):
    model = nn.Sequential(getattr(nn, f"LazyBatchNorm{rank}d")(), nn.ReLU())
    model = convert(model, sync).half()
    one_row = torch.ones(1, 3, *[1] * rank, dtype=torch.float16)  # PyTorch's would refuse it.
    assert_same(model(one_row), 0)
    assert type(model[0]) is type(convert(PUBLIC[rank - 1](3), sync))
    assert (model[0].num_features, model[0].running_var.dtype) == (3, torch.float32)


def test_a_lazy_layer_takes_a_container_and_a_checkpoint():
    x, trained = sb.SparseCOO([[0, 1]], np.float32([[1, 2], [3, 6]])), nn.BatchNorm1d(2, momentum=1)
    assert_close(convert(nn.LazyBatchNorm1d())(x, activation="relu").values, [[0, 0], [1, 1]], 1e-4)
    trained(torch.tensor(x.values))
    layer = convert(nn.LazyBatchNorm1d())
    layer.load_state_dict(trained.state_dict())
    assert_close(layer.eval()(x).values, trained.eval()(torch.tensor(x.values)))
    assert type(revert(convert(nn.LazyBatchNorm1d()))) is nn.LazyBatchNorm1d


@pytest.mark.parametrize("sync", [False, True])
def test_revert_gives_back_the_model_that_was_converted(sync):
    norms = [cls(2) for cls in (*PUBLIC, AlwaysFrozen, OwnForward)]
    model = nn.Sequential(*norms, nn.Sequential(nn.BatchNorm1d(2).half(), nn.GELU()))

    def facts():
        dtypes = {key: tensor.dtype for key, tensor in model.state_dict().items()}
        return [(type(module), vars(module).keys() | ()) for module in model.modules()], dtypes

    before = facts()
    assert revert(convert(convert(model), sync)) is model
    assert facts() == before
    assert b"sparsebn" not in pickle.dumps(model)


def test_revert_makes_stock_layers_of_those_built_as_ours():
    model = nn.Sequential(BatchNorm(2), BatchNorm2d(2), BatchNorm3d(2), SyncBatchNorm(2))
    assert tuple(map(type, revert(model))) == PUBLIC


def test_revert_does_not_round_a_variance_to_infinity():
    model = convert(nn.Sequential(nn.BatchNorm1d(2), nn.BatchNorm1d(2))).half()
    model[1].running_var.fill_(90_000)
    with pytest.raises(ValueError, match=r"running_var of 1 is too large.*model\.float"):
        revert(model)
    assert set(map(type, model)) == {BatchNorm}
    assert_same(revert(model.float())[1].running_var, 90_000)


def test_a_parametrization_outlasts_convert_and_revert():
    layer, x = nn.BatchNorm1d(2), torch.randn(9, 2)
    parametrize.register_parametrization(layer, "weight", nn.Softmax(0))
    expected = layer(x)
    for change, cls in ((convert, BatchNorm), (revert, nn.BatchNorm1d)):
        assert_close(change(layer)(x), expected, 1e-5)
        assert parametrize.type_before_parametrizations(layer) is cls
    assert type(parametrize.remove_parametrizations(layer, "weight")) is nn.BatchNorm1d


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("tool", [torch.jit.script, torch.fx.symbolic_trace])
def test_tools_that_need_stock_layers_point_to_revert(tool):
    model = convert(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.ReLU())).eval()
    for part in (model, model[1]):
        with pytest.raises(TypeError, match=r"call sparsebn\.torch\.revert\(model\)"):
            tool(part)
    expected = model(x := torch.randn(9, 2))
    assert_close(tool(revert(model))(x), expected)


def test_quantization_fuses_a_reverted_model():
    model = revert(convert(nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2), nn.ReLU())))
    fused = torch.ao.quantization.fuse_modules(model.eval(), ["0", "1", "2"])
    assert type(fused[0]) is torch.ao.nn.intrinsic.ConvReLU2d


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
    from tests.torch.unet import UNet, training_step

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
