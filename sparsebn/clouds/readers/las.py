"""LAS and LAZ, through laspy."""

import copy
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from sparsebn.clouds.las_records import LasSource, opaque_format
from sparsebn.extras import require

# Reading in pieces keeps a header that claims too many points from claiming the memory too.
_PIECE_BYTES = 64 << 20
# What comes before the content of a variable-length record, and of an extended one.
_RECORD, _EXTENDED_RECORD = struct.Struct("<2x16sHH32s"), struct.Struct("<2x16sHQ32s")


def read_las(path: Path) -> LasSource:
    laspy, lazrs = require("laspy", "io"), require("lazrs", "io")
    size = path.stat().st_size
    try:
        _check_offsets(path, size)
        with laspy.open(path, read_evlrs=False) as file:
            header = file.header
            _check_length(path, size, header)
            # laspy knows only the first Extra Bytes record, and fails on a repeated name.
            row_bytes = header.point_format.size
            header.point_format.dimensions = opaque_format(header, row_bytes).dimensions
            if header.are_points_compressed and header.point_count:
                _check_chunk_table(path, size, header.offset_to_point_data)
                if header.point_count < _chunk_size(header, lazrs):
                    file.laz_backend = laspy.LazBackend.Lazrs  # The threaded one allocates a chunk.
            piece_bytes = _PIECE_BYTES if header.are_points_compressed else size
            pieces = [p.array.view(np.uint8) for p in file.chunk_iterator(piece_bytes // row_bytes)]
    except BaseException as error:
        damage = laspy.LaspyException, lazrs.LazrsError, struct.error, OverflowError
        # Rust's exception cannot be imported.
        if not isinstance(error, damage) and type(error).__name__ != "PanicException":
            raise
        raise ValueError(f"it is truncated, damaged or not LAS ({error})") from error

    _restore_variable_records(path, size, header)
    records = pieces[0] if len(pieces) == 1 else np.concatenate([np.empty(0, np.uint8), *pieces])
    return LasSource(header, records.reshape(-1, row_bytes))


def adopt_las(las: Any) -> LasSource:
    """A copy of a `laspy.LasData`."""
    if not isinstance(las, require("laspy", "io").LasData):
        raise TypeError(
            f"source is a {type(las).__name__}: pass laspy.LasData(reader.header, points)"
        )
    header, points = copy.deepcopy(las.header), las.points
    header.scales, header.offsets = np.array(points.scales), np.array(points.offsets)
    for directory in header.vlrs.get("GeoKeyDirectoryVlr"):
        # laspy counts padding as a key, and GDAL then finds no CRS in the file that is written.
        directory.geo_keys = [key for key in directory.geo_keys if key.id]
        directory.geo_keys_header.number_of_keys = len(directory.geo_keys)
    records = points.array.reshape(-1).copy().view(np.uint8)
    return LasSource(header, records.reshape(-1, points.array.itemsize))


def _check_offsets(path: Path, size: int) -> None:
    """laspy would allocate all the space before the points, and every record said to be there."""
    with path.open("rb") as file:
        signature, points_start, records = struct.unpack("<4s92xII", file.read(104))
    if signature == b"LASF" and not records * _RECORD.size <= points_start <= size:
        raise ValueError("it is truncated or damaged: its header claims more than it holds")


def _restore_variable_records(path: Path, size: int, header: Any) -> None:
    """As the bytes in the file. laspy would write those that it has parsed back differently."""
    laspy = require("laspy", "io")

    def records(start: int, count: int, layout: struct.Struct) -> Iterator[Any]:
        file.seek(min(start, size))
        for _ in range(count):
            end = file.tell() + layout.size
            user, number, length, text = layout.unpack(file.read(layout.size).ljust(layout.size))
            if end + length > size:
                raise ValueError("it is truncated or damaged: its header's records are not whole")
            user, text = (s.partition(b"\0")[0].decode("ascii", "ignore") for s in (user, text))
            record = laspy.VLR(user, number, text, file.read(length))
            if user != "laszip encoded":
                yield record

    with path.open("rb") as file:
        start, count = struct.unpack("<94xH4xI", file.read(104))
        header.vlrs[:] = records(start, count, _RECORD)
        if header.number_of_evlrs:
            extended = records(header.start_of_first_evlr, header.number_of_evlrs, _EXTENDED_RECORD)
            header.evlrs = type(header.vlrs)(extended)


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


def _check_length(path: Path, size: int, header: Any) -> None:
    """A writer that is cut off leaves too few points, or too low a count."""
    if header.are_points_compressed:
        return
    start, row_bytes = header.offset_to_point_data, header.point_format.size
    held, spare = divmod(max(0, size - start), row_bytes)
    if held < (count := header.point_count):
        raise ValueError(f"it is truncated: it holds {held:,} of {count:,} points")
    has_more = header.number_of_evlrs or header.start_of_waveform_data_packet_record
    is_whole_rows = held > count and not spare and not has_more
    if is_whole_rows and np.fromfile(path, "u1", row_bytes, offset=size - row_bytes).any():
        raise ValueError(f"it is damaged: it holds {held:,} points, but its header says {count:,}")
