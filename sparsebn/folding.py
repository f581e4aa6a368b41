"""Folds an inference batch norm into the convolution before it."""

from typing import Any

import numpy as np

from sparsebn.backends import is_tensor
from sparsebn.coo.casting import as_dtype, as_float64
from sparsebn.functional import batch_norm
from sparsebn.layer import BatchNorm


def fold_batch_norm(
    weight: Any, bias: Any, bn: Any, *, out_axis: int | None = None
) -> tuple[Any, Any]:
    """A new (weight, bias) whose convolution equals the old one followed by `bn` in eval mode.

    `bn` is a sparsebn or PyTorch layer. `out_axis` is the weight's axis of output channels: -1 for
    Paddle's and MinkowskiEngine's layout, 0 for spconv's and PyTorch's. It is needed only where
    the shape does not tell.
    """
    mean, variance, scale, shift, epsilon = _inference_parameters(bn)
    weight = weight.detach() if is_tensor(weight) else np.asarray(weight)
    axis = _checked_axis(tuple(weight.shape), len(mean), out_axis)
    frozen: dict[str, Any] = {"is_test": True, "epsilon": epsilon}

    # Both are the layer itself: on the weight without its shifts, and on the bias as one row.
    zeros = np.zeros(len(mean))
    layout = "NCHW" if axis == 0 else "NHWC"
    folded = batch_norm(weight[None], zeros, variance, scale, data_layout=layout, **frozen).y[0]
    row = as_float64(zeros if bias is None else bias)
    if row.shape != zeros.shape:
        raise ValueError(f"bias has shape {row.shape}, but the layer has {len(mean)} channels")
    row = batch_norm(row[None], mean, variance, scale, shift, **frozen).y[0]
    return folded, folded.new_tensor(row) if is_tensor(folded) else as_dtype(row, folded.dtype)


def _inference_parameters(bn: Any) -> tuple[Any, Any, Any, Any, float]:
    ours = isinstance(bn, BatchNorm)
    if not ours and not hasattr(bn, "track_running_stats"):
        raise TypeError(f"bn must be a sparsebn or PyTorch batch norm, not {type(bn).__name__}")
    if not (bn.frozen if ours else not bn.training and bn.running_mean is not None):
        raise ValueError(
            "bn uses each batch's own statistics, which cannot be folded: see bn.eval()"
        )
    if ours and bn.activation:
        raise ValueError(
            "a convolution cannot hold bn's ReLU: set bn.activation = None, and apply it yourself"
        )
    vectors = bn.running_mean, bn.running_var, bn.weight, bn.bias
    mean, variance, scale, shift = (None if v is None else as_float64(v) for v in vectors)
    return mean, variance, scale, shift, bn.epsilon if ours else bn.eps


def _checked_axis(shape: tuple[int, ...], channels: int, axis: int | None) -> int:
    if len(shape) < 2 or axis not in (None, 0, -1, len(shape) - 1):
        raise ValueError(f"weight has shape {shape}: its output channels must be axis 0 or -1")
    fitting = [end for end in ((-1, 0) if axis is None else (axis,)) if shape[end] == channels]
    if not fitting:
        raise ValueError(f"weight has shape {shape}, but the layer has {channels} channels")
    # Leading sizes that agree are a kernel, even if their size is the channel count.
    if len(fitting) == 2 and not (len(shape) > 3 and len(set(shape[:-2])) == 1):
        raise ValueError(f"either end of {shape} could be the output: pass out_axis=0 or -1")
    return fitting[0]
