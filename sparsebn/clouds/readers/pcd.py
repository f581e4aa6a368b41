"""PCD in ascii, binary and compressed form. Past its header, it is rows that NumPy reads."""

import struct
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from sparsebn.clouds.readers.ascii_rows import header_lines, read_rows
from sparsebn.clouds.readers.columns import Columns, named
from sparsebn.extras import require

_KINDS = {"F": "f", "I": "i", "U": "u"}
_MAX_LZF_RATIO = 88  # Three bytes repeat at most 264.


def read_pcd(path: Path) -> Columns:
    with path.open("rb") as file:
        try:
            header = _header(file)
            names, encoding = header["FIELDS"], header["DATA"][0].lower()
            layout = zip(
                header["TYPE"], header["SIZE"], header.get("COUNT", "1" * len(names)), strict=True
            )
            row = np.dtype(
                [("", f"<{_KINDS[kind.upper()]}{int(size)}", (int(n),)) for kind, size, n in layout]
            )
            points = int((header.get("WIDTH") or header["POINTS"])[0]) * int(
                header.get("HEIGHT", "1")[0]
            )
            if int(header.get("POINTS", [points])[0]) != points or points < 0 or not row.itemsize:
                raise ValueError("POINTS is not WIDTH times HEIGHT")
            if len(header["TYPE"]) != len(names):
                raise ValueError("FIELDS and TYPE do not agree")
        except (LookupError, TypeError, ValueError, OverflowError) as error:
            raise ValueError(f"its PCD header is incomplete or damaged ({error!r})") from error
        columns = _columns(file, path.stat().st_size - file.tell(), encoding, names, row, points)
    return named((name, column) for name, column in zip(names, columns, strict=True) if name != "_")


def _header(file: IO[bytes]) -> dict[str, list[str]]:
    header: dict[str, list[str]] = {}
    for key, *words in filter(None, map(str.split, header_lines(file))):
        header[key.upper()] = words
        if "DATA" in header:
            break
    return header


def _columns(
    file: IO[bytes],
    available: int,
    encoding: str,
    names: list[str],
    row: np.dtype[Any],
    points: int,
) -> list[NDArray[Any]]:
    size, keys = points * row.itemsize, row.names or ()
    truncated = ValueError(f"it is truncated or damaged: it does not hold {points:,} whole points")
    if points == 0:
        return [np.empty(0, row[key].base) for key in keys]
    if encoding == "ascii":
        if available < 2 * points * sum(row[key].shape[0] for key in keys) - 1:
            raise truncated
        columns = read_rows(file, names, [row[key] for key in keys])
    elif encoding == "binary":
        rows = np.fromfile(file, row, min(points, available // row.itemsize))
        if len(rows) == points and file.read().strip(b"\0\r\n"):  # PCL pads with zeros.
            raise ValueError(f"it is damaged: it holds more than its header's {points:,} points")
        columns = [rows[key] for key in keys]
    elif encoding == "binary_compressed":
        packed, unpacked = struct.unpack("<II", file.read(8).ljust(8, b"\0"))
        if packed > available - 8 or not size == unpacked <= _MAX_LZF_RATIO * packed:
            raise truncated
        data = require("lzf", "io").decompress(file.read(packed), size)
        if data is None or len(data) != size:
            raise truncated
        # Here each field's values lie together.
        by_field = np.dtype([(key, row[key].base, (points, *row[key].shape)) for key in keys])
        return list(np.frombuffer(bytearray(data), by_field)[0])
    else:
        raise ValueError(f"its DATA is {encoding!r}, not ascii, binary or binary_compressed")
    if len(columns[0]) != points:
        raise truncated
    return columns
