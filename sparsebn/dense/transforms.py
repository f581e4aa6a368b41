"""ATen's own operator, for tracing, vmap and forward-mode AD, which have rules only for it."""

import torch
from torch import Tensor

from sparsebn.backends.interface import Parameters
from sparsebn.torch_internals import is_transformed

__all__ = ["is_transformed", "native_batch_norm"]


def native_batch_norm(
    x: Tensor, parameters: Parameters, training: bool, momentum: float, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    mean, variance, weight, bias = parameters
    if training:
        return torch.native_batch_norm(x, weight, bias, mean, variance, True, momentum, eps)
    if mean is None or variance is None:  # ATen would crash.
        raise ValueError("running statistics were asked for, but running_mean is None")
    y, _, _ = torch.native_batch_norm(x, weight, bias, mean, variance, False, momentum, eps)
    return y, mean.clone(), (variance + eps).rsqrt()
