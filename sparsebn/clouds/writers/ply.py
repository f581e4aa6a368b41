"""Binary little-endian PLY."""

from typing import IO, Any

import numpy as np

from sparsebn.clouds.cloud import PointCloud
from sparsebn.clouds.fields import Column
from sparsebn.clouds.readers.ply import CRS_COMMENT, TYPES

_NAMES = {np.dtype(code): name for name, code in TYPES.items()}
_BLOCK_ROWS = 1 << 14


def write_ply(file: IO[bytes], cloud: PointCloud) -> None:
    kinds = {name: _type_for(name, column) for name, column in cloud.fields.items()}
    header = [
        "ply",
        "format binary_little_endian 1.0",
        *([CRS_COMMENT + " ".join(cloud.crs.split())] if cloud.crs else []),
        f"element vertex {len(cloud)}",
        *(f"property {_NAMES[kind]} {name}" for name, kind in kinds.items()),
        "end_header\n",
    ]
    file.write("\n".join(header).encode())
    block = np.empty(_BLOCK_ROWS, [(name, kind.newbyteorder("<")) for name, kind in kinds.items()])
    for start in range(0, len(cloud), _BLOCK_ROWS):
        rows = block[: len(cloud) - start]
        for name, column in cloud.fields.items():
            rows[name] = column[start : start + _BLOCK_ROWS]
        file.write(rows.data)


def _type_for(name: str, column: Column) -> np.dtype[Any]:
    """The column's own if PLY has it, or else one that holds every value."""
    if name.split() != [name] or not name.isprintable():
        raise ValueError(f"PLY cannot hold the cloud's field {name!r}: a name must be one word")
    if column.dtype in _NAMES:
        return column.dtype
    for code in {"b": ["u1"], "i": ["i4", "f8"], "u": ["u4", "f8"]}.get(
        column.dtype.kind, ["f4", "f8"]
    ):
        with np.errstate(all="ignore"):
            if np.array_equal(column.astype(code).astype(column.dtype), column, equal_nan=True):
                return np.dtype(code)
    raise ValueError(
        f"PLY has no {column.dtype}, which the cloud's field {name!r} needs: write LAS"
    )
