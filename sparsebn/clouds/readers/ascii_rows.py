"""What PLY and PCD share: a header of lines, and ascii rows of the types that it gives."""

from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any

import numpy as np

from sparsebn.clouds.fields import Column, is_whole, names_a_time
from sparsebn.clouds.readers.columns import axes_among

_MAX_LINE_BYTES = 1 << 16


def header_lines(file: IO[bytes]) -> Iterator[str]:
    while line := file.readline(_MAX_LINE_BYTES):
        if b"\r" in line.strip():
            raise ValueError("it is not text with line feeds at the ends of its lines")
        yield line.decode("utf-8-sig", "replace").strip()


def read_rows(
    lines: Iterable[bytes], names: Sequence[str], kinds: Sequence[np.dtype[Any]]
) -> list[Column]:
    """Coordinates, time and long numbers keep their digits: writers call them float32 anyway."""
    axes, columns = axes_among(names).values(), []
    wide = [kind if kind.base.itemsize == 8 else ("f8", kind.shape) for kind in kinds]
    rows = np.loadtxt(lines, np.dtype([("", kind) for kind in wide]), ndmin=1)
    for name, kind, key in zip(names, kinds, rows.dtype.names or (), strict=True):
        written, dtype = rows[key], kind.base
        if name in ("rgb", "rgba"):  # Printed as a whole number, it is the bits, whatever its type.
            if is_whole(bits := np.nan_to_num(written)) and (abs(bits) < 2**32).all():
                dtype, written = np.dtype(np.uint32), bits % 2**32
        elif dtype.kind == "f" and (name in axes or names_a_time(name) or _is_long(written)):
            dtype = written.dtype
        with np.errstate(invalid="ignore", over="ignore"):
            column = written.astype(dtype)
        lost = np.isinf(column) & ~np.isinf(written) if dtype.kind == "f" else column != written
        if lost.any():
            raise ValueError(f"{name!r} is declared as {dtype}, but holds {written[lost][0]:g}")
        columns.append(column)
    return columns


def _is_long(numbers: Column) -> bool:
    """Whether float32 would round even whole numbers of this size."""
    return bool(((abs(numbers) > 2**24) & (abs(numbers) < 2**53)).any())
