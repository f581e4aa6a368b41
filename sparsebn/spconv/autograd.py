"""The convolution's arithmetic as PyTorch functions.

A convolution is linear in its features and in its weight, so each of the two functions here has
the two as its derivatives, and derivatives of any order follow.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsebn.backends.cpu.memory import MIN_HUGE_BYTES, ask_for_huge_pages
from sparsebn.backends.torch_arrays import TorchArrays
from sparsebn.conv import products
from sparsebn.conv.finishing import Finish
from sparsebn.conv.pairing import Routes
from sparsebn.conv.weight_gradient import weight_gradient
from sparsebn.dtypes import numpy_dtype

_CPU = TorchArrays(torch.device("cpu"))


def convolve(routes: Routes, features: Tensor, taps: Tensor, bias: Tensor | None) -> Tensor:
    """`taps` is [taps, Cin, Cout], in the dtype of the sums, and so is the result."""
    if torch.is_grad_enabled():
        return _recorded_convolve(routes, features, taps, bias)
    return convolve_untracked(routes, features, taps, finish_of(taps, bias))


def convolve_untracked(routes: Routes, features: Tensor, taps: Tensor, finish: Finish) -> Tensor:
    if taps.stride(1) != 1 and taps.stride(2) != 1:
        taps = taps.contiguous()
    out = taps.new_empty(len(routes.target_rows), taps.shape[2])
    if out.nbytes >= MIN_HUGE_BYTES:
        ask_for_huge_pages(out.data_ptr(), out.nbytes)
    operands = _packed(features, taps), _CPU.adopt(taps, "weight"), finish, out
    products.convolve(routes, *operands, torch.get_num_threads())
    return out


def finish_of(taps: Tensor, bias: Tensor | None) -> Finish:
    # Not `bias.numpy()`, after which PyTorch could never resize or free its memory.
    offset: Any = None if bias is None else np.from_dlpack(_packed(bias, taps).detach())
    return Finish.plain(taps.shape[2], numpy_dtype(taps.dtype), offset)


def _correlate(routes: Routes, source: Tensor, target: Tensor, like: Tensor) -> Tensor:
    """The weight's gradient, in the memory layout of the weight, so that autograd need not copy."""
    if torch.is_grad_enabled():
        return _recorded_correlate(routes, source, target, like.detach())
    out = torch.empty_like(like)
    if out.stride(1) != 1 and out.stride(2) != 1:
        out = like.new_empty(like.shape)
    operands = _packed(source, like), _packed(target, like), out
    weight_gradient(routes, *operands, torch.get_num_threads())
    return out


def _packed(tensor: Tensor, like: Tensor) -> Any:
    if tensor.dtype is not like.dtype:
        tensor = tensor.to(like.dtype)
    return _CPU.adopt(tensor.contiguous(), "features")


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, routes: Routes, features: Tensor, taps: Tensor, bias: Tensor | None
    ) -> Tensor:
        ctx.routes = routes
        ctx.save_for_backward(features, taps)
        return convolve_untracked(routes, features, taps, finish_of(taps, bias))

    @staticmethod
    def backward(ctx: Any, y_grad: Tensor) -> tuple[Tensor | None, ...]:
        (features, taps), (_, for_features, for_taps, for_bias) = (
            ctx.saved_tensors,
            ctx.needs_input_grad,
        )
        y_grad = y_grad.contiguous()
        return (
            None,
            convolve(ctx.routes.reversed(), y_grad, taps.mT, None) if for_features else None,
            _correlate(ctx.routes, features, y_grad, taps) if for_taps else None,
            y_grad.sum(0) if for_bias else None,
        )


class _Correlate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, routes: Routes, source: Tensor, target: Tensor, like: Tensor) -> Tensor:
        ctx.routes = routes
        ctx.save_for_backward(source, target)
        return _correlate(routes, source, target, like)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        source, target = ctx.saved_tensors
        source_grad = convolve(ctx.routes.reversed(), target, grad.mT, None)
        return None, source_grad, convolve(ctx.routes, source, grad, None), None


_recorded_convolve: Callable[..., Tensor] = _Convolve.apply
_recorded_correlate: Callable[..., Tensor] = _Correlate.apply
