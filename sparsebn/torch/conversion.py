"""Swaps a model's batch-norm layers for ours, and back, in place."""

from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from sparsebn.core.arguments import checked_flag
from sparsebn.torch import layers, spconv
from sparsebn.torch.base import RUNNING, Layer
from sparsebn.torch.blending import become, blend, class_of, new_blend, original_of
from sparsebn.torch.containers import unwrap
from sparsebn.torch.fusion import Fusing, has_pair
from sparsebn.torch.layers import SyncBatchNorm, Synchronized

Model = TypeVar("Model", bound=nn.Module)

_OURS: dict[type, tuple[Any, Any]] = {
    nn.BatchNorm1d: (layers.BatchNorm, layers.SyncBatchNorm1d),
    nn.BatchNorm2d: (layers.BatchNorm2d, layers.SyncBatchNorm2d),
    nn.BatchNorm3d: (layers.BatchNorm3d, layers.SyncBatchNorm3d),
    nn.SyncBatchNorm: (SyncBatchNorm, SyncBatchNorm),
}
"""For each stock class, our plain one and our synchronized one."""

_LAZY = nn.LazyBatchNorm1d, nn.LazyBatchNorm2d, nn.LazyBatchNorm3d


def convert(model: Model, sync: bool = False, process_group: Any = None) -> Model:
    """Swap every plain batch norm in a model for ours, and fuse the activations after them.

    `BatchNorm1d`, `2d`, `3d`, their lazy forms and `SyncBatchNorm` are converted, at any depth.
    Each layer stays the same object, with its parameters, mode, hooks and state keys. A layer with
    its own `forward` is left alone.

    Where a ReLU, LeakyReLU, GELU or SiLU follows a norm in an `nn.Sequential` or spconv's
    `SparseSequential`, the sequence runs the two as one call, unless either has a hook.

    Parameters
    ----------
    model : nn.Module
        It is changed in place.
    sync : bool
        Whether the layers take their statistics over the rows of all processes.
    process_group : ProcessGroup, optional
        The processes for the layers that `sync` makes synchronized. By default, all of them.

    Returns
    -------
    nn.Module
        `model` itself.

    Examples
    --------
    >>> model = convert(nn.Sequential(nn.Linear(4, 32), nn.BatchNorm1d(32), nn.ReLU()))
    >>> type(model[1])
    <class 'sparsebn.torch.layers.BatchNorm'>
    """
    modules, sync = modules_of(model), checked_flag(sync, "sync")
    for module in modules:
        if isinstance(module, Synchronized) or not is_plain(module):
            continue
        if sync and not isinstance(module, nn.SyncBatchNorm):
            module.process_group = process_group
        become(module, _converted(_stock_class(module), sync))
        module.to()  # Widens 16-bit running statistics.
    for module in modules:
        refit_sequence(module)
    if spconv.is_synchronized(model) and not spconv.takes_sparse_tensors(model):
        spconv.expect_sequences()
    return model


def revert(model: Model) -> Model:
    """Undo `convert`, for tools that know only PyTorch's classes, such as scripting and fx.

    Layers that were built as ours become PyTorch's too, and then take neither a container nor a
    `residual` or `activation`. Running statistics go back to the dtype of the layer's weight.

    Parameters
    ----------
    model : nn.Module
        It is changed in place.

    Returns
    -------
    nn.Module
        `model` itself.

    Raises
    ------
    ValueError
        If the running statistics of a float16 layer do not fit in float16. Nothing is changed.

    Examples
    --------
    >>> type(revert(convert(nn.BatchNorm1d(32))))
    <class 'torch.nn.modules.batchnorm.BatchNorm1d'>
    """
    modules = modules_of(model)
    narrowed = {
        layer: _narrowed_statistics(layer, name or "model")
        for name, layer in model.named_modules()
        if isinstance(layer, Layer) and not issubclass(_stock_class(layer), Layer)
    }
    for layer, statistics in narrowed.items():
        become(layer, _stock_class(layer))
        if not isinstance(layer, nn.SyncBatchNorm):
            vars(layer).pop("process_group", None)
        for name, buffer in statistics.items():
            setattr(layer, name, buffer)
    for module in modules:
        refit_sequence(module)
    return model


def modules_of(model: nn.Module) -> list[Any]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    return list(model.modules())


def is_plain(module: nn.Module) -> bool:
    """Whether the module is a batch norm with PyTorch's forward, or ours."""
    forwards = nn.BatchNorm1d.forward, nn.SyncBatchNorm.forward, Layer.forward
    return (
        isinstance(module, (*_OURS, *_LAZY))
        and type(module).forward in forwards
        and "forward" not in vars(module)
    )


def refit_sequence(module: nn.Module) -> None:
    """Give a sequence our forward if its modules call for that, and its own if they do not."""
    if getattr(vars(module).get("forward"), "func", None) is spconv._call_every_module:
        del module.forward  # It comes from a pickle of version 0.1.
    if isinstance(module, Fusing | spconv.SparseFusing):
        become(module, original_of(module))
    if type(module).forward is nn.Sequential.forward and has_pair(module):
        become(module, blend(Fusing, class_of(module)))
    elif spconv.is_spconv_sequence(module) and (has_pair(module) or spconv.is_synchronized(module)):
        become(module, blend(spconv.SparseFusing, class_of(module)))


class Lazy(Layer):
    """Our forward for a layer that learns its size from its first input."""

    @property
    def cls_to_become(self) -> Any:
        final = original_of(self).cls_to_become
        return final and _converted(final, self.synchronized)

    def initialize_parameters(self, input: Any, *_: Any, **__: Any) -> None:
        super().initialize_parameters(unwrap(input)[1])  # type: ignore[misc]
        self._moved({})


class LazySynchronized(Lazy, Synchronized):
    pass


def _converted(original: Any, sync: bool) -> Any:
    if original in _OURS:
        return _OURS[original][sync]
    if issubclass(original, _LAZY):
        return blend(LazySynchronized if sync else Lazy, original)
    if sync or issubclass(original, nn.SyncBatchNorm):
        return blend(Synchronized, original)
    ours = next(ours for stock, (ours, _) in _OURS.items() if issubclass(original, stock))
    return original if issubclass(original, Layer) else blend(ours, original)


def _stock_class(layer: nn.Module) -> Any:
    """The class that the layer has without us. A user's subclass of ours has no other."""
    original = original_of(layer)
    return vars(original).get("stock", original)


def _narrowed_statistics(layer: Layer, name: str) -> dict[str, torch.Tensor]:
    """PyTorch's layer needs its running statistics in the dtype of its weight."""
    if layer.weight is None or layer.running_var is None or isinstance(layer, LazyModuleMixin):
        return {}
    wide = {key: getattr(layer, key) for key in RUNNING}
    narrow = {key: buffer.to(layer.weight.dtype) for key, buffer in wide.items()}
    for key, buffer in narrow.items():
        if (
            buffer is not wide[key]
            and not buffer.is_meta
            and (buffer.isinf() > wide[key].isinf()).any()
        ):
            raise ValueError(
                f"the {key} of {name} is too large for {buffer.dtype}, in which PyTorch's layer "
                "would keep it: call model.float() first"
            )
    return narrow


def _new_blend(ours: type, original: type) -> Any:
    """Version 0.1 pickled a converted subclass as a call to this."""
    return new_blend(Synchronized if ours is SyncBatchNorm else ours, original)
