"""Wrote torch_models_0.1.pt and spconv_model_0.1.pt, with version 0.1 of sparsebn on the path."""

from pathlib import Path

import spconv.pytorch as spconv
import torch
from torch import nn

from sparsebn.torch import BatchNorm, SyncBatchNorm, convert
from tests.torch.modules import AlwaysFrozen


def record(model):
    """The trained model, an input, and its output in eval mode."""
    x = torch.randn(9, 2)
    model(3 * x + 1)
    return model.eval(), x, model(x).detach()


torch.manual_seed(0)
models = {
    "converted": convert(nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.ReLU())),
    "built": nn.Sequential(BatchNorm(2, momentum=None), SyncBatchNorm(2)),
    "subclass": convert(AlwaysFrozen(2)),
    "synchronized subclass": convert(AlwaysFrozen(2), sync=True),
}
sequence = convert(spconv.SparseSequential(nn.BatchNorm1d(2), nn.ReLU()), sync=True)
folder = Path(__file__).parent
torch.save({name: record(model) for name, model in models.items()}, folder / "torch_models_0.1.pt")
torch.save(record(sequence), folder / "spconv_model_0.1.pt")
