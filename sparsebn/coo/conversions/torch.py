"""PyTorch's sparse COO tensor, with a dense last axis for the channels."""

from typing import Any

import torch
from torch import Tensor

from sparsebn.backends.interface import Array
from sparsebn.backends.torch_arrays import as_tensor
from sparsebn.coo.casting import as_numpy
from sparsebn.torch_internals import assert_on_device, stored_indices, stored_values


def pack(indices: Array, values: Array, shape: tuple[int, ...]) -> Tensor:
    values = as_tensor(values)
    indices = as_tensor(indices).to(values.device, torch.int64)
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=False)


def unpack(tensor: Any) -> tuple[Array, Array, tuple[int, ...]]:
    if not (isinstance(tensor, Tensor) and tensor.is_sparse and tensor.dense_dim() == 1):
        raise TypeError(
            "expected tensor to be sparse COO with one dense axis, as from t.to_sparse(t.dim() - 1)"
        )
    return *lightest(stored_indices(tensor), values_of(tensor)), tuple(tensor.shape)


def lightest(indices: Tensor, values: Tensor) -> tuple[Array, Array]:
    """NumPy views, unless that would lose the device, the gradient or the dtype."""
    if not values.is_cpu or values.requires_grad or values.dtype is torch.bfloat16:
        return indices, values
    return as_numpy(indices), as_numpy(values)


def values_of(tensor: Tensor) -> Tensor:
    """The values in their stored order, with their gradient, coalesced or not."""
    if tensor.is_coalesced():
        return tensor.values()
    if not (tensor.requires_grad and torch.is_grad_enabled()):
        return stored_values(tensor)
    keys, *axes = stored_indices(tensor).unbind()
    for axis, size in zip(axes, tensor.shape[1:], strict=False):
        keys = axis.add(keys, alpha=size)
    require_all(
        keys.sort().values.diff() != 0,
        "PyTorch keeps one gradient for a repeated site: coalesce the tensor first",
    )
    return _StoredValues.apply(tensor)  # type: ignore[no-any-return, no-untyped-call]


def require_all(conditions: Tensor, message: str) -> None:
    """Refuse wrong input. A device checks in its own time, so that the host need not wait."""
    if not conditions.is_cpu or torch.compiler.is_compiling():
        assert_on_device(conditions.all(), message)
    elif not conditions.all():
        raise ValueError(message)


class _StoredValues(torch.autograd.Function):
    """`_values()` has no gradient, and `values()` only serves a coalesced tensor."""

    @staticmethod
    def forward(tensor: Tensor) -> Tensor:
        return stored_values(tensor).detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return sparse_like(ctx.saved_tensors[0], gradient)


def sparse_like(tensor: Tensor, values: Tensor) -> Tensor:
    return torch.sparse_coo_tensor(
        stored_indices(tensor),
        values,
        tensor.shape,
        is_coalesced=tensor.is_coalesced(),
        check_invariants=False,
    )
