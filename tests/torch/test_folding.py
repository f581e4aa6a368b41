import copy
import pickle

import pytest

from tests.support import assert_close, assert_same, draw_cloud

torch = pytest.importorskip("torch")
from torch import nn

from sparsebn.torch import convert, fold

NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm


def trained(model):
    torch.manual_seed(0)
    for norm in norms_in(model):
        for vector in (*norm.parameters(), norm.running_mean, norm.running_var):
            nn.init.uniform_(vector, 0.5, 3)
    return model


def norms_in(model):
    return [module for module in model.modules() if isinstance(module, NORMS)]


@pytest.mark.parametrize(
    ("layer", "norm", "rank"),
    [
        (nn.Linear(4, 4), nn.BatchNorm1d(4), 2),
        (nn.Linear(4, 6, bias=False), nn.SyncBatchNorm(6, affine=False), 2),
        (nn.Conv1d(4, 4, 4), nn.BatchNorm1d(4, eps=0.1), 3),
        (nn.Conv2d(4, 4, 3, groups=2, bias=False), nn.BatchNorm2d(4), 4),
        (nn.Conv3d(4, 4, (1, 1, 3), groups=4), nn.BatchNorm3d(4), 5),
        (nn.ConvTranspose1d(4, 4, 3, groups=4), nn.BatchNorm1d(4), 3),
        (nn.ConvTranspose2d(4, 4, 4, 2), nn.BatchNorm2d(4), 4),
        (nn.ConvTranspose3d(4, 6, 2, groups=2), nn.BatchNorm3d(6), 5),
    ],
    ids=lambda value: type(value).__name__,
)
@pytest.mark.parametrize("prepare", [trained, lambda model: convert(trained(model), sync=True)])
def test_dense_layers(layer, norm, rank, prepare):
    model = prepare(copy.deepcopy(nn.Sequential(layer, norm, nn.ReLU())))
    before, x = copy.deepcopy(model.state_dict()), torch.randn(2, *[4] * (rank - 1))
    folded = fold(model)
    assert (norms_in(folded), type(folded), model.training) == ([], nn.Sequential, True)
    assert not any(module.training for module in folded.modules())
    assert_close(folded(x), model.eval()(x), 1e-5)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("package", ["spconv.pytorch", "sparsebn.spconv"])
def test_sparse_convolutions(spconv, package):
    library = pytest.importorskip(package)
    convolutions = [
        library.SubMConv3d(4, 4, 3, bias=False, indice_key="fine"),
        library.SubMConv3d(4, 4, 1),
        library.SparseConv3d(4, 6, 1, bias=False),
        library.SparseConv3d(6, 3, 3, 2, bias=False, indice_key="down"),
        library.SparseInverseConv3d(3, 3, 3, bias=False, indice_key="down"),
        library.SparseConv3d(3, 5, 1, 2, bias=False),
    ]
    stages = [(each, nn.BatchNorm1d(each.out_channels), nn.SiLU()) for each in convolutions]
    model = trained(library.SparseSequential(*(library.SparseSequential(*s) for s in stages)))
    cloud = draw_cloud(300).to_spconv()
    x = library.SparseConvTensor(cloud.features, cloud.indices, cloud.spatial_shape, 2)
    for folded in (fold(model), fold(convert(model))):
        assert norms_in(folded) == []
        assert_close(folded(x).dense(), model.eval()(x).dense(), 1e-5)


def test_a_layer_that_is_used_twice_keeps_its_other_use():
    shared, tied = nn.Linear(4, 4), nn.Linear(4, 4)
    tied.weight = shared.weight
    model = trained(nn.Sequential(shared, nn.BatchNorm1d(4), shared, tied, nn.BatchNorm1d(4)))
    assert_close(fold(model)(x := torch.randn(9, 4)), model.eval()(x), 1e-5)


def test_what_cannot_be_folded_is_left_alone():
    class Standardized(nn.Linear):
        def forward(self, x):
            return nn.functional.linear(x, self.weight / self.weight.std())

    class Parallel(nn.Sequential):
        def forward(self, x):
            return self[0](x) + self[1](x)

    hooked = nn.Linear(4, 4)
    hooked.register_forward_hook(lambda module, inputs, y: y.abs())
    parametrized = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
    firsts = nn.ReLU(), Standardized(4, 4), hooked, parametrized
    model = nn.Sequential(*(nn.Sequential(first, nn.BatchNorm1d(4)) for first in firsts))
    trained(model.append(Parallel(nn.Linear(4, 4), nn.BatchNorm1d(4))))
    model.extend([nn.Linear(4, 4), nn.BatchNorm1d(4, track_running_stats=False)])
    folded, x = fold(model), torch.randn(9, 4)
    assert len(norms_in(folded)) == 6
    assert_same(folded(x), model.eval()(x))


def test_a_weight_that_would_overflow_is_left_alone():
    model = convert(nn.Sequential(nn.Linear(1, 1), nn.BatchNorm1d(1))).half()
    nn.init.constant_(model[0].weight, 1000)
    model[1].running_var.zero_()
    assert len(norms_in(fold(model))) == 1


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_linear_layer_refuses_input_whose_channels_are_elsewhere():
    model = convert(trained(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU()))).eval()
    folded, x = pickle.loads(pickle.dumps(fold(model))), torch.randn(9, 4)
    for deployed in (folded, torch.jit.script(folded), torch.fx.symbolic_trace(folded)):
        assert_close(deployed(x), model(x), 1e-5)
        with pytest.raises((AssertionError, torch.jit.Error), match="cannot be folded"):
            deployed(torch.randn(9, 4, 4))
