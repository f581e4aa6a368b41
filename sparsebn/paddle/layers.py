"""The layer, and the swap that puts it into a model."""

from functools import update_wrapper
from typing import Any, TypeVar

import paddle
from paddle.jit.sot.utils import no_eval_frame

from sparsebn.core.arguments import checked_count, paddle_update
from sparsebn.paddle.autograd import normalize

Model = TypeVar("Model", bound=paddle.nn.Layer)


class BatchNorm(paddle.sparse.nn.BatchNorm):  # type: ignore[misc]
    """`paddle.sparse.nn.BatchNorm`, exact, with the same constructor and state.

    It takes a sparse COO tensor whose last axis holds the channels, and hands on the rulebooks of
    the convolutions before it. On a GPU, and in a static graph, it runs Paddle's own operator.

    Parameters
    ----------
    num_features : int
        The number of channels.
    momentum : float
        The weight of the old value: `running = momentum * running + (1 - momentum) * batch`.
    epsilon : float
        Added to the variance.
    weight_attr, bias_attr : paddle.ParamAttr or False, optional
        How the scale and the shift are made. False leaves one out.
    data_format : {"NDHWC", "NHWC"}
    use_global_stats : bool, optional
        Whether to normalize by the running statistics. By default, only in eval mode.
    name : str, optional

    Examples
    --------
    >>> x = paddle.sparse.sparse_coo_tensor([[0, 1]], [[1.0], [3.0]], [2, 1])
    >>> BatchNorm(1, epsilon=0.0)(x).values().tolist()
    [[-1.0], [1.0]]
    """

    _use_global_stats: bool | None

    def __init__(self, num_features: int, *arguments: Any, **options: Any) -> None:
        super().__init__(checked_count(num_features, "num_features"), *arguments, **options)

    update_wrapper(__init__, paddle.sparse.nn.BatchNorm.__init__)  # To show Paddle's signature.

    def _check_data_format(self, data_format: Any) -> None:
        if not (isinstance(data_format, str) and data_format in ("NDHWC", "NHWC")):
            raise ValueError(f"data_format is {data_format!r}, but must be 'NDHWC' or 'NHWC'")

    def forward(self, input: paddle.Tensor) -> paddle.Tensor:
        """Normalize the values of a sparse tensor.

        Parameters
        ----------
        input : paddle.Tensor
            A sparse COO tensor with values of shape [nnz, num_features].

        Returns
        -------
        paddle.Tensor
            A sparse tensor on the same sites, in the same order.

        Examples
        --------
        >>> x = paddle.sparse.sparse_coo_tensor([[0, 1]], [[1.0], [3.0]], [2, 1])
        >>> BatchNorm(1).forward(x).indices().tolist()
        [[0, 1]]
        """
        if not paddle.in_dynamic_mode():
            return self._by_paddle(input)
        if not (isinstance(input, paddle.Tensor) and input.is_sparse_coo()):
            raise TypeError(f"input must be Paddle's sparse COO tensor, not {type(input).__name__}")
        if not input.place.is_cpu_place():
            return self._by_paddle(input)
        self._check_data_format(self._data_format)
        if (shape := input.shape)[-1] != self._num_features:
            raise ValueError(f"input has shape {shape}, but num_features is {self._num_features}")
        frozen = not self.training if self._use_global_stats is None else self._use_global_stats
        update = None if frozen else paddle_update(self._momentum, False, True)
        settings = self._mean, self._variance, self._epsilon, update
        return normalize(input, self.weight, self.bias, settings)

    # to_static would otherwise try to follow the call into the kernels.
    forward = update_wrapper(no_eval_frame(forward), forward)

    def _by_paddle(self, input: Any) -> Any:
        chosen = self._use_global_stats
        try:
            return super().forward(input)
        finally:  # Paddle would keep to the mode of this call for good.
            self._use_global_stats = chosen


def convert(model: Model) -> Model:
    """Swap every `paddle.sparse.nn.BatchNorm` in a model for ours.

    Each layer stays the same object, with its parameters, mode, hooks and state keys. Subclasses,
    synchronized layers and dense layers are left alone.

    Parameters
    ----------
    model : paddle.nn.Layer
        It is changed in place.

    Returns
    -------
    paddle.nn.Layer
        `model` itself.

    Examples
    --------
    >>> model = convert(paddle.nn.Sequential(paddle.sparse.nn.BatchNorm(16)))
    >>> type(model[0])
    <class 'sparsebn.paddle.layers.BatchNorm'>
    """
    if not isinstance(model, paddle.nn.Layer):
        raise TypeError(f"model must be a paddle.nn.Layer, not {type(model).__name__}")
    for layer in model.sublayers(include_self=True):
        if type(layer) is paddle.sparse.nn.BatchNorm:
            layer.__class__ = BatchNorm
    return model
