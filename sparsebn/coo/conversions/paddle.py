"""Paddle's sparse COO tensor. Its caches live in C++, and cannot be carried either way."""

from typing import Any

import numpy as np
import paddle

from sparsebn.backends.interface import Array
from sparsebn.dtypes import dtype_name, numpy_dtype


def pack(indices: Array, values: Array, shape: tuple[int, ...]) -> Any:
    if dtype_name(values.dtype) == "bfloat16":
        raise TypeError(
            "Paddle has no sparse bfloat16 tensor: cast first, with x.astype('float32')"
        )
    # The public constructor fails on a tensor with no rows.
    tensors = (paddle.to_tensor(np.ascontiguousarray(array)) for array in (values, indices))
    return paddle._C_ops.sparse_sparse_coo_tensor(*tensors, list(shape))


def unpack(tensor: Any) -> tuple[Array, Array, tuple[int, ...]]:
    if not (isinstance(tensor, paddle.Tensor) and tensor.is_sparse_coo()):
        raise TypeError(f"expected tensor to be Paddle's sparse COO, not {type(tensor).__name__}")
    if not tensor.stop_gradient and paddle.is_grad_enabled():
        raise ValueError(
            "tensor needs a gradient, which a copy would cut off: use sparsebn.paddle.BatchNorm in "
            "a model, or call this under paddle.no_grad()"
        )
    values = tensor.values().numpy()
    if tensor.dtype == paddle.bfloat16:  # It arrives as uint16.
        values = values.view(numpy_dtype("bfloat16"))
    return tensor.indices().numpy(), values, tuple(tensor.shape)
