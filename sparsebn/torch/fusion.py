"""Runs a norm and the activation after it as one call, wherever nothing could tell.

The modules are looked at on every call, since a hook may be added or a module swapped at any time.
"""

from collections.abc import Iterable
from itertools import pairwise
from typing import Any

from torch import nn

from sparsebn.backends.interface import Activation
from sparsebn.torch.activations import activation_in
from sparsebn.torch.base import Layer, Unscriptable, run_layer
from sparsebn.torch_internals import children_of, has_global_hooks, is_called_plainly


class Fusing(Unscriptable, nn.Module):
    """The forward that `convert` gives an `nn.Sequential`."""

    def forward(self, input: Any) -> Any:
        return run_modules(children_of(self).values(), input)


def run_modules(modules: Iterable[nn.Module], features: Any, stock: bool = False) -> Any:
    """Call the modules in turn. With `stock`, a plain `nn.BatchNorm1d` runs on our kernels too."""
    norm = None  # One that waits to see what follows it.
    for module in modules:
        if norm is not None:
            activation = plain_activation(module)
            features, norm = _normalize(norm, features, activation), None
            if activation is not None:
                continue
        if is_plain_norm(module, stock):
            norm = module
        else:
            features = module(features)
    return features if norm is None else _normalize(norm, features, None)


def is_plain_norm(module: nn.Module, stock: bool = False) -> bool:
    """Whether the module is one of our norms, or `nn.BatchNorm1d`, and need not be called."""
    cls = type(module)
    return (
        (cls.forward is Layer.forward or (stock and cls is nn.BatchNorm1d))
        and cls.__call__ is nn.Module.__call__
        and is_called_plainly(module)
        and not has_global_hooks()
    )


def plain_activation(module: nn.Module) -> Activation | None:
    """The activation that a module computes, if it can be fused and need not be called."""
    activation = activation_in(module)
    return activation if activation is not None and is_called_plainly(module) else None


def has_pair(sequence: nn.Module) -> bool:
    """Whether an activation follows one of our norms."""
    pairs = pairwise(children_of(sequence).values())
    return any(isinstance(first, Layer) and activation_in(second) for first, second in pairs)


def _normalize(norm: Any, features: Any, activation: Activation | None) -> Any:
    if isinstance(norm, Layer):
        return norm.forward(features, None, activation)
    return run_layer(norm, features, None, activation)
