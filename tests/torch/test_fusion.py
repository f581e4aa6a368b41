import copy
import pickle

import pytest

from tests.support import assert_close, assert_same, draw_cloud

torch = pytest.importorskip("torch")
from torch import nn

from sparsebn.torch import convert, revert
from sparsebn.torch.fusion import run_modules

ACTIVATIONS = [nn.ReLU(inplace=True), nn.LeakyReLU(0.2), nn.GELU(), nn.GELU("tanh"), nn.SiLU()]


def is_fused(y):
    """Whether the norm, rather than an activation, made this output."""
    return y.grad_fn.name() == "_BatchNormBackward"


def block(activation=None):
    return nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), activation or nn.ReLU())


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_a_sequence_runs_the_pair_as_one_call(device, activation):
    theirs = block(activation).to(device)
    ours, x = convert(copy.deepcopy(theirs)), torch.randn(30, 4, device=device)
    for training in (True, False):
        outcomes = []
        for model in (ours, theirs):
            y = model.train(training)(x)
            assert is_fused(y) == (model is ours)
            gradients = torch.autograd.grad(y.square().mean(), [*model.parameters()])
            outcomes.append([y, gradients, model.state_dict()])
        torch.testing.assert_close(*outcomes)
    assert [name for name, _ in ours.named_modules()] == ["", "0", "1", "2"]


def test_copies_slices_and_subclasses_fuse_too():
    class Stage(nn.Sequential):
        def __init__(self):
            super().__init__(*block())

    model, x = convert(block()), torch.randn(9, 4)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model[:3]):
        assert is_fused(twin(x))
        assert_same(twin(x), model(x))
    stage = convert(Stage())
    assert is_fused(stage(x))
    assert type(revert(stage)) is Stage


@pytest.mark.parametrize("at", [1, 2])
@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_a_hook_sees_what_it_would_have_seen(at, kind):
    theirs, x, seen = block(), torch.randn(9, 4), []
    for model in (convert(copy.deepcopy(theirs)), theirs):
        register = getattr(model[at], f"register_{kind}_hook")
        with register(lambda module, *tensors: seen.append(tensors)):
            model(x).square().sum().backward()
        assert is_fused(model(x)) == (model is not theirs)
    torch.testing.assert_close(*seen, rtol=1e-4, atol=1e-4)


def test_a_global_hook_sees_every_module():
    model, seen = convert(block()), []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        model(torch.randn(9, 4))
    assert seen == [*model, model]


def test_modules_that_were_swapped_run_apart():
    class Shifted(nn.ReLU):
        def forward(self, x):
            return super().forward(x) + 1

    patched = nn.ReLU()
    patched.forward = torch.tanh
    x = torch.randn(9, 4)
    for at, other in ((1, nn.Identity()), (1, nn.SyncBatchNorm(3)), (2, Shifted()), (2, patched)):
        model = convert(block())
        model[at] = other
        assert_same(model(x), model[2](model[1](model[0](x))))


def test_a_shared_activation_and_consecutive_norms():
    relu, x = nn.ReLU(), torch.randn(9, 4)
    norms = [nn.BatchNorm1d(4) for _ in range(4)]
    theirs = nn.Sequential(norms[0], relu, norms[1], norms[2], relu, relu, norms[3])
    ours = convert(copy.deepcopy(theirs))
    assert_close(ours(x), theirs(x), 1e-5)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_a_stock_layer_runs_on_our_kernels_only_if_asked():
    modules, x = block(), torch.randn(9, 4)
    assert not is_fused(run_modules(modules, x))
    assert is_fused(run_modules(modules, x, stock=True))
    assert_close(run_modules(modules, x, stock=True), modules(x), 1e-5)
    assert modules[1].num_batches_tracked == 4


def test_spconvs_sequence_fuses_and_still_skips_an_empty_tensor(spconv):
    convolution = spconv.SubMConv3d(4, 3, 3, indice_key="fine")
    theirs = spconv.SparseSequential(convolution, nn.BatchNorm1d(3), nn.GELU())
    ours, x = convert(copy.deepcopy(theirs)), draw_cloud().to_spconv()
    y = pickle.loads(pickle.dumps(ours))(x)
    assert is_fused(y.features)
    assert "fine" in y.indice_dict
    assert_close(y.features, theirs(x).features, 1e-5)
    assert type(revert(ours)) is spconv.SparseSequential

    dense = convert(spconv.SparseSequential(nn.BatchNorm1d(4), nn.ReLU()))
    dense(draw_cloud(0).to_spconv())
    assert dense[0].num_batches_tracked == 0
    assert is_fused(dense(x.features))
