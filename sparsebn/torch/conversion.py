"""Converts a model's batch norm layers in place."""

from functools import cache
from typing import Any, TypeVar

from torch import nn

from sparsebn.torch.layers import BatchNorm, SyncBatchNorm, keep_synchronized

Model = TypeVar("Model", bound=nn.Module)

_SYNCHRONIZABLE = (BatchNorm, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


def convert(model: Model, sync: bool = False, process_group: Any = None) -> Model:
    """Swap every plain `BatchNorm1d` and `SyncBatchNorm` for ours, and return the model.

    With `sync`, 1d, 2d and 3d layers all become synchronized over `process_group`. Each layer
    stays the same object, with its parameters, mode, hooks and state keys. Layers with their own
    `forward` are left alone, and so are activations.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    for module in model.modules():
        if _is_plain(module, nn.SyncBatchNorm):
            _become(module, SyncBatchNorm)
        elif sync and _is_plain(module, *_SYNCHRONIZABLE):
            _become(module, SyncBatchNorm)
            module.process_group = process_group
        elif _is_plain(module, nn.BatchNorm1d):
            _become(module, BatchNorm)
    for module in model.modules():
        keep_synchronized(module, "", module)
    return model


def _is_plain(module: nn.Module, *classes: type[nn.Module]) -> bool:
    if isinstance(module, SyncBatchNorm) or "forward" in vars(module):
        return False
    return any(isinstance(module, cls) and type(module).forward is cls.forward for cls in classes)


def _become(module: Any, ours: Any) -> None:
    original: Any = getattr(module, "_converted_from", type(module))
    is_stock = original in (*_SYNCHRONIZABLE, nn.SyncBatchNorm)
    module.__class__ = ours if is_stock else _blend(ours, original)
    module.widen_running_statistics()


@cache
def _blend(ours: Any, original: Any) -> Any:
    """Our forward for a user's subclass, which keeps all else that it overrides."""

    def reduce(self: Any, _protocol: int) -> tuple[Any, ...]:
        return _new_blend, (ours, original), self.__getstate__()

    members = {"_converted_from": original, "__reduce_ex__": reduce}
    return type(original.__name__, (ours, original), members)


def _new_blend(ours: Any, original: Any) -> Any:
    return object.__new__(_blend(ours, original))
