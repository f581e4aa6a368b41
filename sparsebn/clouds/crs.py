"""Coordinate reference systems, held as text: WKT, or a code such as "EPSG:25832"."""

import re
from math import dist
from typing import Any

import numpy as np

from sparsebn.extras import require

_SAME_PLACE = 10.0


def checked_crs(crs: object) -> str | None:
    if hasattr(crs, "to_wkt"):
        return str(crs.to_wkt())
    if crs is not None and not isinstance(crs, str):
        raise TypeError(f"crs must be WKT or a code such as 'EPSG:25832', not {type(crs).__name__}")
    return crs or None


def as_wkt(crs: str) -> str:
    if "[" in crs:
        return crs
    pyproj = require("pyproj", "io")
    try:
        system = pyproj.CRS(crs)
    except pyproj.exceptions.CRSError as error:
        raise ValueError(f"crs is {crs!r}, which is neither WKT nor a known code") from error
    try:  # LAS asks for the first version of WKT, which cannot express every system.
        return str(system.to_wkt("WKT1_GDAL") or system.to_wkt())
    except pyproj.exceptions.CRSError:
        return str(system.to_wkt())


def is_geographic(crs: str) -> bool:
    """Whether x and y are longitude and latitude."""
    wkt = as_wkt(crs).upper()
    angular = re.search(r"\bGEOGC(R?S)\s*\[|\bCS\s*\[\s*ELLIPSOIDAL", wkt)
    return angular is not None and not re.search(r"\bPROJC(R?S)\s*\[", wkt)


def name_of(crs: str) -> str:
    """The name that WKT starts with, or a code as it is."""
    return named[1] if (named := re.search(r'"(.+?)"', crs)) else crs


def differences(first: str, second: str, x: float, y: float) -> set[str]:
    """What two systems disagree in at a point of the first: "place", "units", both or neither.

    One system has many spellings, so this asks where the point would move. A change of datum
    moves it a little, and another zone a long way. Local and unknown systems do not disagree.
    """
    pyproj = require("pyproj", "io")
    try:
        systems = pyproj.CRS(first), pyproj.CRS(second)
        moved = pyproj.Transformer.from_crs(*systems, always_xy=True).transform(x, y)
    except pyproj.exceptions.ProjError:
        return set()
    same_units = np.allclose(_units(systems[0]), _units(systems[1]), rtol=1e-4)
    agree = {"place": dist(moved, (x, y)) < _SAME_PLACE, "units": same_units}
    return {what for what, same in agree.items() if not same}


def _units(system: Any) -> tuple[float, float]:
    """In plan and in height. Where the height's is not given, it is the plan's, or metres."""
    plan, _, *height = (axis.unit_conversion_factor for axis in system.axis_info)
    return plan, height[0] if height else 1.0 if system.is_geographic else plan
