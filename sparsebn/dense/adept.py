"""adept's `batchnorm2d`. Only its declarations are public, so the rest follows PyTorch."""

from typing import Any

from sparsebn import core
from sparsebn.backends import backend_for
from sparsebn.backends.tables import USED_MEAN, USED_VARIANCE
from sparsebn.core.arguments import PYTORCH, checked_flag, pytorch_update
from sparsebn.hints import Dense

_BACKWARD = PYTORCH._replace(
    mean="save_mean", variance="save_var", y_grad="out_grad", x_grad="in_grad"
)


def batchnorm2d_fwd(
    input: Dense,
    weight: Dense | None,
    bias: Dense | None,
    running_mean: Dense | None,
    running_var: Dense | None,
    eps: float,
    momentum: float,
    is_train: bool,
) -> tuple[Dense, Dense, Dense]:
    """Batch norm of a batch of images, with adept's arguments.

    Parameters
    ----------
    input : array or Tensor
        Of shape [N, C, H, W].
    weight, bias : array, Tensor or None
        The scale and the shift of each channel. None stands for 1 and 0.
    running_mean, running_var : array, Tensor or None
        Training updates them in place, and may do without them.
    eps : float
        Added to the variance.
    momentum : float
        The weight of the batch: `running = (1 - momentum) * running + momentum * batch`.
    is_train : bool
        Whether to normalize by the batch's own statistics, rather than the running ones.

    Returns
    -------
    y : array or Tensor
    save_mean, save_var : array or Tensor
        The mean and the variance that were used. The variance is biased, and without `eps`.

    Examples
    --------
    >>> import numpy as np
    >>> x = np.array([1.0, 5.0]).reshape(1, 1, 1, 2)
    >>> batchnorm2d_fwd(x, None, None, None, None, 0.0, 0.1, True)
    (array([[[[-1.,  1.]]]]), array([3.]), array([4.]))
    """
    update, is_train = pytorch_update(momentum), checked_flag(is_train, "is_train")
    parameters = running_mean, running_var, weight, bias
    y, report, _ = core.forward(
        _image(input), 1, parameters, eps, update if is_train else None, roles=PYTORCH
    )
    release = backend_for(y).release
    return y, release(report[USED_MEAN]), release(report[USED_VARIANCE])


def batchnorm2d_bwd(
    in_grad: Dense,
    out_grad: Dense,
    input: Dense,
    weight: Dense | None,
    save_mean: Dense,
    save_var: Dense,
    eps: float,
    *,
    is_train: bool = True,
) -> tuple[Dense, Dense]:
    """The gradients of `batchnorm2d_fwd`.

    Parameters
    ----------
    in_grad : array or Tensor
        It is overwritten with the gradient of `input`.
    out_grad : array or Tensor
        The gradient of `y`.
    input, weight : array or Tensor
        Those of the forward.
    save_mean, save_var : array or Tensor
        What the forward returned.
    eps : float
        The forward's.
    is_train : bool
        The forward's.

    Returns
    -------
    weight_grad, bias_grad : array or Tensor

    Examples
    --------
    >>> import numpy as np
    >>> x = np.array([1.0, 5.0]).reshape(1, 1, 1, 2)
    >>> _, *saved = batchnorm2d_fwd(x, None, None, None, None, 0.0, 0.1, True)
    >>> batchnorm2d_bwd(np.empty_like(x), x, x, None, *saved, 0.0)
    (array([4.]), array([6.]))
    """
    is_train = checked_flag(is_train, "is_train")
    if in_grad is None:
        raise TypeError("in_grad is written to, so it must be an array, not None")
    reserve = core.restore(_image(input), 1, save_mean, save_var, weight, eps, is_train, _BACKWARD)
    gradients = core.backward(input, out_grad, reserve, out=in_grad, roles=_BACKWARD)
    return gradients.scale_grad, gradients.bias_grad


def _image(input: Any) -> Any:
    shape = tuple(backend_for(input).adopt(input, "input").shape)
    if len(shape) != 4:
        raise ValueError(f"input has shape {shape}, but must be (N, C, H, W)")
    return input
