"""The one way in which features are taken out of a container, and new ones put back."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

from sparsebn.backends import is_tensor
from sparsebn.coo.tensor import SparseCOO, on_sites_of, same_indices


class Container(NamedTuple):
    features: Callable[[Any], Any]
    replace: Callable[[Any, Any], Any]
    """A new container around other features, on the same sites."""
    sites: Callable[[Any], Any] | None

    def features_beside(self, x: Any, other: Any, theirs: "Container", role: str) -> Any:
        """Those of an operand, which must be on the sites of `x` if both have any."""
        if theirs is not BARE and self is not BARE:
            if theirs is not self:
                raise TypeError(f"{role} must be an array or a {type(x).__name__}, as x is")
            if self.sites:
                _require_same_sites(self.sites(x), self.sites(other), role)
        return theirs.features(other)


def _require_same_sites(first: Any, second: Any, role: str) -> None:
    if first is second:
        return
    message = f"{role} is on other sites than x, or has them in another order"
    tensors = is_tensor(first) and is_tensor(second)
    if tensors and (first.shape, first.device) == (second.shape, second.device):
        from sparsebn.coo.conversions.torch import require_all

        require_all(first == second, message)
    elif not same_indices(first, second):
        raise ValueError(message)


BARE = Container(lambda x: x, lambda x, features: features, None)
SPARSE_COO = Container(attrgetter("values"), on_sites_of, attrgetter("indices"))


def container_of(x: Any) -> Container:
    return SPARSE_COO if isinstance(x, SparseCOO) else BARE


def values_beside(x: Any, other: Any, role: str) -> Any:
    """The values of an operand of `x`. It may be sparse only if `x` is."""
    if not isinstance(x, SparseCOO) or other is None:
        return other
    return SPARSE_COO.features_beside(x, other, container_of(other), role)


def values_in(x: Any) -> Any:
    return container_of(x).features(x)


def names_in(x: Any) -> tuple[str, ...] | None:
    """The channel names of a sparse tensor or a DataFrame."""
    if isinstance(x, SparseCOO):
        return x.channel_names
    columns = tuple(getattr(x, "columns", ()))
    return columns if columns and all(isinstance(name, str) for name in columns) else None


def common_names(
    known: tuple[str, ...] | None, given: tuple[str, ...] | None
) -> tuple[str, ...] | None:
    """Statistics are for the `known` channels. Channels without names are taken to be those."""
    if known and given and known != given:
        raise ValueError(
            f"the statistics are for the channels {list(known)}, but x has {list(given)}: "
            "select the same features in the same order"
        )
    return known or given
