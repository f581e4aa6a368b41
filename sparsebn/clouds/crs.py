"""Coordinate reference systems, held as text: WKT, or a code such as "EPSG:25832"."""

import re

from sparsebn.extras import require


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
