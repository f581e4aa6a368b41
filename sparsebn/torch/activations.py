"""The activations that can be fused, as PyTorch's modules."""

from collections.abc import Callable
from typing import Any

from torch import nn

from sparsebn import core
from sparsebn.backends.interface import RELU, Activation

ActivationLike = core.ActivationLike | nn.ReLU | nn.LeakyReLU | nn.GELU | nn.SiLU

_SILU = Activation("silu")
_GELUS = {"none": Activation("gelu"), "tanh": Activation("gelu_tanh")}
_BY_CLASS: dict[type, Callable[[Any], Activation | None]] = {
    nn.ReLU: lambda module: RELU,
    nn.LeakyReLU: lambda module: Activation("leaky_relu", float(module.negative_slope)),
    nn.GELU: lambda module: _GELUS.get(module.approximate),
    nn.SiLU: lambda module: _SILU,
}


def activation_in(module: Any) -> Activation | None:
    """What a module computes, if that can be fused. A subclass may compute anything."""
    reader = _BY_CLASS.get(type(module))
    return None if reader is None else reader(module)


def activation_from(given: Any) -> Activation | None:
    """The activation that a caller's argument stands for."""
    if not isinstance(given, nn.Module):
        return core.activation_of(given)
    if (activation := activation_in(given)) is None:
        raise ValueError(
            f"activation is {given}, but only nn.ReLU, nn.LeakyReLU, nn.GELU and nn.SiLU can be "
            "fused: call it on the result instead"
        )
    return activation
