"""Batch norm as a layer that keeps its parameters and running statistics."""

from collections.abc import Iterable, Mapping
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from sparsebn import core
from sparsebn.backends import NUMPY
from sparsebn.backends.interface import Reserve
from sparsebn.coo import SparseCOO, common_names, container_of, names_in, values_beside
from sparsebn.coo.casting import as_float64, cast_values
from sparsebn.core import ActivationLike, activation_of
from sparsebn.core.arguments import (
    channel_axis,
    checked_count,
    checked_epsilon,
    checked_flag,
    checked_momentum,
    paddle_update,
)
from sparsebn.dtypes import FLOAT32, FLOAT64, checked_dtype, is_real, numpy_dtype, precision_of
from sparsebn.functional import gradients_of
from sparsebn.hints import Dense
from sparsebn.messages import list_channels
from sparsebn.moments import Moments
from sparsebn.summaries import card

Cloud = TypeVar("Cloud", bound=SparseCOO | Dense)

_PADDLE_KEYS = {"running_mean": "_mean", "running_var": "_variance"}


class BatchNorm:
    """A layer for a SparseCOO or an array, in Paddle's convention.

    Parameters
    ----------
    num_features : int
        The number of channels.
    momentum : float
        The weight of the old running value in each update.
    epsilon : float
        Added to the variance. It may be 0.
    affine : bool
        Whether the layer has a `weight` and a `bias`.
    data_format : str
        Where an array's channels are, as for `batch_norm`.
    use_global_stats : bool, optional
        True always uses the running statistics, and False never does. None follows the mode.
    activation : str or tuple, optional
        Fused after the norm, as for `batch_norm`.
    unbiased : bool
        Whether the running variance is unbiased, as PyTorch's is.
    dtype : dtype
        Of the state, float32 or float64. A float32 mean is too coarse for GPS time.

    Attributes
    ----------
    weight, bias, running_mean, running_var : ndarray
        The state, with one number for each channel.
    channel_names : tuple of str or None
        Those of the clouds that the statistics come from. A cloud with other names is refused.

    Examples
    --------
    >>> layer = BatchNorm(1, epsilon=0).fit([np.array([[1.0], [5.0]])])
    >>> layer(np.array([[7.0]]))
    array([[2.]])
    """

    channel_names: tuple[str, ...] | None = None

    def __init__(
        self,
        num_features: int,
        momentum: float = 0.9,
        epsilon: float = 1e-5,
        *,
        affine: bool = True,
        data_format: str = "NDHWC",
        use_global_stats: bool | None = None,
        activation: ActivationLike = None,
        unbiased: bool = False,
        dtype: DTypeLike = np.float64,
    ) -> None:
        self.num_features = num_features = checked_count(num_features, "num_features")
        self.dtype = dtype = numpy_dtype(checked_dtype(dtype))
        affine = checked_flag(affine, "affine")
        if self.dtype not in (FLOAT32, FLOAT64):
            raise TypeError(f"the layer's dtype must be float32 or float64, not {self.dtype}")
        channel_axis(data_format, "data_format")
        activation_of(activation)
        self.momentum, self.epsilon = checked_momentum(momentum), checked_epsilon(epsilon)
        self.data_format, self.activation = data_format, activation
        checked_flag(use_global_stats, "use_global_stats")
        self.use_global_stats, self.unbiased = use_global_stats, checked_flag(unbiased, "unbiased")
        self.training = True

        self.weight = np.ones(num_features, dtype) if affine else None
        self.bias = np.zeros(num_features, dtype) if affine else None
        self.running_mean = np.zeros(num_features, dtype)
        self.running_var = np.ones(num_features, dtype)
        self.weight_grad: Any = None
        self.bias_grad: Any = None
        self.residual_grad: Any = None
        self._last_call: tuple[Any, Reserve] | None = None

    @property
    def affine(self) -> bool:
        """Whether the layer has a weight and a bias."""
        return self.weight is not None

    @property
    def frozen(self) -> bool:
        """Whether a call now would use the running statistics."""
        return not self.training if self.use_global_stats is None else bool(self.use_global_stats)

    def train(self, mode: bool = True) -> Self:
        """Normalize by each batch's own statistics, and update the running ones.

        Parameters
        ----------
        mode : bool
            False is the same as `eval`.

        Returns
        -------
        BatchNorm
            The layer itself.

        Examples
        --------
        >>> BatchNorm(3).eval().train().frozen
        False
        """
        self.training = checked_flag(mode, "mode")
        return self

    def eval(self) -> Self:
        """Normalize by the running statistics from now on.

        Returns
        -------
        BatchNorm
            The layer itself.

        Examples
        --------
        >>> BatchNorm(3).eval().frozen
        True
        """
        return self.train(False)

    def __call__(
        self,
        x: Cloud,
        residual: SparseCOO | ArrayLike | None = None,
        *,
        out: SparseCOO | Dense | None = None,
    ) -> Cloud:
        """Compute `activation(norm(x) + residual)`.

        Parameters
        ----------
        x : SparseCOO or array
            The layer keeps it for `backward`.
        residual, out : SparseCOO or array, optional
            As for `batch_norm_coo`.

        Returns
        -------
        SparseCOO or array
            In the container that `x` came in.

        Examples
        --------
        >>> BatchNorm(1, epsilon=0)(np.array([[1.0], [3.0]])).ravel()
        array([-1.,  1.])
        """
        update, frozen = paddle_update(self.momentum, self.unbiased, in_place=True), self.frozen
        names = common_names(self.channel_names, names_in(x))
        features, replace, _ = container_of(x)
        y, _, reserve = core.forward(
            features(x),
            channel_axis(self.data_format, "data_format"),
            (self.running_mean, self.running_var, self.weight, self.bias),
            self.epsilon,
            None if frozen else update,
            activation_of(self.activation),
            values_beside(x, residual, "residual"),
            values_beside(x, out, "out"),
        )
        self._last_call = x, reserve
        if not frozen:
            self.channel_names = names
        return replace(x, y)  # type: ignore[no-any-return]

    def backward(self, y_grad: SparseCOO | ArrayLike) -> SparseCOO | Dense:
        """Differentiate the last call, and set `weight_grad`, `bias_grad` and `residual_grad`.

        Parameters
        ----------
        y_grad : SparseCOO or array_like
            The gradient of the loss with respect to the call's result.

        Returns
        -------
        SparseCOO or array
            The gradient with respect to its input.

        Examples
        --------
        >>> layer = BatchNorm(1)
        >>> y = layer(np.array([[1.0], [3.0]]))
        >>> x_grad = layer.backward(np.ones((2, 1)))
        >>> layer.bias_grad
        array([2.])
        """
        if self._last_call is None:
            raise ValueError("backward needs a forward: call the layer first")
        x, reserve = self._last_call
        gradients = gradients_of(x, y_grad, reserve, self.affine)
        x_grad, self.weight_grad, self.bias_grad, self.residual_grad = gradients
        return x_grad  # type: ignore[no-any-return]

    def fit(self, clouds: Iterable[SparseCOO | ArrayLike] | SparseCOO) -> Self:
        """Set the running statistics to those of all the clouds' rows, and switch to eval mode.

        Parameters
        ----------
        clouds : iterable, SparseCOO, DataFrame or array
            One cloud or many. A generator's clouds are held one at a time.

        Returns
        -------
        BatchNorm
            The layer itself.

        Examples
        --------
        >>> BatchNorm(1).fit(np.array([[1.0], [5.0]])).running_var
        array([4.])
        """
        many: Any = [clouds] if hasattr(clouds, "shape") or hasattr(clouds, "xyz") else clouds
        moments = Moments.over(many, self.data_format)
        if moments.count == 0:
            raise ValueError("the clouds have no rows to take statistics of")
        variance = self._vector(moments.variance, "the clouds' variance")
        if not np.isfinite(variance).all():
            channels = list_channels(np.flatnonzero(~np.isfinite(variance)))
            raise ValueError(f"the clouds hold NaN or infinity in {channels}")
        if self.unbiased and moments.count > 1:
            variance = variance * (moments.count / (moments.count - 1))
        self.running_mean[:] = self._vector(moments.mean, "the clouds' mean")
        self.running_var[:], self.channel_names = variance, moments.channel_names
        return self.eval()

    def state_dict(self, dtype: DTypeLike | None = None) -> dict[str, NDArray[Any]]:
        """Copy the state, under Paddle's keys.

        Parameters
        ----------
        dtype : dtype, optional
            Left out, the layer's own. A float32 Paddle layer takes only "float32".

        Returns
        -------
        dict
            `weight` and `bias` if the layer has them, then `_mean` and `_variance`.

        Examples
        --------
        >>> BatchNorm(2).state_dict("float32")["_variance"]
        array([1., 1.], dtype=float32)
        """
        name = precision_of(checked_dtype(self.dtype if dtype is None else dtype), "dtype").name
        return {key: cast_values(array.copy(), name) for key, array in self._state().items()}

    def load_state_dict(self, state: Mapping[str, ArrayLike]) -> None:
        """Take a state, whole or not at all.

        Parameters
        ----------
        state : dict
            With Paddle's keys or PyTorch's.

        Examples
        --------
        >>> layer = BatchNorm(1, affine=False)
        >>> layer.load_state_dict({"running_mean": [3], "running_var": [4]})
        >>> layer.running_mean
        array([3.])
        """
        if not isinstance(state, Mapping):
            raise TypeError(f"state must be a dict, not {type(state).__name__}")
        keys = [key for key in state if key != "num_batches_tracked"]
        targets = self._state()
        if sorted(_PADDLE_KEYS.get(key, key) for key in keys) != sorted(targets):
            raise ValueError(
                f"the state has the keys {keys}, but this layer needs {list(targets)}, "
                "or running_mean and running_var for the last two"
            )
        vectors = {_PADDLE_KEYS.get(key, key): self._vector(state[key], key) for key in keys}
        if (negative := np.flatnonzero(vectors["_variance"] < 0)).size:
            raise ValueError(f"the state's _variance is negative in {list_channels(negative)}")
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
        return card("BatchNorm", facts, self.channel_names, columns)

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
        is_frameworks = hasattr(values, "numpy")  # PyTorch's or Paddle's.
        vector = as_float64(values) if is_frameworks else NUMPY.adopt(values, role)
        if not is_real(vector.dtype):
            raise TypeError(f"{role} must hold real numbers, not {vector.dtype}")
        if vector.shape != (self.num_features,):
            raise ValueError(
                f"{role} has shape {vector.shape}, but the layer has {self.num_features} channels"
            )
        return cast_values(vector, self.dtype)
