"""The route through PyTorch's own operators: for export, transforms and other devices."""

from functools import reduce
from typing import Any

import torch
from torch import Tensor

from sparsebn.backends.interface import Parameters
from sparsebn.core.formulas import activate
from sparsebn.torch.eager import Settings
from sparsebn.torch_internals import is_exporting, is_tracing, synchronized_batch_norm


def batch_norm(x: Tensor, parameters: Parameters, residual: Any, settings: Settings) -> Tensor:
    training, momentum, eps, activation, peers = settings
    if parameters[0] is None and not training:
        raise ValueError("running statistics were asked for, but running_mean is None")
    if training and peers is None and x.dim() > 1 and x.numel() == x.shape[1]:
        parameters = None, None, *parameters[2:]  # One row has no variance to learn from.

    # After .half() the running statistics are still float32, and PyTorch wants one dtype.
    dtype = reduce(torch.promote_types, [v.dtype for v in parameters if v is not None], x.dtype)
    mean, variance, weight, bias = [None if v is None else v.to(dtype) for v in parameters]
    values = x if dtype is torch.float32 and _takes_narrow_values(x) else x.to(dtype)
    if peers is None:
        cudnn = torch.backends.cudnn.enabled
        y = torch.batch_norm(values, weight, bias, mean, variance, training, momentum, eps, cudnn)
    else:
        y = synchronized_batch_norm(values, weight, bias, mean, variance, eps, momentum, *peers)
    for given, updated in ((parameters[0], mean), (parameters[1], variance)):
        if training and given is not None and given.dtype != dtype:
            given.copy_(updated)

    if residual is not None:
        y = y + residual
    return activate(y, activation).to(x.dtype)


def _takes_narrow_values(x: Tensor) -> bool:
    """Whether 16-bit values may meet float32 statistics. MPS and ONNX Runtime refuse the mix."""
    return (x.is_cpu or x.is_cuda) and not (
        is_exporting() if torch.compiler.is_compiling() else is_tracing()
    )
