"""dlprimitives' `BatchNorm` operator and its JSON configuration."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, fields
from numbers import Integral
from typing import Any, NamedTuple, Self

import numpy as np

from sparsebn import core
from sparsebn.backends import backend_for, is_tensor
from sparsebn.backends.interface import Reserve
from sparsebn.core.arguments import checked_epsilon, checked_momentum, pytorch_update
from sparsebn.dtypes import precision_of
from sparsebn.extras import require


@dataclass(frozen=True)
class BatchNormConfig:
    """`features=-1` is taken from the first input. `momentum` weights the new batch."""

    features: int = -1
    eps: float = 1e-5
    momentum: float = 0.1
    affine: bool = True
    use_global_stats: bool = False

    def __post_init__(self) -> None:
        whole = isinstance(self.features, Integral) and not isinstance(self.features, bool)
        if not whole or not (self.features == -1 or self.features > 0):
            raise ValueError(f"features is {self.features!r}, but must be a count or -1")
        checked_epsilon(self.eps)
        checked_momentum(self.momentum)
        for name in ("affine", "use_global_stats"):
            if not isinstance(getattr(self, name), bool | np.bool_):
                raise TypeError(f"{name} is {getattr(self, name)!r}, but must be true or false")

    @classmethod
    def from_json(cls, source: str | bytes | Mapping[str, Any]) -> Self:
        """From JSON text or a dict.

        >>> BatchNormConfig.from_json('{"features": 8}').momentum
        0.1
        """
        if isinstance(source, str):
            source = source.encode()  # As bytes, json accepts a byte-order mark.
        options = json.loads(source) if isinstance(source, bytes) else source
        if not isinstance(options, Mapping):
            raise TypeError(f"the configuration must be a JSON object, not {options!r}")
        known = [field.name for field in fields(cls)]
        if unknown := [key for key in options if key not in known]:
            raise ValueError(f"the configuration has unknown keys {unknown}; it may have {known}")
        return cls(**options)


class Accumulate(NamedTuple):
    """Asks for `buffer = factor * buffer + gradient`. A factor of 0 overwrites, NaN included."""

    buffer: Any
    factor: float = 0.0


Request = bool | Accumulate | None


class BatchNormOperator:
    """A stateful batch norm over axis 1. It starts in "predict" mode, as upstream does.

    `parameters` is [running mean, running variance], then [gamma, beta] if `affine`. It is empty
    until the first input if `features` is -1.
    """

    def __init__(self, config: BatchNormConfig | None = None) -> None:
        self.config = BatchNormConfig() if config is None else config
        if not isinstance(self.config, BatchNormConfig):
            raise TypeError("config must be a BatchNormConfig: see BatchNormConfig.from_json")
        self.mode = "predict"
        features = self.config.features
        self.parameters: list[Any] = [] if features == -1 else self._initial_parameters(features)
        self._last_call: tuple[Any, Reserve] | None = None

    @property
    def mode(self) -> str:
        return self._mode

    @mode.setter
    def mode(self, mode: str) -> None:
        if mode not in ("train", "predict"):
            raise ValueError(f"mode is {mode!r}, but must be 'train' or 'predict'")
        self._mode = mode

    def forward(self, x: Any) -> Any:
        """Normalize `x`, whose shape may change from call to call in all but its channels."""
        parameters = self.parameters or self._initial_parameters((*np.shape(x), 1, 1)[1])
        if is_tensor(x) and not x.is_cpu:
            as_tensor = require("torch", "torch").as_tensor
            parameters = [as_tensor(vector, device=x.device) for vector in parameters]
        mean, variance, gamma, beta = (*parameters, None, None)[:4]
        learning = self.mode == "train" and not self.config.use_global_stats
        update = pytorch_update(self.config.momentum) if learning else None
        y, _, reserve = core.forward(x, 1, (mean, variance, gamma, beta), self.config.eps, update)
        self.parameters[:], self._last_call = parameters, (x, reserve)
        return y

    def backward(
        self,
        y_grad: Any,
        x_grad: Request = True,
        gamma_grad: Request = True,
        beta_grad: Request = True,
    ) -> tuple[Any, Any, Any]:
        """The last forward's gradients: each a new array, None, or accumulated, as requested."""
        if self._last_call is None:
            raise ValueError("backward needs a forward: call forward first")
        x, reserve = self._last_call
        if not self.config.affine:
            if isinstance(gamma_grad, Accumulate) or isinstance(beta_grad, Accumulate):
                raise ValueError("the operator is not affine, so gamma and beta have no gradient")
            gamma_grad = beta_grad = False
        _check_request(x_grad, "x_grad", x, reserve.shape)
        _check_request(gamma_grad, "gamma_grad", x, reserve.shape[1:2])
        _check_request(beta_grad, "beta_grad", x, reserve.shape[1:2])

        overwritten = isinstance(x_grad, Accumulate) and x_grad.factor == 0
        gradients = core.backward(
            x,
            y_grad,
            reserve,
            out=x_grad.buffer if isinstance(x_grad, Accumulate) and overwritten else None,
            for_input=bool(x_grad),
            for_parameters=bool(gamma_grad or beta_grad),
        )
        return (
            gradients.x_grad if overwritten else _deliver(gradients.x_grad, x_grad),
            _deliver(gradients.scale_grad, gamma_grad),
            _deliver(gradients.bias_grad, beta_grad),
        )

    def _initial_parameters(self, features: int) -> list[Any]:
        starts = (0.0, 1.0, 1.0, 0.0) if self.config.affine else (0.0, 1.0)
        return [np.full(features, start) for start in starts]


def _check_request(request: Any, role: str, x: Any, shape: tuple[int, ...]) -> None:
    if request is None or isinstance(request, bool):
        return
    if not isinstance(request, Accumulate) or not np.isfinite(request.factor):
        raise TypeError(f"{role} must be True, False or Accumulate(buffer, finite factor)")
    if is_tensor(request.buffer) != is_tensor(x):
        raise TypeError(f"{role}'s buffer must be the same kind of array as x")
    buffer = backend_for(x).adopt_target(request.buffer, role)
    precision_of(buffer.dtype, role)
    if buffer.shape != shape:
        raise ValueError(f"{role} has shape {tuple(buffer.shape)}, but must be {shape}")


def _deliver(gradient: Any, request: Request) -> Any:
    if not isinstance(request, Accumulate):
        return gradient if request else None
    buffer, factor = request
    buffer[...] = factor * buffer + gradient if factor else gradient
    return buffer
