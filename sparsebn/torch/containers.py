"""Takes features out of whatever holds them, and puts new ones back."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsebn.backends.torch_arrays import as_tensor
from sparsebn.coo import SparseCOO
from sparsebn.coo.containers import BARE, SPARSE_COO, Container
from sparsebn.coo.conversions.torch import sparse_like, values_of
from sparsebn.torch_internals import stored_indices

_SPARSE_TENSOR = Container(values_of, sparse_like, stored_indices)
_SPCONV = Container(lambda x: x.features, lambda x, y: x.replace_feature(y), lambda x: x.indices)
_registered = {
    SparseCOO: Container(lambda x: as_tensor(x.values), SPARSE_COO.replace, SPARSE_COO.sites)
}


def register_container(
    cls: type,
    features: Callable[[Any], Tensor],
    replace: Callable[[Any, Tensor], Any],
    sites: Callable[[Any], Any] | None = None,
) -> None:
    """Let the layers take and return another library's sparse tensor.

    Parameters
    ----------
    cls : type
        The container's class. Its subclasses are registered with it.
    features : callable
        `features(x)` gives the container's [N, C] tensor.
    replace : callable
        `replace(x, features)` gives a new container around other features, on the same sites.
    sites : callable, optional
        `sites(x)` gives the coordinates. With it, a residual on other sites is refused.

    Returns
    -------
    None

    Examples
    --------
    >>> from collections import namedtuple
    >>> from sparsebn.torch import BatchNorm
    >>> Voxels = namedtuple("Voxels", ["coords", "feats"])
    >>> register_container(Voxels, lambda x: x.feats, lambda x, y: Voxels(x.coords, y))
    >>> BatchNorm(4)(Voxels(torch.arange(9), torch.randn(9, 4))).feats.shape
    torch.Size([9, 4])
    """
    if not isinstance(cls, type):
        raise TypeError(f"cls must be a class, not {cls!r}")
    for role, function in (("features", features), ("replace", replace), ("sites", sites)):
        if not (callable(function) or (role == "sites" and function is None)):
            raise TypeError(f"{role} must be a function, not {function!r}")
    _registered[cls] = Container(features, replace, sites)  # type: ignore[index]


def unwrap(input: Any, residual: Any = None) -> tuple[Container, Tensor, Tensor | None]:
    """The input's container and its features, and the residual's."""
    container = container_of(input, "input")
    if residual is not None:
        theirs = container_of(residual, "residual")
        residual = container.features_beside(input, residual, theirs, "residual")
    return container, input if container is BARE else container.features(input), residual


def container_of(x: Any, role: str) -> Container:
    if type(x) is Tensor and x.layout is torch.strided:
        return BARE
    for cls in type(x).__mro__:
        if cls in _registered:
            return _registered[cls]
        if cls.__name__ == "SparseConvTensor":  # By name, since importing spconv takes seconds.
            return _SPCONV
    if isinstance(x, Tensor) and x.layout in (torch.strided, torch.sparse_coo):
        return _SPARSE_TENSOR if x.is_sparse else BARE
    if isinstance(x, torch.fx.Proxy):
        raise TypeError(
            "torch.fx cannot trace sparsebn's layers: call sparsebn.torch.revert(model) first"
        )
    kind = f"a tensor with layout {x.layout}" if isinstance(x, Tensor) else type(x).__name__
    raise TypeError(
        f"{role} must be a tensor or a known container, not {kind}: see register_container"
    )
