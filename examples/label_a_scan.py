"""Train a small sparse U-Net on a CPU to tell a classified scan's classes apart.

    python examples/label_a_scan.py tile.laz

The scan is divided like a chessboard. The network learns from the labels on the white squares,
and is scored on the black ones. Without a file, it uses a simulated tile.
"""

import argparse

import numpy as np
import torch
from torch import nn

import sparsebn as sb
import sparsebn.spconv as spconv

MEASUREMENTS = "z", "intensity", "number_of_returns", "red", "green", "blue", "nir"
SQUARE = 16  # In voxels.


def unit(convolution):
    return spconv.SparseSequential(convolution, nn.BatchNorm1d(convolution.out_channels), nn.ReLU())


class Level(spconv.SparseModule):
    """One resolution of the U-Net, with all the coarser ones inside it."""

    def __init__(self, width, *coarser):
        super().__init__()
        same, down = f"same{len(coarser)}", f"down{len(coarser)}"
        self.before = unit(spconv.SubMConv3d(width, width, 3, bias=False, indice_key=same))
        self.detour = None
        if coarser:
            self.detour = spconv.SparseSequential(
                unit(spconv.SparseConv3d(width, coarser[0], 2, 2, bias=False, indice_key=down)),
                Level(*coarser),
                unit(spconv.SparseInverseConv3d(coarser[0], width, 2, down, bias=False)),
            )
            self.after = unit(spconv.SubMConv3d(width, width, 3, bias=False, indice_key=same))

    def forward(self, x):
        x = self.before(x)
        return x if self.detour is None else self.after(x + self.detour(x))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("scan", nargs="?", help="a file with the field classification")
    parser.add_argument("--voxel-size", type=float, default=1.0, help="in the file's unit")
    parser.add_argument("--steps", type=int, default=60)
    options = parser.parse_args()

    cloud = sb.read_points(options.scan) if options.scan else sb.simulate_scan(aerial=True)
    measured = [name for name in MEASUREMENTS if name in cloud.fields]
    voxels = cloud.voxelize(options.voxel_size, [*measured, "classification"])
    classes, labels = np.unique(voxels.values[:, -1], return_inverse=True)
    labels, indices = torch.tensor(labels), torch.tensor(voxels.indices.T).int()
    features = torch.tensor(sb.batch_norm(voxels.values[:, :-1]).y).float()
    # A constant channel lets the first convolution see which voxels are occupied.
    features = torch.cat([features, torch.ones(len(features), 1)], dim=1)
    grid = [size + -size % 8 for size in voxels.shape[1:-1]]  # It will be halved three times.
    x = spconv.SparseConvTensor(features, indices, grid, batch_size=1)
    taught = (indices[:, 1] // SQUARE + indices[:, 2] // SQUARE) % 2 == 0

    torch.manual_seed(0)
    model = spconv.SparseSequential(
        unit(spconv.SubMConv3d(features.shape[1], 16, 3, bias=False, indice_key="same3")),
        Level(16, 32, 48, 64),
        nn.Linear(16, len(classes)),
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.steps)
    for step in range(options.steps):
        loss = nn.functional.cross_entropy(model(x).features[taught], labels[taught])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % 10 == 0:
            print(f"step {step}: loss {loss.item():.3f}")

    with torch.no_grad():
        predicted, unseen = model.eval()(x).features[~taught].argmax(dim=1), labels[~taught]
    print(f"the commonest class: {unseen.bincount().max() / len(unseen):.1%} of the unseen voxels")
    print(f"labelled rightly: {(predicted == unseen).float().mean():.1%}")


if __name__ == "__main__":
    main()
