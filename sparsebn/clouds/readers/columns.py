"""Names for columns, whatever they were read from."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from sparsebn.clouds.cloud import PointCloud
from sparsebn.clouds.fields import AXES, COLOURS, Column, as_column, is_whole

Columns = dict[str, Column]

_ASK_FOR_NAMES = "name every column, as in columns=['id', 'x', 'y', 'z'] or --columns id,x,y,z"

# Of two columns that could be an axis, the one whose name comes first here is.
_LONGITUDE = ["longitude", "lon", "long", "lng"]
_HEIGHT = ["height", "ht", "höhe", "hoehe"]
_AXIS_NAMES = {
    "x": ["x", "easting", "east", "rechtswert", "ost", *_LONGITUDE, "e"],
    "y": ["y", "northing", "north", "hochwert", "nord", "latitude", "lat", "n"],
    "z": ["z", "up", "elevation", "elev", "altitude", "alt", *_HEIGHT, "level", "rl", "h"],
}
_DECORATION = re.compile(
    r"^(points?|pos(ition)?|coord(inate)?s?|location|field|utm|(grid|local)(?=east|north)"
    r"|ortho(metric)?|ell(ipsoid(al)?)?)|(?<=.)(coord(inate)?|pos(ition)?|utm|value|ell)$"
)
_UNIT = re.compile(r"[(\[][^()\[\]]*[)\]]|[_ /](m|mm|cm|(us)?ft|deg|met(er|re)s|feet)$")


def columns_of(table: Any, names: list[str] | None = None) -> Columns:
    """From a DataFrame, a dict, a structured array, or a matrix that starts with x, y and z."""
    try:
        if isinstance(table, Mapping) or hasattr(table, "items"):
            fields = [(str(name), as_column(column)) for name, column in table.items()]
        elif (table := np.asanyarray(table)).dtype.names:
            fields = [(name, as_column(table.reshape(-1)[name])) for name in table.dtype.names]
        elif table.ndim == 2 and 3 <= len(table) < 10 and table.shape[1] > 100 and not names:
            raise ValueError(f"its shape is {table.shape}. If a row is an axis, transpose it")
        elif table.ndim == 2 and table.shape[1] >= 3:
            return unnamed(list(as_column(table).T), names)
        else:
            raise ValueError(f"its shape is {table.shape}")
    except ValueError as error:
        raise ValueError(f"the source needs named fields or 3 columns: {error}") from error
    return renamed(named(fields), names)


def named(columns: Iterable[tuple[str, Column]]) -> Columns:
    """A field with several values for each point becomes `name_0`, `name_1` and so on."""
    flat = []
    for name, column in columns:
        if column.ndim == 2 and column.shape[1] > 1:
            flat += [(f"{name}_{position}", part) for position, part in enumerate(column.T)]
        else:
            flat.append((name, column.reshape(-1)))
    if repeated := [name for name, count in Counter(name for name, _ in flat).items() if count > 1]:
        raise ValueError(f"more than one field is called {repeated[0]!r}")
    return dict(flat)


def unnamed(columns: Sequence[Column], names: Sequence[str] | None = None) -> Columns:
    """Under `names`, or else x, y and z, then `column_3` and so on."""
    names = names or [*AXES, *(f"column_{n}" for n in range(3, len(columns)))]
    if len(names) != len(columns):
        raise ValueError(f"columns has {len(names)} names, but there are {len(columns)} columns")
    return named(zip(names, columns, strict=True))


def named_text(
    columns: list[Column], header: list[str] | None, names: list[str] | None, suffix: str
) -> Columns:
    """A text file's columns under the given names, or else its header's, or else its format's."""
    header = list(header or ())
    while header and not header[-1]:
        header.pop()
    while len(columns) > len(names or header or AXES) and _is_empty(columns[-1]):
        columns = columns[:-1]  # Rows may end in a delimiter.
    if names:
        _check_no_swap(header, names)
    elif not header:
        names = _usual_names(columns, suffix)
    elif len(header) != len(columns):
        raise ValueError(
            f"its header names {len(header)} columns, but it has {len(columns)}: {_ASK_FOR_NAMES}"
        )
    own = [name or (f"column_{place}" if place else "index") for place, name in enumerate(header)]
    return unnamed(columns, names or own)


def renamed(fields: Columns, names: list[str] | None) -> Columns:
    if names is None:
        return fields
    _check_no_swap(list(fields), names)
    return unnamed(list(fields.values()), names)


def axes_among(names: Iterable[str]) -> dict[str, str]:
    """The column that holds each axis, under a name such as "X", "Easting (m)" or "Points:0"."""
    axes: dict[str, str] = {}
    names = list(names)
    for axis, known in _AXIS_NAMES.items():
        ranked = sorted(
            ((known.index(_bare(name)), name.lower() != _bare(name)), name)
            for name in names
            if _bare(name) in known
        )
        if axis in names:
            axes[axis] = axis
        elif len(ranked) == 1 or (ranked and ranked[0][0] < ranked[1][0]):
            axes[axis] = ranked[0][1]
    return axes


def cloud_of(fields: Columns, crs: str | None = None) -> PointCloud:
    """With the coordinates first and called x, y and z, and packed colours taken apart."""
    axes = axes_among(fields)
    # A receiver's export has both eastings and longitudes, and may leave one kind blank.
    if blank := {name for name in axes.values() if name not in AXES and _is_empty(fields[name])}:
        axes |= axes_among(fields.keys() - blank)
    if len(axes) < 3:
        raise ValueError(
            f"the source's header {list(fields)} does not say which columns are x, y and z: "
            + _ASK_FOR_NAMES
        )
    columns = [(axis, fields[name]) for axis, name in axes.items()]
    for name, column in fields.items():
        if name in ("rgb", "rgba") and column.itemsize == 4 and column.dtype.kind in "fiu":
            blue, green, red, alpha = column.astype(f"<{column.dtype.kind}4")[:, None].view("u1").T
            columns += list(zip((*COLOURS, "alpha"), (red, green, blue, alpha), strict=True))[
                : len(name)
            ]
        elif name not in axes.values():
            columns.append((name, column))
    cloud = PointCloud(named(columns), crs=crs)
    cloud._in_degrees = _bare(axes["x"]) in _LONGITUDE
    return cloud


def _check_no_swap(own: list[str], names: list[str]) -> None:
    """Names meant as a selection would put one column's values under another's name."""
    if any(name in own and name != old for name, old in zip(names, own, strict=False)):
        raise ValueError(f"columns renames and cannot reorder, but the source's are {own}")


def _usual_names(columns: list[Column], suffix: str) -> list[str] | None:
    """For text without a header. Only PTS, and XYZ with three bytes more, fix a layout."""
    if suffix == ".pts" and len(columns) == 7 and all(map(_holds_bytes, columns[4:])):
        return [*AXES, "intensity", *COLOURS]
    unplaced = any(axis.dtype.kind not in "iuf" or _is_empty(axis) for axis in columns[:3])
    if unplaced or (len(columns) > 3 and _starts_with_point_numbers(columns, suffix)):
        raise ValueError(
            "it has no header, and its first columns may be a point's number or name rather than "
            f"x, y and z: {_ASK_FOR_NAMES}"
        )
    if suffix == ".pts" and len(columns) == 4:
        return [*AXES, "intensity"]
    # A return number or a class is a byte too, but a small one.
    are_colours = all(_holds_bytes(column) and column.max() > 15 for column in columns[3:])
    return (
        [*AXES, *COLOURS]
        if suffix in (".pts", ".xyz") and len(columns) == 6 and are_colours
        else None
    )


def _starts_with_point_numbers(columns: list[Column], suffix: str) -> bool:
    first, second, _, fourth, *_ = columns
    if not (is_whole(first) and is_whole(second)):
        return is_whole(first)
    if suffix == ".pts" or fourth.dtype.kind not in "iuf":
        return False
    if len(first) >= 10:
        return len(np.unique(first)) > 0.9 * len(first)
    steps = np.diff(first)  # Of a few rows, any whole numbers are likely to be distinct.
    is_unlike = not is_whole(fourth) or abs(second).min() > 10 * abs(first).max()
    return bool(len(steps) > 0 and ((steps == 1).all() or (steps.all() and is_unlike)))


def _holds_bytes(column: Column) -> bool:
    return is_whole(column) and bool(((column >= 0) & (column <= 255)).all())


def _is_empty(column: Column) -> bool:
    return column.dtype.kind == "f" and bool(np.isnan(column[:1]).any() and np.isnan(column).all())


@lru_cache(maxsize=1024)
def _bare(name: str) -> str:
    if numbered := re.fullmatch(r"Points(?:_m_XYZ)?[:_]([012])", name):  # ParaView, VeloView.
        return AXES[int(numbered[1])]
    return _DECORATION.sub("", re.sub(r"[\W_]", "", _UNIT.sub("", name.strip().lower())))
