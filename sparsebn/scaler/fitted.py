"""All that a scaler has learnt from its data."""

from collections.abc import Hashable
from typing import Any, NamedTuple, Self

import numpy as np

from sparsebn.backends.tables import COUNT, VARIANCE
from sparsebn.scaler.groups import ONE_GROUP, Groups, groups_of
from sparsebn.scaler.settings import Channels
from sparsebn.scaler.sources import Source
from sparsebn.scaler.statistics import MAXIMUM, MINIMUM, MISSING, ROWS, Statistics


class Fitted(NamedTuple):
    channels: Channels
    statistics: Statistics
    itemsizes: list[int]
    """For each feature, that of the widest floats that it came in."""

    @classmethod
    def empty(cls, channels: Channels) -> Self:
        count = len(channels.features)
        return cls(channels, Statistics([], np.zeros((ROWS, 0, count))), [0] * count)

    def groups_in(self, source: Source) -> Groups:
        """Also checks that the source has every column that is needed."""
        self.channels.find_in(source)
        by = self.channels.by
        return ONE_GROUP if by is None else groups_of(source.column(by), by)

    def after(self, source: Source, groups: Groups) -> Self:
        """With the source's rows added."""
        features = self.channels.features
        statistics = Statistics.of(source.blocks(features), groups)
        if len({isinstance(label, str) for label in (*self.labels[:1], *groups.labels[:1])}) > 1:
            raise TypeError(f"by={self.channels.by!r} holds text in some tiles, numbers in others")
        table = (statistics := self.statistics.merged(statistics)).table
        infinite = (table[MINIMUM] == -np.inf) | (table[MAXIMUM] == np.inf)
        if (unfit := (infinite | ~np.isfinite(table[VARIANCE])).any(axis=0)).any():
            names = [features[place] for place in np.flatnonzero(unfit)]
            raise ValueError(
                f"data holds infinity, or numbers too large to square, in {names}: "
                "make them NaN if they stand for missing values"
            )
        itemsizes = [dtype.itemsize for dtype in source.float_dtypes(features)]
        return type(self)(self.channels, statistics, [*map(max, self.itemsizes, itemsizes)])

    @property
    def labels(self) -> list[Hashable]:
        return self.statistics.labels

    @property
    def has_rows(self) -> bool:
        return bool(self.statistics.table[[COUNT, MISSING]].any())

    def places_of(self, labels: list[Hashable]) -> list[int]:
        places = {label: place for place, label in enumerate(self.labels)}
        if unseen := [label for label in labels if label not in places]:
            raise ValueError(
                f"data has the groups {unseen!r:.200} in by={self.channels.by!r}, but this Scaler "
                f"has seen only {self.labels!r:.200}: partial_fit adds them"
            )
        return [places[label] for label in labels]

    def restored_dtype(self, channels: slice, given: np.dtype[Any]) -> np.dtype[Any]:
        """A scaled map coordinate fits float16, but the coordinate itself does not."""
        itemsize = max(self.itemsizes[channels])
        return given if given.itemsize >= itemsize else np.dtype(f"f{itemsize}")
