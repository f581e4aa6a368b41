"""Checks on the scalar arguments that every interface shares."""

from math import inf
from numbers import Real
from typing import Any

from sparsebn.backends.interface import Update

_CHANNEL_AXES = {"NHWC": -1, "NDHWC": -1, "NLC": -1, "NC": -1, "NCHW": 1, "NCDHW": 1, "NCL": 1}


def channel_axis(layout: str, role: str = "data_layout") -> int:
    """-1 for a channels-last layout and 1 for a channels-first one."""
    axis = _CHANNEL_AXES.get(layout.upper()) if isinstance(layout, str) else None
    if axis is None:
        raise ValueError(f"{role} is {layout!r}, but must be one of {', '.join(_CHANNEL_AXES)}")
    return axis


def is_relu(activation: str | None) -> bool:
    if activation is None:
        return False
    if isinstance(activation, str) and activation == "relu":
        return True
    raise ValueError(f"activation is {activation!r}, but must be None or 'relu'")


def checked_epsilon(epsilon: Any) -> float:
    number = epsilon if type(epsilon) is float else _number(epsilon, "epsilon")
    if not 0 <= number < inf:
        raise ValueError(f"epsilon is {epsilon}, but must be finite and at least 0")
    return number


def checked_momentum(momentum: Any) -> float:
    number = momentum if type(momentum) is float else _number(momentum, "momentum")
    if not 0 <= number <= 1:
        raise ValueError(f"momentum is {momentum}, but must be within [0, 1]")
    return number


def paddle_update(momentum: Any, unbiased: Any, in_place: bool) -> Update:
    """Paddle's convention: `momentum` weights the old value."""
    momentum = checked_momentum(momentum)
    return Update(momentum, 1 - momentum, bool(unbiased), in_place)


def pytorch_update(momentum: Any) -> Update:
    """PyTorch's convention: in place, `momentum` weights the batch, the variance is unbiased."""
    momentum = checked_momentum(momentum)
    return Update(1 - momentum, momentum, True, True)


def _number(value: Any, role: str) -> float:
    scalar = value.item() if getattr(value, "ndim", None) == 0 else value
    if not isinstance(scalar, Real):
        raise TypeError(f"{role} is {value!r}, but must be a number")
    return float(scalar)
