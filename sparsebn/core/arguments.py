"""Checks on the scalar arguments that every interface shares, and the arguments' names."""

from functools import lru_cache
from math import inf
from numbers import Integral, Real
from typing import Any, NamedTuple

from sparsebn.backends.interface import Update

_CHANNEL_AXES = {"NHWC": -1, "NDHWC": -1, "NLC": -1, "NC": -1, "NCHW": 1, "NCDHW": 1, "NCL": 1}
_update = lru_cache(Update)


class Roles(NamedTuple):
    """What an interface calls the core's arguments, so that an error names the caller's own."""

    x: str = "x"
    mean: str = "mean"
    variance: str = "variance"
    scale: str = "scale"
    bias: str = "bias"
    epsilon: str = "epsilon"
    y_grad: str = "y_grad"
    x_grad: str = "x_grad"


PADDLE = Roles()
PYTORCH = Roles("input", "running_mean", "running_var", "weight", "bias", "eps", "grad_out")


def channel_axis(layout: str, role: str = "data_layout") -> int:
    """-1 for a channels-last layout and 1 for a channels-first one."""
    axis = _CHANNEL_AXES.get(layout.upper()) if isinstance(layout, str) else None
    if axis is None:
        raise ValueError(f"{role} is {layout!r}, but must be one of {', '.join(_CHANNEL_AXES)}")
    return axis


def checked_flag(flag: Any, role: str) -> bool:
    if flag is True or flag is False:
        return flag
    if flag is not None and not isinstance(_scalar(flag), Integral):
        raise TypeError(f"{role} is {flag!r}, but must be True or False")
    return bool(flag)


def checked_count(count: Any, role: str) -> int:
    number = _scalar(count)
    if not isinstance(number, Integral):
        raise TypeError(f"{role} is {count!r}, but must be a whole number")
    if not 0 < int(number) < 2**31:
        raise ValueError(f"{role} is {count}, but must be at least 1, and below 2**31")
    return int(number)


def checked_epsilon(epsilon: Any, role: str = "epsilon") -> float:
    number = epsilon if type(epsilon) is float else _number(epsilon, role)
    if not 0 <= number < inf:
        raise ValueError(f"{role} is {epsilon}, but must be finite and at least 0")
    return number


def checked_momentum(momentum: Any) -> float:
    number = momentum if type(momentum) is float else _number(momentum, "momentum")
    if not 0 <= number <= 1:
        raise ValueError(f"momentum is {momentum}, but must be within [0, 1]")
    return number


def paddle_update(momentum: Any, unbiased: Any, in_place: bool) -> Update:
    """Paddle's convention: `momentum` weights the old value."""
    keep = checked_momentum(momentum)
    return _update(keep, 1 - keep, checked_flag(unbiased, "unbiased"), in_place)


def pytorch_update(momentum: Any) -> Update:
    """PyTorch's convention: in place, `momentum` weights the batch, the variance is unbiased."""
    take = momentum if type(momentum) is float else _number(momentum, "momentum")
    if not -inf < take < inf:
        raise ValueError(f"momentum is {momentum}, but must be finite")
    return _update(1 - take, take, True, True)


def _number(value: Any, role: str) -> float:
    scalar = _scalar(value)
    if not isinstance(scalar, Real):
        raise TypeError(f"{role} is {value!r}, but must be a number")
    return float(scalar)


def _scalar(value: Any) -> Any:
    return value.item() if getattr(value, "ndim", None) == 0 else value
