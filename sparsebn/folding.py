"""Folds an inference batch norm into the convolution before it."""

from math import prod
from numbers import Integral
from typing import Any

import numpy as np

from sparsebn.backends import NUMPY, is_tensor
from sparsebn.coo.casting import as_dtype, as_float64
from sparsebn.dtypes import is_real, precision_of
from sparsebn.functional import batch_norm
from sparsebn.hints import Dense
from sparsebn.layer import BatchNorm


def fold_batch_norm(
    weight: Dense, bias: Dense | None, bn: Any, *, out_axis: int | None = None
) -> tuple[Dense, Dense]:
    """Merge an eval-mode batch norm into the weight and bias of the layer before it.

    For a whole PyTorch model use `sparsebn.torch.fold`, which knows each layer's layout.

    Parameters
    ----------
    weight : array or Tensor
        That of a convolution or a linear layer.
    bias : array, Tensor or None
        That layer's bias, if it has one.
    bn : sparsebn.BatchNorm or a PyTorch batch norm
        In eval mode, and without an activation.
    out_axis : {0, 1, -1}, optional
        The weight's axis of output channels: -1 for `sparse_conv`, Paddle and MinkowskiEngine, 0
        for PyTorch and spconv, and 1 for PyTorch's transposed convolutions. It is needed where
        more than one axis could be the output, and for a transposed convolution with groups.

    Returns
    -------
    weight, bias : array or Tensor
        New ones, of the weight's kind and dtype. The layer with these equals the old one followed
        by `bn`.

    Examples
    --------
    >>> bn = BatchNorm(1, epsilon=0.0).fit(np.array([[1.0], [5.0]]))
    >>> fold_batch_norm(np.array([[4.0], [6.0]]), None, bn)
    (array([[2.],
           [3.]]), array([-1.5]))
    """
    mean, variance, scale, shift, epsilon = _inference_parameters(bn)
    weight = weight.detach() if is_tensor(weight) else NUMPY.adopt(weight, "weight")
    precision_of(weight.dtype, "weight")
    shape, channels = tuple(weight.shape), len(mean)
    native = isinstance(bn, BatchNorm) and not is_tensor(weight)
    axis = _checked_axis(shape, channels, out_axis, native)
    frozen: dict[str, Any] = {"is_test": True, "epsilon": epsilon}

    # Both are the layer itself: on the weight without its shifts, and on the bias as one row.
    zeros, groups = np.zeros(channels), channels // shape[axis]
    blocks = groups, prod(shape[:axis]) // groups, shape[axis], prod(shape[axis + 1 :])
    rows = weight.reshape(blocks).swapaxes(0, 1).reshape(blocks[1], channels, blocks[3])
    rows = batch_norm(rows, zeros, variance, scale, data_layout="NCL", **frozen).y
    folded = rows.reshape(blocks[1], groups, *blocks[2:]).swapaxes(0, 1).reshape(shape)
    row = zeros if bias is None else bias if is_tensor(bias) else NUMPY.adopt(bias, "bias")
    if not is_real(row.dtype) or row.shape != zeros.shape:
        raise ValueError(f"bias must be {channels} numbers, not {row.dtype} {tuple(row.shape)}")
    row = batch_norm(as_float64(row)[None], mean, variance, scale, shift, **frozen).y[0]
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
            "a convolution cannot hold bn's activation: set bn.activation = None, and apply it "
            "yourself"
        )
    vectors = bn.running_mean, bn.running_var, bn.weight, bn.bias
    mean, variance, scale, shift = (None if v is None else as_float64(v) for v in vectors)
    return mean, variance, scale, shift, bn.epsilon if ours else bn.eps


def _checked_axis(shape: tuple[int, ...], channels: int, axis: Any, native: bool) -> int:
    """The axis of output channels. A `native` weight is one that may be `sparse_conv`'s."""
    last = len(shape) - 1
    if last < 1 or 0 in shape:
        raise ValueError(f"weight has shape {shape}, but needs input and output channels")
    if not (axis is None or (isinstance(axis, Integral) and axis in (0, 1, -1, last))):
        raise ValueError(f"out_axis is {axis!r}, but must be 0, 1 or -1")
    if axis == 1 and last > 1 and channels % shape[1] == 0 == shape[0] * shape[1] % channels:
        return 1  # A transposed convolution's is [Cin, Cout / groups, *kernel].

    candidates = (0, 1, last) if axis is None else (int(axis) % len(shape),)
    fitting = sorted({at for at in candidates if shape[at] == channels})
    if not fitting:
        raise ValueError(f"weight has shape {shape}, but the layer has {channels} channels")
    # Leading sizes that agree are a kernel, even if their size is the channel count.
    if native and last in fitting and last > 2 and len(set(shape[:-2])) == 1:
        return last
    if len(fitting) > 1:
        raise ValueError(
            f"weight has shape {shape}, in which more than one axis could be the output: pass "
            "out_axis=0 or -1, or out_axis=1 for a transposed convolution"
        )
    pointwise = last > 2 and prod(shape[1:-1]) == 1 and min(shape[0], shape[-1]) > 1
    if pointwise and fitting == [0] and (axis is None or last > 3):
        raise ValueError(
            f"weight has shape {shape}, whose memory spconv reads as [Cin, Cout] unless the layer "
            "has a stride: use sparsebn.torch.fold, or reshape it to the matrix that it stands for"
        )
    return fitting[0]
