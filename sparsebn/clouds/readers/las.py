"""LAS and LAZ, through laspy."""

import struct
from pathlib import Path
from typing import Any

import numpy as np

from sparsebn.clouds.readers.columns import Columns, named
from sparsebn.extras import require

# Reading in pieces keeps a header that claims too many points from claiming the memory too.
_PIECE_BYTES = 64 << 20


def read_las(path: Path) -> Columns:
    laspy, lazrs = require("laspy", "io"), require("lazrs", "io")
    try:
        with laspy.open(path, read_evlrs=False) as file:
            header = file.header
            _check_length(header, path.stat().st_size)
            pieces = file.chunk_iterator(_PIECE_BYTES // header.point_format.size)
            records = [piece.array for piece in pieces]
    except (laspy.LaspyException, lazrs.LazrsError, struct.error) as error:
        raise ValueError(f"it is truncated, damaged or not LAS ({error})") from error

    records = records or [np.empty(0, header.point_format.dtype())]
    joined = records[0] if len(records) == 1 else np.concatenate(records)
    points = laspy.ScaleAwarePointRecord(joined, header.point_format, header.scales, header.offsets)
    _, _, _, *others = header.point_format.dimension_names  # X, Y and Z are unscaled integers.
    return named((name, np.asarray(points[name])) for name in ("x", "y", "z", *others))


def _check_length(header: Any, file_bytes: int) -> None:
    held = max(0, file_bytes - header.offset_to_point_data) // header.point_format.size
    if not header.are_points_compressed and held < header.point_count:
        raise ValueError(f"it is truncated: it holds {held:,} of {header.point_count:,} points")
