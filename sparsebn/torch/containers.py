"""Takes features out of whatever holds them, and puts new ones back."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsebn.backends.torch_arrays import as_tensor
from sparsebn.coo import SparseCOO
from sparsebn.coo.containers import BARE, SPARSE_COO, Container
from sparsebn.coo.conversions.torch import sparse_like, values_of

_SPARSE_TENSOR = Container(values_of, sparse_like, lambda x: x._indices())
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
    """Let the layers take and return `cls` and its subclasses.

    `features(x)` gives the [N, C] tensor, and `replace(x, features)` a new container around other
    features. `sites(x)` gives the coordinates, so that a residual on other sites is refused.
    """
    if not isinstance(cls, type) or not callable(features) or not callable(replace):
        raise TypeError("register_container takes a class, then two functions")
    _registered[cls] = Container(features, replace, sites)  # type: ignore[index]


def container_of(x: Any) -> Container:
    if type(x) is Tensor and x.layout is torch.strided:
        return BARE
    for cls in type(x).__mro__:
        if cls in _registered:
            return _registered[cls]
        if cls.__name__ == "SparseConvTensor":  # By name, since importing spconv takes seconds.
            return _SPCONV
    if isinstance(x, Tensor) and x.layout in (torch.strided, torch.sparse_coo):
        return _SPARSE_TENSOR if x.is_sparse else BARE
    kind = f"a tensor with layout {x.layout}" if isinstance(x, Tensor) else type(x).__name__
    raise TypeError(f"expected a tensor or a known container, not {kind}: see register_container")
