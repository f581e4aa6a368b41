"""The functional form, and the choice of route for each call."""

from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from sparsebn.backends import tensor_backend
from sparsebn.core import activation_of
from sparsebn.torch import eager, fallback, operators
from sparsebn.torch.containers import container_of
from sparsebn.torch.eager import Call
from sparsebn.torch_internals import dispatch_modes, is_exporting, is_transformed


def batch_norm(
    input: Any,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    residual: Any = None,
    activation: str | None = None,
) -> Any:
    """`activation(torch.nn.functional.batch_norm(...) + residual)`, in the input's container.

    In training, `running = (1 - momentum) * running + momentum * batch`, in place.
    """
    call = Call(running_mean, running_var, training, momentum, eps, activation_of(activation))
    return run(input, weight, bias, residual, call, ranks=None)


def run(input: Any, weight: Any, bias: Any, residual: Any, call: Call, ranks: range | None) -> Any:
    """Unwrap, normalize and rewrap. `ranks` are those that a layer accepts."""
    container = container_of(input)
    x = container.features(input)
    if residual is not None:
        residual = container.features_beside(input, residual, container_of(residual), "residual")
    if ranks is not None and x.dim() not in ranks:
        expected = " or ".join(f"{rank}D" for rank in ranks)
        raise ValueError(f"expected {expected} input (got {x.dim()}D input)")

    if torch.compiler.is_compiling():
        ours = x.device.type in _COMPILED_DEVICES and not is_exporting()
        y = (operators if ours else fallback).batch_norm(x, weight, bias, residual, call)
    elif type(x) not in _PLAIN_TENSORS or tensor_backend(x.device) is None or is_transformed():
        y = fallback.batch_norm(x, weight, bias, residual, call)
    elif dispatch_modes():  # A mode that watches operators must see this one.
        y = operators.batch_norm(x, weight, bias, residual, call)
    else:
        y = eager.forward(x, weight, bias, residual, call)[0]
    return container.replace(input, y)


_PLAIN_TENSORS = (Tensor, torch.nn.Parameter)
_COMPILED_DEVICES = ("cpu", "cuda") if find_spec("triton") else ("cpu",)
