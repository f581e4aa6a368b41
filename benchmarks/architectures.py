"""Two common kinds of sparse network, built from either spconv or its stand-in.

The default widths and depths are the published ones: SECOND's backbone as OpenPCDet sizes it, and
MinkUNet-34 as Pointcept does.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import nn

import sparsebn as sb


def _norm(channels: int) -> nn.BatchNorm1d:
    return nn.BatchNorm1d(channels, eps=1e-3, momentum=0.01)


def _unit(spconv: Any, convolution: Any) -> Any:
    return spconv.SparseSequential(convolution, _norm(convolution.out_channels), nn.ReLU())


def detector(spconv: Any, channels: int, widths: Sequence[int] = (16, 32, 64, 64, 128)) -> Any:
    """Three halvings of the grid, and a last one of its first axis, which is the height."""

    def refine(source: int, width: int, level: int) -> Any:
        return spconv.SubMConv3d(source, width, 3, bias=False, indice_key=f"level{level}")

    layers = [refine(channels, widths[0], 0), refine(widths[0], widths[0], 0)]
    for level, (source, width) in enumerate(pairwise(widths[:-1]), 1):
        padding = 1 if level < 3 else (0, 1, 1)
        layers.append(spconv.SparseConv3d(source, width, 3, 2, padding, bias=False))
        layers += [refine(width, width, level) for _ in range(2)]
    layers.append(spconv.SparseConv3d(*widths[-2:], (3, 1, 1), (2, 1, 1), bias=False))
    return spconv.SparseSequential(*(_unit(spconv, layer) for layer in layers))


class Residual(nn.Module):
    """It calls its norms itself, as most model code does, so they stay PyTorch's."""

    def __init__(self, spconv: Any, source: int, width: int, key: str) -> None:
        super().__init__()
        self.convolutions = nn.ModuleList(
            spconv.SubMConv3d(each, width, 3, bias=False, indice_key=key)
            for each in (source, width)
        )
        self.norms = nn.ModuleList(_norm(width) for _ in range(2))
        self.shortcut = spconv.SparseSequential()
        if source != width:
            self.shortcut.add(spconv.SubMConv3d(source, width, 1, bias=False))
            self.shortcut.add(_norm(width))

    def forward(self, x: Any) -> Any:
        y = self.convolutions[0](x)
        y = self.convolutions[1](y.replace_feature(self.norms[0](y.features).relu()))
        return y.replace_feature((self.norms[1](y.features) + self.shortcut(x).features).relu())


class Segmenter(nn.Module):
    """A U-Net. Its first half of `widths` and `depths` goes down, and the second comes back up."""

    def __init__(
        self,
        spconv: Any,
        channels: int,
        widths: Sequence[int] = (32, 64, 128, 256, 256, 128, 96, 96),
        depths: Sequence[int] = (2, 3, 4, 6, 2, 2, 2, 2),
        classes: int = 20,
    ) -> None:
        super().__init__()
        levels, skipped = len(widths) // 2, [widths[0], *widths]

        def blocks(source: int, stage: int, level: int) -> list[Residual]:
            sources = [source] + [widths[stage]] * (depths[stage] - 1)
            return [Residual(spconv, each, widths[stage], f"level{level}") for each in sources]

        self.stem = _unit(spconv, spconv.SubMConv3d(channels, widths[0], 5, bias=False))
        self.down, self.up, self.merge = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        for level in range(levels):
            options = {"bias": False, "indice_key": f"down{level}"}
            down = spconv.SparseConv3d(skipped[level], widths[level], 2, 2, **options)
            rest = blocks(widths[level], level, level + 1)
            self.down.append(nn.Sequential(_unit(spconv, down), *rest))
        for stage, level in enumerate(reversed(range(levels)), levels):
            options = {"bias": False, "indice_key": f"down{level}"}
            up = spconv.SparseInverseConv3d(widths[stage - 1], widths[stage], 2, **options)
            self.up.append(_unit(spconv, up))
            self.merge.append(nn.Sequential(*blocks(widths[stage] + skipped[level], stage, level)))
        self.head = spconv.SubMConv3d(widths[-1], classes, 1)

    def forward(self, x: Any) -> Any:
        x, skips = self.stem(x), []
        for down in self.down:
            skips.append(x.features)
            x = down(x)
        for up, merge in zip(self.up, self.merge, strict=True):
            x = up(x)
            x = merge(x.replace_feature(torch.cat([x.features, skips.pop()], dim=1)))
        return self.head(x)


def as_input(spconv: Any, x: sb.SparseCOO) -> Any:
    """A voxelized scan as a data loader gives it: height first, and the rows in no order."""
    rows = np.random.default_rng(0).permutation(x.nnz)
    indices = np.ascontiguousarray(x.indices[[0, 3, 2, 1]].T[rows], np.int32)
    features = sb.batch_norm(x.values[rows].astype(np.float32)).y
    grid = [max(48, -(-size // 16) * 16) for size in x.shape[3:0:-1]]  # Room for four halvings.
    return spconv.SparseConvTensor(torch.tensor(features), torch.tensor(indices), grid, 1)


def library(name: str, threads: int) -> Any:
    """The stand-in if `name` is "sparsebn", and otherwise spconv."""
    torch.set_num_threads(threads)
    if name == "sparsebn":
        import sparsebn.spconv

        return sparsebn.spconv
    import spconv.pytorch

    spconv.pytorch.ops.get_current_stream = lambda: 0  # Its backward asks for a CUDA stream.
    return spconv.pytorch
