"""Instance and group norm, in which each cloud of a batch has statistics of its own."""

from typing import Any, NamedTuple

from numpy.typing import ArrayLike

from sparsebn import core
from sparsebn.backends.interface import Reserve
from sparsebn.coo import SparseCOO, checked_coo
from sparsebn.core import ActivationLike, Gradients, activation_of
from sparsebn.core.arguments import checked_count
from sparsebn.functional import gradients_on_sites


class CloudNormResult(NamedTuple):
    """The result of an instance or group norm.

    Attributes
    ----------
    y : SparseCOO
        The normalized tensor.
    reserve_space : object
        What the gradient needs to know. It is opaque.

    Examples
    --------
    >>> instance_norm_coo(SparseCOO([[0], [4]], [[7.0]])).y.values
    array([[0.]])
    """

    y: SparseCOO
    reserve_space: Reserve


def instance_norm_coo(
    x: SparseCOO,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    epsilon: float = 1e-5,
    *,
    activation: ActivationLike = None,
) -> CloudNormResult:
    """Normalize each channel of each cloud by its own mean and variance.

    Parameters
    ----------
    x : SparseCOO
        Its first index is each row's cloud. Rows may come in any order.
    scale, bias : array_like, optional
        One number for each channel. Left out, they are 1 and 0.
    epsilon : float
        Added to the variance. It may be 0.
    activation : str or tuple, optional
        Fused after the norm, as for `batch_norm`.

    Returns
    -------
    CloudNormResult
        Its `y` shares the indices, kernel maps and grid of `x`.

    Examples
    --------
    >>> x = SparseCOO([[0, 5, 0, 5], [0, 0, 1, 1]], [[1.0], [100.0], [3.0], [900.0]])
    >>> instance_norm_coo(x, epsilon=0).y.values.ravel()
    array([-1., -1.,  1.,  1.])
    """
    return _normalize(x, None, scale, bias, epsilon, activation)


def group_norm_coo(
    x: SparseCOO,
    groups: int,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    epsilon: float = 1e-5,
    *,
    activation: ActivationLike = None,
) -> CloudNormResult:
    """Normalize each group of channels of each cloud by the mean and variance of all its values.

    Parameters
    ----------
    x : SparseCOO
        Its first index is each row's cloud. Rows may come in any order.
    groups : int
        Into how many runs of neighbouring channels to divide the channels.
    scale, bias : array_like, optional
        One number for each channel. Left out, they are 1 and 0.
    epsilon : float
        Added to the variance. It may be 0.
    activation : str or tuple, optional
        Fused after the norm, as for `batch_norm`.

    Returns
    -------
    CloudNormResult
        Its `y` shares the indices, kernel maps and grid of `x`.

    Examples
    --------
    >>> group_norm_coo(SparseCOO([[0], [0]], [[1.0, 3.0, 10.0, 50.0]]), 2, epsilon=0).y.values
    array([[-1.,  1., -1.,  1.]])
    """
    return _normalize(x, checked_count(groups, "groups"), scale, bias, epsilon, activation)


def instance_norm_coo_grad(
    x: SparseCOO, y_grad: SparseCOO | ArrayLike, result: CloudNormResult
) -> Gradients:
    """The gradients of a call of `instance_norm_coo`.

    Parameters
    ----------
    x : SparseCOO
        The call's input, unchanged.
    y_grad : SparseCOO or array_like
        The gradient of the loss with respect to `y`, on the same sites or shaped like the values.
    result : CloudNormResult
        What the call returned.

    Returns
    -------
    Gradients
        `x_grad` is a sparse tensor on the sites of `x`, and `residual_grad` is None.

    Examples
    --------
    >>> x = SparseCOO([[0, 0], [0, 1]], [[1.0], [3.0]])
    >>> instance_norm_coo_grad(x, [[1.0], [1.0]], instance_norm_coo(x)).bias_grad
    array([2.])
    """
    return gradients_on_sites(x, y_grad, result, CloudNormResult)


def group_norm_coo_grad(
    x: SparseCOO, y_grad: SparseCOO | ArrayLike, result: CloudNormResult
) -> Gradients:
    """The gradients of a call of `group_norm_coo`.

    Parameters
    ----------
    x : SparseCOO
        The call's input, unchanged.
    y_grad : SparseCOO or array_like
        The gradient of the loss with respect to `y`, on the same sites or shaped like the values.
    result : CloudNormResult
        What the call returned.

    Returns
    -------
    Gradients
        `x_grad` is a sparse tensor on the sites of `x`, and `residual_grad` is None.

    Examples
    --------
    >>> x = SparseCOO([[0, 0], [0, 1]], [[1.0], [3.0]])
    >>> group_norm_coo_grad(x, [[1.0], [1.0]], group_norm_coo(x, 1)).bias_grad
    array([2.])
    """
    return gradients_on_sites(x, y_grad, result, CloudNormResult)


def _normalize(
    x: SparseCOO, groups: int | None, scale: Any, bias: Any, epsilon: float, activation: Any
) -> CloudNormResult:
    values = checked_coo(x).values
    clouds = core.checked_clouds(values.shape, x.indices[0], groups, epsilon)
    y, reserve = core.forward_per_cloud(values, clouds, scale, bias, activation_of(activation))
    return CloudNormResult(x.with_values(y), reserve)
