"""The functional form, and the choice of route for each call."""

from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling

from sparsebn.backends import tensor_backend
from sparsebn.backends.interface import Parameters
from sparsebn.core.arguments import checked_flag
from sparsebn.torch import eager, fallback, operators
from sparsebn.torch.activations import ActivationLike, activation_from
from sparsebn.torch.containers import unwrap
from sparsebn.torch.eager import Settings
from sparsebn.torch_internals import (
    constant_when_compiled,
    dispatch_modes,
    is_exporting,
    is_transformed,
)

Input = TypeVar("Input")
"""A tensor, or a container of features such as a `SparseCOO` or spconv's `SparseConvTensor`."""

_PLAIN_TENSORS = (Tensor, torch.nn.Parameter)


def batch_norm(
    input: Input,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    residual: Input | Tensor | None = None,
    activation: ActivationLike = None,
) -> Input:
    """`activation(torch.nn.functional.batch_norm(...) + residual)`, in one pass.

    Parameters
    ----------
    input : Tensor or container
        A tensor with its channels on axis 1, or a sparse container of [N, C] features.
    running_mean, running_var : Tensor or None
        One number for each channel. Training updates them in place, and may do without them.
    weight, bias : Tensor, optional
        The scale and the shift of each channel. By default, 1 and 0.
    training : bool
        Whether to normalize by the batch's own statistics, rather than the running ones.
    momentum : float
        The weight of the batch: `running = (1 - momentum) * running + momentum * batch`.
    eps : float
        Added to the variance.
    residual : Tensor or container, optional
        Added before the activation. A container must hold the sites of `input`, in their order.
    activation : str, tuple or nn.Module, optional
        "relu", "leaky_relu", ("leaky_relu", slope), "gelu", "gelu_tanh" or "silu", or an instance
        of `nn.ReLU`, `nn.LeakyReLU`, `nn.GELU` or `nn.SiLU`.

    Returns
    -------
    Tensor or container
        Of the same kind and dtype as `input`.

    Examples
    --------
    >>> x = torch.tensor([[1.0], [3.0]])
    >>> batch_norm(x, None, None, training=True, eps=0.0, activation="relu")
    tensor([[0.],
            [1.]])
    """
    container, x, addend = unwrap(input, residual)
    parameters = running_mean, running_var, weight, bias
    settings = checked_flag(training, "training"), momentum, eps, activation_from(activation), None
    return container.replace(input, normalize(x, parameters, addend, settings))  # type: ignore[no-any-return]


def normalize(
    x: Tensor,
    parameters: Parameters,
    residual: Any,
    settings: Settings,
    on_gpus: bool = True,
    steps: Tensor | None = None,
) -> Any:
    """Run the route that suits this call, and add 1 to `steps` unless the call is refused.

    `on_gpus` is whether our kernels are the choice there.
    """
    if not (x.is_cpu or (on_gpus and _has_kernels(x.device))):
        route: Any = fallback
    elif is_compiling():
        route = fallback if is_exporting() else operators
    elif type(x) not in _PLAIN_TENSORS or is_transformed():
        route = fallback
    elif dispatch_modes():  # A mode that watches operators must see this one.
        route = operators
    else:
        try:  # The kernels count too, since `steps.add_(1)` is a tenth of a small step.
            return eager.forward(x, parameters, residual, settings, steps)[0]
        except ValueError:  # The core needs channels, but PyTorch takes input without any.
            if not _has_no_channels(x, parameters):
                raise
            route = fallback
    if steps is None:
        return route.batch_norm(x, parameters, residual, settings)
    steps.add_(1)  # First, since a checkpoint's second forward is cut short in the norm.
    try:
        return route.batch_norm(x, parameters, residual, settings)
    except (TypeError, ValueError, RuntimeError, Warning):
        steps.sub_(1)
        raise


def _has_no_channels(x: Tensor, parameters: Parameters) -> bool:
    vectors = all(v is None or (isinstance(v, Tensor) and v.shape == (0,)) for v in parameters)
    return vectors and x.shape[:2][-1:] == (0,)


@constant_when_compiled
def _has_kernels(device: torch.device) -> bool:
    return tensor_backend(device) is not None
