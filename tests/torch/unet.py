"""A small spconv U-Net with residual blocks and an inverse convolution."""

from collections.abc import Callable
from typing import Any, Self

import spconv.pytorch as spconv
import torch
from torch import nn


def _norm(channels: int) -> nn.BatchNorm1d:
    return nn.BatchNorm1d(channels, eps=1e-3, momentum=0.01)


def _stage(convolution: Any) -> Any:
    return spconv.SparseSequential(convolution, _norm(convolution.out_channels), nn.ReLU())


class Residual(spconv.SparseModule):
    def __init__(self, width: int, key: str) -> None:
        super().__init__()
        self.first = _stage(spconv.SubMConv3d(width, width, 3, bias=False, indice_key=key))
        self.second = spconv.SubMConv3d(width, width, 3, bias=False, indice_key=key)
        self.norm = _norm(width)
        self.fused = False

    def forward(self, x: Any) -> Any:
        y = self.second(self.first(x))
        if self.fused:
            return self.norm(y, residual=x, activation="relu")
        return y.replace_feature((self.norm(y.features) + x.features).relu())


class UNet(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.encode = spconv.SparseSequential(
            _stage(spconv.SubMConv3d(4, width, 3, bias=False, indice_key="fine")),
            Residual(width, "fine"),
        )
        self.coarse = spconv.SparseSequential(
            _stage(spconv.SparseConv3d(width, 2 * width, 2, 2, bias=False, indice_key="down")),
            Residual(2 * width, "coarse"),
            _stage(spconv.SparseInverseConv3d(2 * width, width, 2, bias=False, indice_key="down")),
        )
        self.head = nn.Linear(2 * width, 1)

    def fuse(self, fused: bool = True) -> Self:
        for module in self.modules():
            if isinstance(module, Residual):
                module.fused = fused
        return self

    def forward(self, x: Any) -> Any:
        skip = self.encode(x)
        joined = torch.cat([skip.features, self.coarse(skip).features], dim=1)
        return skip.replace_feature(self.head(joined))


def training_step(model: UNet, scan: Any) -> Callable[[], float]:
    """One step towards predicting each voxel's height. It gives the loss."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)

    def step() -> float:
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(scan).features[:, 0], scan.features[:, 2])
        loss.backward()
        optimizer.step()
        return loss.item()

    return step
