"""A scaler's arguments, checked against the first data that it is fitted on."""

from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple, Self

import numpy as np

from sparsebn.dtypes import checked_dtype, numpy_dtype, precision_of
from sparsebn.scaler.sources import CloudSource, Names, Source


class Channels(NamedTuple):
    """Which columns are scaled, and how they are found in later data."""

    features: list[Hashable]
    by: Hashable | None
    shared: list[list[int]]
    """Places among the features."""
    columns: list[Hashable]
    """All that the first data had. Those of a bare matrix are their positions."""
    named: bool
    ordered: bool
    """Whether a bare matrix of all the columns can stand for the data. A cloud has no such form."""

    @classmethod
    def of(cls, source: Source, features: Any, by: Any, shared: Any) -> Self:
        if by is not None:
            by = _checked_name(by, "by")
            source.require([by], "by's column")
        if features is None:
            features = [name for name in source.default_features() if name != by]
            if not features:
                raise ValueError(
                    f"data has no measurement to scale among {list(source.keys)}: pass features"
                )
        features = _checked_names(features, "features")
        if by in features:
            raise ValueError(f"by is {by!r}, which makes the groups and cannot be among features")
        named, ordered = source.names is not None, not isinstance(source, CloudSource)
        return cls(features, by, _shared_places(shared, features), [*source.keys], named, ordered)

    def find_in(self, source: Source) -> None:
        """Give a source without names the fitted ones, and refuse one that lacks any."""
        if source.names is None or not (self.named or set(source.keys) == set(self.columns)):
            source.rename(self._names_by_position(source))
        source.require(self.features, "the features")
        source.require([] if self.by is None else [self.by], "by's column")

    def _names_by_position(self, source: Source) -> Names:
        if isinstance(source, CloudSource) and not self.named:
            raise ValueError(
                "this Scaler was fitted on a matrix, so it cannot tell which of data's "
                "fields is which: pass a matrix, or fit it on data with names"
            )
        orders = [self.columns] * self.ordered + [self.features] * self.named
        fitting = [order for order in orders if len(order) == source.width]
        if not fitting:
            raise ValueError(  # In the words that scikit-learn's checks look for.
                f"data does not fit: X has {source.width} features, but Scaler is expecting "
                f"{len(orders[0])} features as input"
            )
        if fitting[0] != fitting[-1]:
            raise ValueError(
                f"data has no names, and its columns could be {fitting[0]} or {fitting[1]}: "
                "pass a DataFrame"
            )
        return fitting[0]


def result_dtype(dtype: Any) -> np.dtype[Any] | None:
    return None if dtype is None else numpy_dtype(precision_of(checked_dtype(dtype), "dtype").name)


def _checked_name(name: Any, role: str) -> Hashable:
    name = name.item() if isinstance(name, np.generic) else name
    if isinstance(name, bool) or not isinstance(name, str | int):
        raise TypeError(f"{role} must name a column by a str or an int, not by {name!r:.60}")
    return name


def _checked_names(names: Any, role: str) -> list[Hashable]:
    if isinstance(names, set | frozenset) and role == "features":
        raise TypeError("features must be in an order: pass a list, not a set")
    listed = [_checked_name(name, role) for name in (names if _is_several(names) else [names])]
    if not listed or len(set(listed)) < len(listed):
        raise ValueError(f"{role} is {listed}, but must name one column or more, each once")
    return listed


def _shared_places(shared: Any, features: list[Hashable]) -> list[list[int]]:
    if shared is not None and not _is_several(shared):
        raise TypeError(f"shared is {shared!r:.60}, but must be like [('x', 'y', 'z')]")
    sets = [] if shared is None else list(shared)
    if sets and not any(map(_is_several, sets)):  # One set, without a list around it.
        sets = [sets]
    sets = [_checked_names(names, "shared") for names in sets]
    members = [name for names in sets for name in names]
    if len(set(members)) < len(members) or not set(members) <= set(features):
        raise ValueError(f"shared is {sets}, but must name some of {features}, each once")
    return [[features.index(name) for name in names] for names in sets]


def _is_several(names: Any) -> bool:
    is_scalar = isinstance(names, str | bytes) or getattr(names, "ndim", 1) == 0
    return isinstance(names, Iterable) and not is_scalar
