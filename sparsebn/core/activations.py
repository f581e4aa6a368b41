"""The activations that can be fused, as callers spell them."""

from math import isfinite
from numbers import Real
from typing import Any

from sparsebn.backends.interface import RELU, Activation

ActivationLike = str | tuple[str, float] | None
"""None, a name, or ("leaky_relu", slope)."""

_NAMED = {
    "relu": RELU,
    "leaky_relu": Activation("leaky_relu", 0.01),
    "gelu": Activation("gelu"),
    "gelu_tanh": Activation("gelu_tanh"),
    "silu": Activation("silu"),
}


def activation_of(given: Any) -> Activation | None:
    if given is None or type(given) is Activation:
        return given
    if isinstance(given, str) and given in _NAMED:
        return _NAMED[given]
    match given:
        case [str("leaky_relu"), Real() as slope] if isfinite(slope):
            return Activation("leaky_relu", float(slope))
    raise ValueError(
        f"activation is {given!r}, but must be None, {', '.join(map(repr, _NAMED))} "
        "or ('leaky_relu', slope)"
    )
