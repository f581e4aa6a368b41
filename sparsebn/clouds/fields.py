"""Tells measurements from labels, identifiers and time, by a field's name and its values."""

import re
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sparsebn.dtypes import is_real

Column = NDArray[Any]

AXES = ("x", "y", "z")
COLOURS = ("red", "green", "blue")

# Each is searched for in a name's words, in lower case with a space between them.
_TIME = re.compile(
    r"\btime|(time|stamp|zeit)s?\b|\b(date|epoch|utc|(nano|n|u|m)?sec(ond)?s?|[st]ow|julian)\b"
    r"|^(t( ?[num]?s)?|gps ?(t|week))$"
)
_LABEL = re.compile(
    r"\b(class|label|semantic|instance|segment|categor|pred(ict|\b)"
    r"|(gt|cls|([fou]|object|point|tree)?id)\b)"
)
_CODE = re.compile(
    r"\b(flags?|index|idx|is|has|mask|type|code|bin|group|cluster|num(ber)?|no|ring|user data)\b"
)
_MEASUREMENT = re.compile(
    r"\b(intensity|reflect(ance|ivity)|remission|amplitude|signal|ambient|deviation|width"
    r"|red|green|blue|colou?rs?|gr[ae]y|nir|ir|infrared|normals?|curvature|density|temperature"
    r"|range|distance|depth|height|hag|elevation|altitude|angle|azimuth|velocity|speed|rcs)\b"
    r"|^(n ?[xyz]|[xyzrgbi])$"
)
_FIRST_LOOK = 256


def as_column(values: ArrayLike) -> Column:
    """An array in which masked values are missing: NaN among numbers, and None otherwise."""
    column = np.asarray(values)
    if not (isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values)):
        return column
    missing = np.array(np.nan, np.float16) if column.dtype.kind in "biuf" else np.array(None)
    return np.where(values.mask, missing, column)


def reason_left_out(name: str, column: Column) -> str | None:
    """Why a field is no default feature, or None if it is one."""
    if name in AXES:
        return None
    if column.dtype.kind in "mM" or names_a_time(name):
        return "time"
    if not holds_numbers(column):
        return "text"
    if names_a_label(name) or column.dtype == bool:
        return "a label or identifier"
    if column.dtype.kind == "f" and not np.isfinite(column).all():
        if np.isnan(column).all():
            return "no values"
        if np.isinf(column).any():
            return "infinite values"
    return "whole numbers, not named as a measurement" if is_label(name, column) else None


def is_label(name: str, column: Column) -> bool:
    """Whether a mean would be meaningless: that of class 2 and class 6 is not class 4."""
    return not (names_a_measurement(name) or names_a_time(name)) and is_whole(column)


def names_a_label(name: str) -> bool:
    return _LABEL.search(_words(name)) is not None


def names_a_code(name: str) -> bool:
    """A label, or what is one if its values are whole, as `return_number` and `type` are."""
    return names_a_label(name) or _CODE.search(_words(name)) is not None


def names_a_time(name: str) -> bool:
    return _TIME.search(_words(name)) is not None


def names_a_measurement(name: str) -> bool:
    return _MEASUREMENT.search(_words(name)) is not None and not names_a_code(name)


def holds_numbers(column: Column) -> bool:
    return column.dtype.kind == "b" or is_real(column.dtype)


def is_whole(column: Column) -> bool:
    """Whether it holds whole numbers, in whatever dtype. Missing values do not count."""
    if column.dtype.kind != "f":
        return column.dtype.kind in "biu"
    with np.errstate(invalid="ignore"):
        return not any((np.floor(part) < part).any() for part in (column[:_FIRST_LOOK], column))


@lru_cache(maxsize=1024)
def _words(name: str) -> str:
    """Such as "tree id" for `scalar_treeID`. Units in brackets are dropped."""
    bare = re.sub(r"^scalar_|[(\[][^()\[\]]*[)\]]", "", name)
    return " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", bare)).lower()
