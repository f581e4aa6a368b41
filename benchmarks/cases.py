"""The shapes that are timed, their data, and the check on every contender's result."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from sparsebn.dtypes import numpy_dtype
from sparsebn.testing import reference_batch_norm

RAW_SHAPES = [(35_000, 5), (120_000, 4), (250_000, 6), (1_000_000, 3)]
LAYER_SHAPES = [
    *[(126_000, 16), (136_000, 32), (62_929, 64), (143_042, 64), (215_857, 64)],  # CenterPoint
    *[(100_000, 96), (25_000, 96), (6000, 128), (1500, 256), (400, 256)],  # MinkUNet
    (1_000_000, 64),
]
SMALL_SHAPES = [(100, 16), (100, 256), (700, 32), (3000, 64)]

_CHECKED_CHANNELS = 2


class Case(NamedTuple):
    shape: tuple[int, ...]
    """Channels are axis 1."""
    dtype: str
    training: bool = True
    activation: str | None = None
    backward: bool = False
    channels_last: bool = False
    """For rank 3 and up: how the array lies in memory."""

    @property
    def cell(self) -> str:
        return f"{self.shape} {self.dtype}{' last' * self.channels_last}"

    @property
    def nbytes(self) -> int:
        return int(np.prod(self.shape)) * numpy_dtype(self.dtype).itemsize


class Data(NamedTuple):
    x: Any
    y_grad: Any
    mean: Any
    variance: Any
    scale: Any
    bias: Any


def random_shapes(seed: int, count: int) -> list[tuple[int, int]]:
    """Log-uniform in channels and in size, so that nothing is tuned to the fixed table."""
    rng = np.random.default_rng(seed)
    channels = np.geomspace(3, 512, 1000).astype(int)
    sizes = np.geomspace(1e5, 1e7, 1000).astype(int)
    drawn = zip(rng.choice(sizes, count), rng.choice(channels, count), strict=True)
    return [(int(size // width), int(width)) for size, width in drawn]


def group_of(shape: tuple[int, ...]) -> str:
    """Cells are summarized by group, since a large ratio on three channels would hide the rest."""
    return (
        "small" if shape in SMALL_SHAPES else "raw features" if shape[1] < 16 else "network layers"
    )


def data_for(case: Case) -> Data:
    """Fresh copies of the vectors, which contenders update, and shared x and y_grad."""
    x, y_grad, *vectors = _draw(case.shape, case.dtype, case.channels_last)
    return Data(x, y_grad, *(vector.copy() for vector in vectors))


def checker(case: Case, unwrap: Callable[[Any], tuple[Any, Any]]) -> Callable[[Any], float]:
    """The largest error on the first channels. `unwrap` gives a result's y and x_grad."""

    def error(result: Any) -> float:
        x, y_grad, *vectors = data_for(case)
        few = slice(_CHECKED_CHANNELS)
        exact = reference_batch_norm(
            x[:, few],
            *(vector[few] for vector in vectors),
            is_test=not case.training,
            data_layout="NCHW",
            activation=case.activation,
        )
        y, x_grad = unwrap(result)
        y = _float64(y[:, few])
        if not case.backward:
            return float(abs(y - exact.y).max())
        gated = _float64(y_grad[:, few]) * (y > 0 if case.activation == "relu" else 1)
        return float(abs(_float64(x_grad[:, few]) - exact.gradients(gated)[0]).max())

    return error


def as_tensor(array: Any) -> Any:
    """A copy in PyTorch's own memory, which is aligned as its kernels like it."""
    import torch

    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).clone()
    return torch.from_numpy(array).clone()


def _float64(array: Any) -> Any:
    return array.astype(np.float64) if hasattr(array, "astype") else array.detach().double().numpy()


@lru_cache(maxsize=1)
def _draw(shape: tuple[int, ...], dtype: str, channels_last: bool) -> Data:
    rng = np.random.default_rng(0)
    channels = shape[1]
    mean, bias = rng.normal(size=(2, channels)).astype(np.float32)
    deviation, scale = rng.uniform(0.5, 2, (2, channels)).astype(np.float32)
    noise = rng.standard_normal((shape[0], *shape[2:], channels), np.float32)
    order = "K" if channels_last else "C"
    x, y_grad = (
        np.moveaxis(array, -1, 1).astype(numpy_dtype(dtype), order=order)
        for array in (noise * deviation + mean, np.roll(noise, 12_345))
    )
    statistics = np.float64 if dtype == "float64" else np.float32
    return Data(x, y_grad, *(v.astype(statistics) for v in (mean, deviation**2, scale, bias)))
