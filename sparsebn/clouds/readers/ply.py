"""PLY in ascii and either byte order. Past its header, it is rows that NumPy reads."""

from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sparsebn.clouds.fields import Column
from sparsebn.clouds.readers.ascii_rows import header_lines, read_rows
from sparsebn.clouds.readers.columns import Columns, axes_among, named

TYPES = {"char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2", "int": "i4", "uint": "u4"}
TYPES |= {"float": "f4", "double": "f8"}
CRS_COMMENT = "comment crs "

_ALL_TYPES = TYPES | {np.dtype(code).name: code for code in (*TYPES.values(), "i8", "u8", "f2")}
_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}


class _Property(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    length: np.dtype[Any] | None
    """For a list, the type of the count that it starts with."""


class _Element(NamedTuple):
    name: str
    rows: int
    properties: list[_Property]

    def scalars(self) -> list[_Property]:
        return [entry for entry in self.properties if entry.length is None]

    def truncated(self) -> ValueError:
        return ValueError(
            f"it is truncated or damaged: it lacks {self.rows:,} whole {self.name} rows"
        )


def read_ply(path: Path) -> tuple[Columns, str | None]:
    """The points' fields, without any that are lists, and the CRS if a comment gives one."""
    with path.open("rb") as file:
        try:
            encoding, elements, crs = _header(file)
        except (LookupError, ValueError) as error:
            raise ValueError(f"its PLY header is incomplete or damaged ({error!r})") from error
        points = max(elements, key=_likeness_to_points)
        if encoding == "ascii":
            columns = _from_ascii(file.read(), elements, points)
        else:
            columns = _from_binary(np.fromfile(file, np.uint8), elements, points)
    return named(zip((entry.name for entry in points.scalars()), columns, strict=True)), crs


def _header(file: IO[bytes]) -> tuple[str, list[_Element], str | None]:
    lines = header_lines(file)
    if next(lines, "").lower() != "ply":
        raise ValueError("it does not start with 'ply'")
    encoding, crs = "", None
    elements: list[_Element] = []
    for line in lines:
        match line.split():
            case ["format", encoding, *_]:
                pass
            case ["element", name, rows] if rows.isdecimal():
                elements.append(_Element(name, int(rows), []))
            case ["property", "list", length, kind, *words] if _ALL_TYPES[length][0] != "f":
                types = (np.dtype(_ORDERS[encoding] + _ALL_TYPES[key]) for key in (kind, length))
                elements[-1].properties.append(_Property(" ".join(words), *types))
            case ["property", kind, *words]:
                dtype = np.dtype(_ORDERS[encoding] + _ALL_TYPES[kind])
                elements[-1].properties.append(_Property(" ".join(words), dtype, None))
            case ["element", *_]:
                raise ValueError(line)
            case ["end_header"] if any(element.scalars() for element in elements):
                return encoding, [element for element in elements if element.properties], crs
            case _ if line.startswith(CRS_COMMENT):
                crs = line.removeprefix(CRS_COMMENT)
    raise ValueError("it has no points or no end")


def _likeness_to_points(element: _Element) -> tuple[int, bool, bool, int]:
    axes = len(axes_among(entry.name for entry in element.scalars()))
    return axes, bool(element.scalars()), element.name == "vertex", element.rows


def _from_ascii(body: bytes, elements: list[_Element], points: _Element) -> list[Column]:
    lines, start = list(filter(bytes.strip, body.splitlines())), 0
    for element in elements:
        if element is points:
            rows = lines[start : start + element.rows]
        start += element.rows
        if start > len(lines):
            raise element.truncated()
    if any(line[:1].isdigit() or line[:1] in b"-. " for line in lines[start:]):
        raise ValueError("it is damaged: it holds more rows than its header says")
    names, kinds, _ = zip(*points.scalars(), strict=True)
    if not rows:
        return [np.empty(0, kind) for kind in kinds]
    if len(names) < len(points.properties):
        rows = [b" ".join(_scalar_words(row.split(), points)) for row in rows]
    return read_rows(rows, names, kinds)


def _scalar_words(words: list[bytes], element: _Element) -> Iterator[bytes]:
    place = 0
    for entry in element.properties:
        if place >= len(words):
            raise element.truncated()
        if entry.length is None:
            yield words[place]
        place += 1 if entry.length is None else 1 + abs(int(words[place]))


def _from_binary(
    body: NDArray[np.uint8], elements: list[_Element], points: _Element
) -> list[Column]:
    for element in elements:
        columns, used = _binary_rows(body, element)
        body = body[used:]
        if element is points:
            wanted = columns
    if body.tobytes().strip(b"\0\r\n\t "):
        raise ValueError(f"it is damaged: it holds {len(body):,} bytes more than its header says")
    return wanted


def _binary_rows(body: NDArray[np.uint8], element: _Element) -> tuple[list[Column], int]:
    """The element's scalar columns, and the bytes it takes."""
    if element.rows == 0:
        return [np.empty(0, entry.dtype) for entry in element.scalars()], 0
    if element.rows > len(body):
        raise element.truncated()
    kinds = [entry.dtype if entry.length is None else entry.length for entry in element.properties]
    *starts, size = _walk(body, element, 1)
    if (used := size * element.rows) <= len(body):
        rows = body[:used].reshape(-1, size)
        columns = [
            rows[:, at : at + k.itemsize].view(k)[:, 0] for at, k in zip(starts, kinds, strict=True)
        ]
        pairs = list(zip(element.properties, columns, strict=True))
        if all(entry.length is None or (column == column[0]).all() for entry, column in pairs):
            return [column for entry, column in pairs if entry.length is None], used
    elif len(element.scalars()) == len(kinds):
        raise element.truncated()

    # Its lists vary in length, so each row must be found.
    places = np.fromiter(_walk(body, element, element.rows), np.intp)
    columns = [
        body[at[:, None] + np.arange(entry.dtype.itemsize)].view(entry.dtype)[:, 0]
        for entry, at in zip(
            element.properties, places[:-1].reshape(element.rows, -1).T, strict=True
        )
        if entry.length is None
    ]
    return columns, int(places[-1])


def _walk(body: NDArray[np.uint8], element: _Element, rows: int) -> Iterator[int]:
    """Where each property of the first rows starts, and then where they end."""
    data, place = body.data, 0
    for _ in range(rows):
        for _name, dtype, length in element.properties:
            yield place
            if length is None:
                place += dtype.itemsize
            else:
                count = data[place : place + length.itemsize]
                items = int.from_bytes(count, "big" if length.str[0] == ">" else "little")
                place += length.itemsize + items * dtype.itemsize
            if place > len(data):
                raise element.truncated()
    yield place
