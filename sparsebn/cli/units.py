"""Whether two tiles mean the same by a field: its other names, and the range of its values."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from sparsebn.clouds.cloud import PointCloud
from sparsebn.clouds.fields import COLOURS, Column, holds_numbers

_SPELLINGS = {
    **{f"n{axis}": f"normal{axis}" for axis in "xyz"},
    **{spelling: colour for colour in COLOURS for spelling in (colour[0], f"diffuse{colour}")},
    "nearinfrared": "nir",
}
# These are the same quantity only in the same unit.
_SYNONYMS = {"scananglerank": "scanangle", "reflectance": "intensity", "remission": "intensity"}
_DEGREES_IN = {"degrees": 1.0, "steps of 0.006 degrees": 0.006}

_FULL_SCALES = (1, 255)
# A tile that stays within a full scale cannot be like one whose mean is this many times as high.
_FAR_ABOVE = 4


def unit_of(name: str, column: Column) -> str:
    """Empty where the name and the values do not tell."""
    if _spelling(name) == "scananglerank":
        return "degrees"
    if name == "scan_angle" and column.dtype == np.int16:  # As LAS 1.4 stores it.
        return "steps of 0.006 degrees"
    is_float_intensity = _quantity(name) == "intensity" and column.dtype.kind == "f"
    return "fraction" if is_float_intensity and not ((column < 0) | (column > 1)).any() else ""


def stand_ins(cloud: PointCloud, units: Mapping[str, str]) -> dict[str, tuple[str, float]]:
    """For the features that a cloud has under another name: that name, and the unit's factor."""
    found = {}
    for feature in (feature for feature in units if feature not in cloud):
        for name, column in cloud.fields.items():
            if name in units or _quantity(name) != _quantity(feature) or not holds_numbers(column):
                continue
            wanted, given = units[feature], unit_of(name, column)
            if wanted in _DEGREES_IN and given in _DEGREES_IN:
                found[feature] = name, _DEGREES_IN[given] / _DEGREES_IN[wanted]
            elif _spelling(name) == _spelling(feature) or wanted == given != "":
                found[feature] = name, 1.0
    return found


class Level(NamedTuple):
    """How high a field's values are in one source."""

    source: str
    mean: float
    peak: float


def is_colour(name: str) -> bool:
    return _quantity(name) in (*COLOURS, "nir")


def has_full_scale(name: str, asked_for: bool) -> bool:
    """A dark tile may look like another scale of intensity, so naming the field overrules that."""
    return is_colour(name) or (_quantity(name) == "intensity" and not asked_for)


def level_of(source: str, column: Column) -> Level | None:
    """None if it has no positive values and is not all zero either: that shows no scale."""
    values = column[~np.isnan(column)] if column.dtype.kind == "f" else column
    if (peak := float(values.max(initial=0))) == 0 and (len(values) == 0 or values.any()):
        return None
    return Level(source, float(values.mean(dtype=np.float64)), peak)


def conflict_among(levels: list[Level]) -> str | None:
    """As between 8-bit colour and 16-bit colour."""
    low, high = min(levels, key=lambda at: at.peak), max(levels, key=lambda at: at.mean)
    if not any(low.peak <= scale < high.mean / _FAR_ABOVE for scale in _FULL_SCALES):
        return None
    return (
        f"on different scales: it ends at {low.peak:g} in {low.source}, "
        f"but averages {high.mean:g} in {high.source}"
    )


def _spelling(name: str) -> str:
    bare = re.sub(r"^scalar_|[\W_]", "", name.casefold())
    return _SPELLINGS.get(bare, bare)


def _quantity(name: str) -> str:
    return _SYNONYMS.get(_spelling(name), _spelling(name))
