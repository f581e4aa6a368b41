"""ATen's `native_batch_norm` and its backward."""

from collections.abc import Sequence
from typing import Any

from sparsebn import core
from sparsebn.backends import backend_for
from sparsebn.backends.tables import USED_INVSTD, USED_MEAN
from sparsebn.core.arguments import pytorch_update


def native_batch_norm(
    input: Any,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_var: Any,
    training: bool,
    momentum: float,
    eps: float,
    *,
    out: Any = None,
) -> tuple[Any, Any, Any]:
    """(y, save_mean, save_invstd), the last two being the statistics used, in either mode.

    In training, `running = (1 - momentum) * running + momentum * batch`, in place.
    """
    update = pytorch_update(momentum)
    parameters = running_mean, running_var, weight, bias
    y, report, _ = core.forward(input, 1, parameters, eps, update if training else None, out=out)
    release = backend_for(y).release
    return y, release(report[USED_MEAN]), release(report[USED_INVSTD])


def native_batch_norm_backward(
    grad_out: Any,
    input: Any,
    weight: Any,
    running_mean: Any,
    running_var: Any,
    save_mean: Any,
    save_invstd: Any,
    train: bool,
    eps: float,
    output_mask: Sequence[bool] = (True, True, True),
) -> tuple[Any, Any, Any]:
    """(grad_input, grad_weight, grad_bias), with None for each that `output_mask` leaves out."""
    if len(output_mask) != 3:
        raise ValueError(f"output_mask is {output_mask}, but must have three entries")
    if train or running_mean is None:
        reserve = core.restore(input, 1, save_mean, save_invstd, weight, None, bool(train))
    else:
        reserve = core.restore(input, 1, running_mean, running_var, weight, eps, False)
    for_input, for_weight, for_bias = output_mask
    x_grad, weight_grad, bias_grad, _ = core.backward(
        input, grad_out, reserve, for_input=for_input, for_parameters=for_weight or for_bias
    )
    return x_grad, weight_grad if for_weight else None, bias_grad if for_bias else None
