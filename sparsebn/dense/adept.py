"""adept's `batchnorm2d`. Only its declarations are public, so the rest follows PyTorch."""

from typing import Any

import numpy as np

from sparsebn import core
from sparsebn.backends import backend_for
from sparsebn.backends.tables import USED_MEAN, USED_VARIANCE
from sparsebn.core.arguments import pytorch_update


def batchnorm2d_fwd(
    input: Any,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_var: Any,
    eps: float,
    momentum: float,
    is_train: bool,
) -> tuple[Any, Any, Any]:
    """(y, save_mean, save_var) for an (N, C, H, W) input. `save_var` is a plain, biased variance.

    In training, `running = (1 - momentum) * running + momentum * batch`, in place.
    """
    update = pytorch_update(momentum)
    parameters = running_mean, running_var, weight, bias
    y, report, _ = core.forward(_image(input), 1, parameters, eps, update if is_train else None)
    release = backend_for(y).release
    return y, release(report[USED_MEAN]), release(report[USED_VARIANCE])


def batchnorm2d_bwd(
    in_grad: Any,
    out_grad: Any,
    input: Any,
    weight: Any,
    save_mean: Any,
    save_var: Any,
    eps: float,
    *,
    is_train: bool = True,
) -> tuple[Any, Any]:
    """Overwrite `in_grad`, and give (weight_grad, bias_grad). `is_train` is the forward's."""
    if in_grad is None:
        raise TypeError("in_grad is written to, so it must be an array, not None")
    reserve = core.restore(_image(input), 1, save_mean, save_var, weight, eps, bool(is_train))
    gradients = core.backward(input, out_grad, reserve, out=in_grad)
    return gradients.scale_grad, gradients.bias_grad


def _image(input: Any) -> Any:
    if np.ndim(input) != 4:
        raise ValueError(f"input has shape {tuple(np.shape(input))}, but must be (N, C, H, W)")
    return input
