"""The route through PyTorch's own operators: for export, transforms and other devices."""

from typing import Any

import torch
from torch import Tensor

from sparsebn.core.autograd import activate
from sparsebn.torch.eager import Call
from sparsebn.torch_internals import synchronized_batch_norm


def batch_norm(x: Tensor, weight: Any, bias: Any, residual: Any, call: Call) -> Tensor:
    mean, variance = call.running_mean, call.running_var
    if mean is None and not call.training:
        raise ValueError("running statistics were asked for, but mean and variance are None")
    if mean is not None:  # After .half() they are still float32, and PyTorch wants one dtype.
        weight, bias = (None if v is None else v.to(mean.dtype) for v in (weight, bias))
    momentum = call.batch_weight
    if call.peers is None:
        y = torch.nn.functional.batch_norm(
            x, mean, variance, weight, bias, call.training, momentum, call.eps
        )
    else:
        y = synchronized_batch_norm(
            x, weight, bias, mean, variance, call.eps, momentum, *call.peers
        )
    if residual is not None:
        y = (y + residual).to(x.dtype)
    return activate(y, call.activation)
