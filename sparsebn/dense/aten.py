"""ATen's `native_batch_norm` and its backward."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from sparsebn import core
from sparsebn.backends import backend_for, is_tensor
from sparsebn.backends.tables import USED_INVSTD, USED_MEAN
from sparsebn.core.arguments import PYTORCH, checked_flag, pytorch_update
from sparsebn.hints import Dense

_SAVED = PYTORCH._replace(mean="save_mean", variance="save_invstd")


def native_batch_norm(
    input: Dense,
    weight: Dense | None,
    bias: Dense | None,
    running_mean: Dense | None,
    running_var: Dense | None,
    training: bool,
    momentum: float,
    eps: float,
    *,
    out: Dense | None = None,
) -> tuple[Dense, Dense, Dense]:
    """Batch norm over axis 1, with the arguments of `torch.native_batch_norm`.

    Parameters
    ----------
    input : array or Tensor
        Of shape [N, C, ...].
    weight, bias : array, Tensor or None
        The scale and the shift of each channel. None stands for 1 and 0.
    running_mean, running_var : array, Tensor or None
        Training updates them in place, and may do without them.
    training : bool
        Whether to normalize by the batch's own statistics, rather than the running ones.
    momentum : float
        The weight of the batch: `running = (1 - momentum) * running + momentum * batch`.
    eps : float
        Added to the variance.
    out : array or Tensor, optional
        Where to write `y`. It may be `input` itself.

    Returns
    -------
    y : array or Tensor
    save_mean, save_invstd : array or Tensor
        The mean and the inverse standard deviation that were used, in either mode.

    Examples
    --------
    >>> native_batch_norm(np.array([[1.0], [5.0]]), None, None, None, None, True, 0.1, 0.0)
    (array([[-1.],
           [ 1.]]), array([3.]), array([0.5]))
    """
    update, training = pytorch_update(momentum), checked_flag(training, "training")
    parameters = running_mean, running_var, weight, bias
    if out is None and is_tensor(input) and _transforms().is_transformed():
        return _transforms().native_batch_norm(input, parameters, training, momentum, eps)  # type: ignore[no-any-return]
    y, report, _ = core.forward(
        input, 1, parameters, eps, update if training else None, out=out, roles=PYTORCH
    )
    release = backend_for(y).release
    return y, release(report[USED_MEAN]), release(report[USED_INVSTD])


def native_batch_norm_backward(
    grad_out: Dense,
    input: Dense,
    weight: Dense | None,
    running_mean: Dense | None,
    running_var: Dense | None,
    save_mean: Dense | None,
    save_invstd: Dense | None,
    train: bool,
    eps: float,
    output_mask: Sequence[bool] = (True, True, True),
) -> tuple[Dense | None, Dense | None, Dense | None]:
    """The gradients of `native_batch_norm`, with the arguments of ATen's backward.

    Parameters
    ----------
    grad_out : array or Tensor
        The gradient of `y`.
    input, weight, running_mean, running_var : array or Tensor
        Those of the forward. The running statistics are read only if `train` is False.
    save_mean, save_invstd : array or Tensor
        What the forward returned.
    train : bool
        The forward's `training`.
    eps : float
        The forward's.
    output_mask : three bools
        Which of the three gradients to compute.

    Returns
    -------
    grad_input, grad_weight, grad_bias : array, Tensor or None
        None for each that `output_mask` leaves out.

    Examples
    --------
    >>> x = np.array([[1.0], [5.0]])
    >>> _, *saved = native_batch_norm(x, None, None, None, None, True, 0.1, 0.0)
    >>> native_batch_norm_backward(x, x, None, None, None, *saved, True, 0.0, (False, True, True))
    (None, array([4.]), array([6.]))
    """
    if not isinstance(output_mask, Sequence | np.ndarray) or len(output_mask) != 3:
        raise ValueError(f"output_mask is {output_mask}, but must have three entries")
    train = checked_flag(train, "train")
    if train or running_mean is None:
        reserve = core.restore(input, 1, save_mean, save_invstd, weight, None, train, _SAVED)
    else:
        reserve = core.restore(input, 1, running_mean, running_var, weight, eps, False, PYTORCH)
    for_input, for_weight, for_bias = (checked_flag(flag, "output_mask") for flag in output_mask)
    x_grad, weight_grad, bias_grad, _ = core.backward(
        input,
        grad_out,
        reserve,
        for_input=for_input,
        for_parameters=for_weight or for_bias,
        roles=PYTORCH,
    )
    return x_grad, weight_grad if for_weight else None, bias_grad if for_bias else None


@cache
def _transforms() -> Any:
    from sparsebn.dense import transforms  # It imports PyTorch.

    return transforms
