"""LAS and LAZ, through laspy."""

import struct
from pathlib import Path
from typing import Any

import numpy as np

from sparsebn.clouds.readers.columns import Columns, named
from sparsebn.extras import require

# Reading in pieces keeps a header that claims too many points from claiming the memory too.
_PIECE_BYTES = 64 << 20
_RECORD_BYTES = 54  # A variable-length record with no content.


def read_las(path: Path) -> Columns:
    laspy, lazrs = require("laspy", "io"), require("lazrs", "io")
    size = path.stat().st_size
    try:
        _check_offsets(path, size)
        with laspy.open(path, read_evlrs=False) as file:
            header = file.header
            _check_length(header, size)
            if header.are_points_compressed and header.point_count:
                _check_chunk_table(path, size, header.offset_to_point_data)
                if header.point_count < _chunk_size(header, lazrs):
                    file.laz_backend = laspy.LazBackend.Lazrs  # The threaded one allocates a chunk.
            pieces = file.chunk_iterator(_PIECE_BYTES // header.point_format.size)
            records = [piece.array for piece in pieces]
    except BaseException as error:
        damage = laspy.LaspyException, lazrs.LazrsError, struct.error, OverflowError
        # Rust's exception cannot be imported.
        if not isinstance(error, damage) and type(error).__name__ != "PanicException":
            raise
        raise ValueError(f"it is truncated, damaged or not LAS ({error})") from error

    records = records or [np.empty(0, header.point_format.dtype())]
    joined = records[0] if len(records) == 1 else np.concatenate(records)
    points = laspy.ScaleAwarePointRecord(joined, header.point_format, header.scales, header.offsets)
    _, _, _, *others = header.point_format.dimension_names  # X, Y and Z are unscaled integers.
    return named((name, np.asarray(points[name])) for name in ("x", "y", "z", *others))


def _check_offsets(path: Path, size: int) -> None:
    """laspy would allocate all the space before the points, and every record said to be there."""
    with path.open("rb") as file:
        signature, points_start, records = struct.unpack("<4s92xII", file.read(104))
    if signature == b"LASF" and not records * _RECORD_BYTES <= points_start <= size:
        raise ValueError("it is truncated or damaged: its header claims more than it holds")


def _check_chunk_table(path: Path, size: int, points_start: int) -> None:
    """lazrs aborts the process if it cannot allocate as many entries as the table claims."""
    with path.open("rb") as file:
        file.seek(points_start)
        (table,) = struct.unpack("<q", file.read(8))
        if table == -1:  # A writer that could not seek put it last.
            file.seek(size - 8)
            (table,) = struct.unpack("<q", file.read(8))
        file.seek(min(max(table, 0) + 4, size))
        chunks = int.from_bytes(file.read(4), "little") if table > points_start else 0
    if max(table, chunks) > size:
        raise ValueError("it is truncated or damaged: it claims more chunks than it holds")


def _chunk_size(header: Any, lazrs: Any) -> int:
    """0 if it varies, or if the record is missing, which laspy reports."""
    records = [lazrs.LazVlr(vlr.record_data) for vlr in header.vlrs.get("LasZipVlr")]
    return sum(vlr.chunk_size() for vlr in records if not vlr.uses_variable_size_chunks())


def _check_length(header: Any, file_bytes: int) -> None:
    held = max(0, file_bytes - header.offset_to_point_data) // header.point_format.size
    if not header.are_points_compressed and held < header.point_count:
        raise ValueError(f"it is truncated: it holds {held:,} of {header.point_count:,} points")
