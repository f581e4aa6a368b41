"""spconv's `SparseConvTensor`: int32 indices [nnz, 1 + D], batch first."""

from typing import Any

import torch

from sparsebn.backends.interface import Array
from sparsebn.backends.torch_arrays import as_tensor
from sparsebn.coo.conversions.torch import lightest


def pack(indices: Array, values: Array, shape: tuple[int, ...], rulebooks: dict[Any, Any]) -> Any:
    from spconv.pytorch import SparseConvTensor

    if len(shape) < 3 or max(shape[:-1]) >= 2**31:
        raise ValueError(
            f"spconv needs a batch axis and a grid within int32, not the shape {shape}"
        )
    features = as_tensor(values)
    coords = as_tensor(indices).T.to(features.device, torch.int32).contiguous()
    return SparseConvTensor(features, coords, list(shape[1:-1]), shape[0], indice_dict=rulebooks)


def unpack(tensor: Any) -> tuple[Array, Array, tuple[int, ...]]:
    if not hasattr(tensor, "indice_dict"):
        raise TypeError(f"tensor must be spconv's SparseConvTensor, not {type(tensor).__name__}")
    shape = (tensor.batch_size, *tensor.spatial_shape, tensor.features.shape[1])
    return *lightest(tensor.indices.T, tensor.features), shape
