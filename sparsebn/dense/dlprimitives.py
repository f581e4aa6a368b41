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
from sparsebn.hints import Dense


@dataclass(frozen=True)
class BatchNormConfig:
    """The settings of a `BatchNormOperator`.

    Parameters
    ----------
    features : int
        The number of channels, or -1 to take it from the first input.
    eps : float
        Added to the variance.
    momentum : float
        The weight of the batch: `running = (1 - momentum) * running + momentum * batch`.
    affine : bool
        Whether there is a scale, gamma, and a shift, beta.
    use_global_stats : bool
        Whether to normalize by the running statistics in training too.

    Examples
    --------
    >>> BatchNormConfig(features=8).eps
    1e-05
    """

    features: int = -1
    eps: float = 1e-5
    momentum: float = 0.1
    affine: bool = True
    use_global_stats: bool = False

    def __post_init__(self) -> None:
        whole = isinstance(self.features, Integral) and not isinstance(self.features, bool)
        if not whole or not (self.features == -1 or self.features > 0):
            raise ValueError(f"features is {self.features!r}, but must be a count or -1")
        checked_epsilon(self.eps, "eps")
        checked_momentum(self.momentum)
        for name in ("affine", "use_global_stats"):
            if not isinstance(getattr(self, name), bool | np.bool_):
                raise TypeError(f"{name} is {getattr(self, name)!r}, but must be true or false")

    @classmethod
    def from_json(cls, source: str | bytes | Mapping[str, Any]) -> Self:
        """Read the settings as dlprimitives writes them.

        Parameters
        ----------
        source : str, bytes or dict
            A JSON object, as text or parsed. An unknown key is an error.

        Returns
        -------
        BatchNormConfig

        Examples
        --------
        >>> BatchNormConfig.from_json('{"features": 8}').momentum
        0.1
        """
        if isinstance(source, str):
            source = source.encode()  # As bytes, json accepts a byte-order mark.
        try:
            options = json.loads(source) if isinstance(source, bytes) else source
        except ValueError as error:
            raise ValueError(f"source is not JSON: {error}") from None
        if not isinstance(options, Mapping):
            raise TypeError(f"source must be a JSON object, not {options!r}")
        known = [field.name for field in fields(cls)]
        if unknown := [key for key in options if key not in known]:
            raise ValueError(f"source has unknown keys {unknown}; it may have {known}")
        return cls(**options)


class Accumulate(NamedTuple):
    """Asks `BatchNormOperator.backward` for `buffer = factor * buffer + gradient`.

    Parameters
    ----------
    buffer : array or Tensor
        It is changed in place.
    factor : float
        0 overwrites the buffer, even if it holds NaN.

    Examples
    --------
    >>> operator, total = BatchNormOperator(), np.array([10.0])
    >>> y = operator.forward(np.array([[1.0], [3.0]]))
    >>> _ = operator.backward(np.ones((2, 1)), beta_grad=Accumulate(total, 1.0))
    >>> total
    array([12.])
    """

    buffer: Dense
    factor: float = 0.0


Request = bool | Accumulate | None


class BatchNormOperator:
    """A stateful batch norm over axis 1. It starts in "predict" mode, as upstream does.

    Parameters
    ----------
    config : BatchNormConfig, optional

    Attributes
    ----------
    parameters : list of arrays
        The running mean and variance, then gamma and beta if the operator is affine. With
        `features=-1` the list is empty until the first input.

    Examples
    --------
    >>> operator = BatchNormOperator(BatchNormConfig(momentum=1.0))
    >>> operator.mode = "train"
    >>> y = operator.forward(np.array([[1.0], [3.0]]))
    >>> operator.parameters[:2]
    [array([2.]), array([2.])]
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
        """Either "train" or "predict". It may be set."""
        return self._mode

    @mode.setter
    def mode(self, mode: str) -> None:
        if mode not in ("train", "predict"):
            raise ValueError(f"mode is {mode!r}, but must be 'train' or 'predict'")
        self._mode = mode

    def forward(self, x: Dense) -> Dense:
        """Normalize `x`, and keep it for `backward`.

        Parameters
        ----------
        x : array or Tensor
            Of shape [N, C, ...]. All but C may change from call to call.

        Returns
        -------
        array or Tensor
            Like `x`.

        Examples
        --------
        >>> BatchNormOperator().forward(np.ones((2, 3))).shape
        (2, 3)
        """
        parameters = self.parameters or self._initial_parameters(
            (*backend_for(x).adopt(x, "x").shape, 1, 1)[1]
        )
        if is_tensor(x) and not x.is_cpu:
            as_tensor = require("torch", "torch").as_tensor
            parameters = [as_tensor(vector, device=x.device) for vector in parameters]
        mean, variance, gamma, beta = (*parameters, None, None)[:4]
        learning = self.mode == "train" and not self.config.use_global_stats
        update = pytorch_update(self.config.momentum) if learning else None
        y, _, reserve = core.forward(x, 1, (mean, variance, gamma, beta), self.config.eps, update)
        self.parameters[:], self._last_call = parameters, (x, reserve)
        return y  # type: ignore[no-any-return]

    def backward(
        self,
        y_grad: Dense,
        x_grad: Request = True,
        gamma_grad: Request = True,
        beta_grad: Request = True,
    ) -> tuple[Dense | None, Dense | None, Dense | None]:
        """The gradients of the last forward.

        Parameters
        ----------
        y_grad : array or Tensor
            The gradient of its output.
        x_grad, gamma_grad, beta_grad : bool or Accumulate
            True asks for a new array, False for nothing, and `Accumulate` for a sum in a buffer.

        Returns
        -------
        x_grad, gamma_grad, beta_grad : array, Tensor or None

        Examples
        --------
        >>> operator = BatchNormOperator()
        >>> y = operator.forward(np.array([[1.0], [3.0]]))
        >>> operator.backward(np.ones((2, 1)), x_grad=False, gamma_grad=False)
        (None, None, array([2.]))
        """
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
