"""Batch norm as a layer that keeps its parameters and running statistics."""

from collections.abc import Iterable, Mapping
from operator import index
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from sparsebn import core
from sparsebn.backends import is_tensor
from sparsebn.backends.interface import Reserve
from sparsebn.coo import SparseCOO, values_in
from sparsebn.coo.casting import as_float64, cast_values
from sparsebn.core.arguments import (
    channel_axis,
    checked_epsilon,
    checked_momentum,
    is_relu,
    paddle_update,
)
from sparsebn.dtypes import FLOAT32, FLOAT64, is_real
from sparsebn.functional import on_sites
from sparsebn.messages import list_channels
from sparsebn.moments import Moments
from sparsebn.summaries import card

_PADDLE_KEYS = {"running_mean": "_mean", "running_var": "_variance"}


class BatchNorm:
    """A layer for a SparseCOO or an array, in Paddle's convention.

    `momentum` weights the old running value, and the running variance is biased unless `unbiased`.
    `use_global_stats=None` follows the mode; True always uses the running statistics, and False
    never does. `dtype` is that of the state: a float32 mean is too coarse for GPS time.

    >>> layer = BatchNorm(1, epsilon=0).fit([np.array([[1.0], [5.0]])])
    >>> layer(np.array([[7.0]]))
    array([[2.]])
    """

    def __init__(
        self,
        num_features: int,
        momentum: float = 0.9,
        epsilon: float = 1e-5,
        *,
        affine: bool = True,
        data_format: str = "NDHWC",
        use_global_stats: bool | None = None,
        activation: str | None = None,
        unbiased: bool = False,
        dtype: DTypeLike = np.float64,
    ) -> None:
        self.num_features = index(num_features)
        if self.num_features < 1:
            raise ValueError(f"num_features is {num_features}, but must be at least 1")
        self.dtype = np.dtype(dtype)
        if self.dtype not in (FLOAT32, FLOAT64):
            raise TypeError(f"the layer's dtype must be float32 or float64, not {self.dtype}")
        channel_axis(data_format, "data_format")
        is_relu(activation)
        self.momentum, self.epsilon = checked_momentum(momentum), checked_epsilon(epsilon)
        self.data_format, self.activation = data_format, activation
        self.use_global_stats, self.unbiased = use_global_stats, bool(unbiased)
        self.training = True

        self.weight = np.ones(num_features, dtype) if affine else None
        self.bias = np.zeros(num_features, dtype) if affine else None
        self.running_mean = np.zeros(num_features, dtype)
        self.running_var = np.ones(num_features, dtype)
        self.weight_grad: Any = None
        self.bias_grad: Any = None
        self.residual_grad: Any = None
        self._last_call: tuple[Any, Any, Reserve] | None = None

    @property
    def affine(self) -> bool:
        return self.weight is not None

    @property
    def frozen(self) -> bool:
        """Whether a call now would use the running statistics."""
        return not self.training if self.use_global_stats is None else bool(self.use_global_stats)

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        return self

    def eval(self) -> Self:
        return self.train(False)

    def __call__(self, x: Any, residual: Any = None, *, out: Any = None) -> Any:
        """`activation(norm(x) + residual)`, in the container that `x` came in."""
        update = paddle_update(self.momentum, self.unbiased, in_place=True)
        sparse = isinstance(x, SparseCOO)
        y, _, reserve = core.forward(
            values_in(x),
            channel_axis(self.data_format, "data_format"),
            self.running_mean,
            self.running_var,
            self.weight,
            self.bias,
            self.epsilon,
            None if self.frozen else update,
            is_relu(self.activation),
            x.values_of(residual, "residual") if sparse else residual,
            x.values_of(out, "out") if sparse else out,
        )
        self._last_call = x, None if residual is None else y, reserve
        return x.with_values(y) if sparse else y

    def backward(self, y_grad: Any) -> Any:
        """The last call's input gradient. Sets `weight_grad`, `bias_grad` and `residual_grad`."""
        if self._last_call is None:
            raise ValueError("backward needs a forward: call the layer first")
        x, y, reserve = self._last_call
        sparse = isinstance(x, SparseCOO)
        gradients = core.backward(
            values_in(x),
            x.values_of(y_grad, "y_grad") if sparse else y_grad,
            reserve,
            y,
            for_parameters=self.affine,
        )
        if sparse:
            gradients = on_sites(x, gradients)
        if self.affine:
            self.weight_grad, self.bias_grad = gradients.scale_grad, gradients.bias_grad
        self.residual_grad = gradients.residual_grad
        return gradients.x_grad

    def fit(self, clouds: Iterable[Any] | SparseCOO) -> Self:
        """Set the running statistics to those of all the clouds' rows, and switch to eval mode.

        `clouds` may be a generator, or a single SparseCOO or array.
        """
        if isinstance(clouds, SparseCOO | np.ndarray) or is_tensor(clouds):
            clouds = [clouds]
        moments = Moments.over(clouds, self.data_format)
        if moments.count == 0:
            raise ValueError("the clouds have no rows to take statistics of")
        variance = self._vector(moments.variance, "the clouds' variance")
        if not np.isfinite(variance).all():
            channels = list_channels(np.flatnonzero(~np.isfinite(variance)))
            raise ValueError(f"the clouds hold NaN or infinity in {channels}")
        if self.unbiased and moments.count > 1:
            variance = variance * (moments.count / (moments.count - 1))
        self.running_mean[:] = self._vector(moments.mean, "the clouds' mean")
        self.running_var[:] = variance
        return self.eval()

    def state_dict(self) -> dict[str, NDArray[Any]]:
        """Copies of the state, under Paddle's keys."""
        return {key: array.copy() for key, array in self._state().items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take a state with Paddle's keys or PyTorch's, whole or not at all."""
        keys = [key for key in state if key != "num_batches_tracked"]
        targets = self._state()
        if sorted(_PADDLE_KEYS.get(key, key) for key in keys) != sorted(targets):
            raise ValueError(
                f"the state has the keys {keys}, but this layer needs {list(targets)}, "
                "or running_mean and running_var for the last two"
            )
        vectors = {_PADDLE_KEYS.get(key, key): self._vector(state[key], key) for key in keys}
        if (negative := np.flatnonzero(vectors["_variance"] < 0)).size:
            raise ValueError(f"the state's variance is negative in {list_channels(negative)}")
        for key, vector in vectors.items():
            targets[key][:] = vector

    def __getstate__(self) -> dict[str, Any]:
        """Pickles and copies leave out the last batch."""
        return self.__dict__ | {"_last_call": None, "residual_grad": None}

    def _repr_html_(self) -> str:
        facts = {
            "channels": self.num_features,
            "statistics used": "running" if self.frozen else "the batch's",
            "momentum": self.momentum,
            "epsilon": self.epsilon,
            "activation": self.activation,
            "state": self.dtype,
        }
        columns = {key.lstrip("_"): vector for key, vector in self._state().items()}
        return card("BatchNorm", facts, None, columns)

    def __repr__(self) -> str:
        activation = f", activation={self.activation!r}" if self.activation else ""
        return (
            f"BatchNorm({self.num_features}, momentum={self.momentum}, epsilon={self.epsilon}"
            f"{activation}, training={self.training})"
        )

    def _state(self) -> dict[str, NDArray[Any]]:
        arrays = self.weight, self.bias, self.running_mean, self.running_var
        keyed = zip(("weight", "bias", "_mean", "_variance"), arrays, strict=True)
        return {key: array for key, array in keyed if array is not None}

    def _vector(self, values: Any, role: str) -> Any:
        vector = np.asarray(as_float64(values) if is_tensor(values) else values)
        if not is_real(vector.dtype):
            raise TypeError(f"{role} must hold real numbers, not {vector.dtype}")
        if vector.shape != (self.num_features,):
            raise ValueError(
                f"{role} has shape {vector.shape}, but the layer has {self.num_features} channels"
            )
        return cast_values(vector, self.dtype)
