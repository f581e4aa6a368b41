"""Models that version 0.1 pickled whole."""

import copy
import pickle

import pytest

from tests.support import ROOT, assert_close, draw_cloud

torch = pytest.importorskip("torch")
from torch import nn

from sparsebn.torch import SyncBatchNorm, convert, revert
from tests.torch.modules import AlwaysFrozen


def load(name):
    return torch.load(ROOT / "tests" / "formats" / name, weights_only=False)


@pytest.mark.parametrize("name", ["converted", "built", "subclass", "synchronized subclass"])
def test_a_model_opens_runs_trains_and_reverts(name):
    model, x, y = load("torch_models_0.1.pt")[name]
    assert isinstance(model, AlwaysFrozen) == ("subclass" in name)
    assert isinstance(model, SyncBatchNorm) == ("synchronized" in name)
    for change in (lambda model: model, convert, revert):
        assert_close(change(copy.deepcopy(model))(x), y)
    model.train()(x).square().sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    assert b"sparsebn" not in pickle.dumps(revert(model))


def test_a_synchronized_layer_in_spconvs_sequence_is_still_not_skipped(spconv):
    model, x, y = load("spconv_model_0.1.pt")
    assert_close(model(x), y)
    assert isinstance(model[0], nn.BatchNorm1d)
    for change in (lambda model: model, convert):
        before = int(model[0].num_batches_tracked)
        change(model).train()(draw_cloud(0, 2).to_spconv())
        assert model[0].num_batches_tracked == before + 1
    assert b"sparsebn" not in pickle.dumps(revert(model))
