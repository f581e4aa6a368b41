"""Point encoders whose layers are all dense, at their papers' sizes."""

from itertools import pairwise

import torch
from torch import Tensor, nn


def shared_mlp(widths: list[int], layer: type, norm: type, **options: int) -> nn.Sequential:
    stages = ((layer(a, b, **options, bias=False), norm(b), nn.ReLU()) for a, b in pairwise(widths))
    return nn.Sequential(*(module for stage in stages for module in stage))


class SetAbstraction(nn.Module):
    """One level of PointNet++. Its neighbours are drawn once, since no norm affects that search."""

    def __init__(self, points: int, groups: tuple[int, int], widths: list[int], fusable: bool):
        super().__init__()
        self.register_buffer("neighbours", torch.randint(points, groups))
        self.mlp = shared_mlp(widths, nn.Conv2d, nn.BatchNorm2d, kernel_size=1)
        self.fusable = fusable

    def forward(self, features: Tensor) -> Tensor:
        x = features.index_select(2, self.neighbours.flatten()).unflatten(2, self.neighbours.shape)
        if self.fusable:
            return self.mlp(x).amax(3)
        for convolution, norm in zip(self.mlp[::3], self.mlp[1::3], strict=True):
            x = norm(convolution(x)).relu()
        return x.amax(3)


class PillarEncoder(nn.Module):
    """PointPillars' encoder on [pillars, points, features], whose norm sees a transposed view."""

    def __init__(self) -> None:
        super().__init__()
        self.linear, self.norm = nn.Linear(10, 64, bias=False), nn.BatchNorm1d(64, 1e-3, 0.01)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.linear(x).mT).mT.relu().max(1).values


class DynamicPillarEncoder(nn.Module):
    """The same on [points, features], with no padding."""

    def __init__(self, points: int, pillars: int) -> None:
        super().__init__()
        self.register_buffer("pillar", torch.randint(pillars, (points,)))
        self.mlp, self.pillars = shared_mlp([10, 64, 64], nn.Linear, nn.BatchNorm1d), pillars

    def forward(self, x: Tensor) -> Tensor:
        return x.new_zeros(self.pillars, 64).index_add(0, self.pillar, self.mlp(x))


def build(name: str) -> tuple[nn.Module, Tensor]:
    """A model and its input."""
    if name.startswith("PointNet++"):
        fusable = name == "PointNet++"
        levels = (
            SetAbstraction(1024, (512, 32), [6, 64, 64, 128], fusable),
            SetAbstraction(512, (128, 64), [128, 128, 128, 256], fusable),
            SetAbstraction(128, (1, 128), [256, 256, 512, 1024], fusable),
        )
        return nn.Sequential(*levels), torch.randn(4, 6, 1024)
    if name == "pillars":
        return PillarEncoder(), torch.randn(6000, 32, 10)
    if name == "pillars, dynamic":
        return DynamicPillarEncoder(120_000, 12_000), torch.randn(120_000, 10)
    if name == "PointNet":
        mlp = shared_mlp([3, 64, 128, 1024], nn.Conv1d, nn.BatchNorm1d, kernel_size=1)
        return mlp.append(nn.AdaptiveMaxPool1d(1)), torch.randn(8, 3, 1024)
    return shared_mlp([16, 32, 32, 32], nn.Linear, nn.BatchNorm1d), torch.randn(100, 16)
