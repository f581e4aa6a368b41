import torch

import sparsebn.spconv as spconv
from tests.support import draw_cloud


def draw_tensor(rows=50, channels=4, seed=0, dtype=torch.float64, library=spconv):
    """Two clouds on a grid of 9 by 9 by 9, in no order."""
    cloud = draw_cloud(rows, channels, seed, "float64")
    indices = torch.tensor(cloud.indices.T.copy()).int()
    return library.SparseConvTensor(torch.tensor(cloud.values).to(dtype), indices, [9, 9, 9], 2)


def small_unet(library=spconv):
    from benchmarks.architectures import Segmenter

    return Segmenter(library, 4, widths=(6, 17, 8, 5), depths=(1, 2, 1, 1), classes=3)


def gradients(model):
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
