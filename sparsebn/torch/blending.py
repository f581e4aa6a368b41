"""Gives a module our forward by changing its class, so that it stays the same object."""

from functools import cache
from typing import Any

from torch import nn
from torch.nn.utils import parametrize


@cache
def blend(ours: Any, original: Any) -> Any:
    """A subclass of `original` with our forward, which keeps all else that it overrides."""

    def reduce(self: Any, _protocol: int) -> tuple[Any, ...]:
        return new_blend, (ours, original), self.__getstate__()

    members = {"__module__": __name__, "_converted_from": original, "__reduce_ex__": reduce}
    members["__init__"] = original.__init__
    return type(original.__name__, (ours, original), members)


def new_blend(ours: Any, original: Any) -> Any:
    """Pickles call this by name."""
    return object.__new__(blend(ours, original))


def class_of(module: nn.Module) -> Any:
    """The module's class, leaving aside the subclass that a parametrization adds."""
    return parametrize.type_before_parametrizations(module)


def original_of(module: nn.Module) -> Any:
    """The class that the module had before it was blended, or else its present one."""
    cls = class_of(module)
    return vars(cls).get("_converted_from", cls)


def become(module: nn.Module, cls: type) -> None:
    if parametrize.is_parametrized(module):  # Its own class holds the parametrized tensors.
        cls = type(f"Parametrized{cls.__name__}", (cls,), dict(vars(type(module))))
    module.__class__ = cls
