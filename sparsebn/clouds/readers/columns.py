"""Names for columns, whatever they were read from."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

Columns = dict[str, NDArray[Any]]

COLOURS = ("red", "green", "blue")
_AXIS_NAMES = {"x": "x|easting", "y": "y|northing", "z": "z|elevation"}
_UNIT = r"(\s*(\(.*\)|\[.*\]))?"


def columns_of(table: Any) -> Columns:
    """From a DataFrame, a dict, a structured array, or a matrix that starts with x, y and z."""
    if isinstance(table, Mapping) or hasattr(table, "columns"):
        return named((str(name), np.asarray(column)) for name, column in table.items())
    table = np.asarray(table)
    if table.dtype.names:
        return named((name, table.reshape(-1)[name]) for name in table.dtype.names)
    if table.ndim != 2 or table.shape[1] < 3:
        raise ValueError(f"the points have shape {table.shape}, but need named fields or 3 columns")
    return unnamed(list(table.T))


def named(columns: Iterable[tuple[str, NDArray[Any]]]) -> Columns:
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


def unnamed(columns: Sequence[NDArray[Any]]) -> Columns:
    """x, y and z, then `column_3` and so on, or colours if the last three are bytes."""
    names = ["x", "y", "z", *(f"column_{n}" for n in range(3, len(columns)))]
    if len(columns) in (6, 7) and all(map(_holds_bytes, columns[-3:])):
        names[3:] = ["intensity", *COLOURS][7 - len(columns) :]
    return dict(zip(names, columns, strict=True))


@lru_cache
def axis_called(name: str) -> str | None:
    """Which of x, y and z a column holds, under a name such as "X" or "Easting (m)"."""
    for axis, names in _AXIS_NAMES.items():
        if re.fullmatch(f"({names}){_UNIT}", name.strip(), re.IGNORECASE):
            return axis
    return None


def standardized(fields: Columns) -> Columns:
    """With the coordinates first and called x, y and z, and packed colours taken apart."""
    columns: list[tuple[str, NDArray[Any]]] = []
    for name, column in fields.items():
        axis = axis_called(name)
        if axis is not None and axis not in fields:
            columns.append((axis, column))
        elif name in ("rgb", "rgba") and column.itemsize == 4 and column.dtype.kind in "fiu":
            bits = column.view(np.dtype(np.uint32).newbyteorder(column.dtype.byteorder))
            shifts = zip((*COLOURS, "alpha")[: len(name)], (16, 8, 0, 24), strict=False)
            columns += [(colour, (bits >> shift).astype(np.uint8)) for colour, shift in shifts]
        else:
            columns.append((name, column))
    fields = named(columns)
    return {axis: fields[axis] for axis in _AXIS_NAMES if axis in fields} | fields


def _holds_bytes(column: NDArray[Any]) -> bool:
    if column.dtype.kind not in "fiu":
        return False
    return bool(((column >= 0) & (column <= 255) & (column == np.floor(column))).all())
