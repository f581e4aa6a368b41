"""Delimited text. The first rows tell its layout, and pandas reads it."""

import csv
import re
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from sparsebn.clouds.readers.columns import Columns, axis_called, named, unnamed
from sparsebn.extras import require

_SAMPLED_LINES = 500
_DELIMITERS = ";", "|", ",", "\t", " "
_COMMENT = re.compile(r"\s*(#|//|%)+")
_NUMBER = re.compile(r"[-+]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|nan|inf)", re.IGNORECASE)


class _Layout(NamedTuple):
    first_row: int
    delimiter: str
    width: int


def read_text(path: Path) -> Columns:
    try:
        with path.open(encoding="utf-8-sig") as file:
            lines = [line.strip("\n") for line in islice(file, _SAMPLED_LINES)]
        layout = _layout(lines)
        table = _table(path, layout, _decimal_mark(lines[layout.first_row :], layout.delimiter))
    except (UnicodeDecodeError, csv.Error) as error:
        raise ValueError(f"it is not UTF-8 text ({error})") from error

    preamble = [line for line in lines[: layout.first_row] if re.search(r"\w", line)]
    if preamble and (count := preamble[-1].strip(" \t;,")).isdecimal():
        if int(count) != len(table):
            raise ValueError(f"it is truncated: it holds {len(table):,} of {int(count):,} points")
        preamble.pop()
    table = table.loc[:, : table.columns[table.notna().any()].max()]  # Rows may end in a delimiter.
    columns = [_numbers_or_words(column) for _, column in table.items()]
    names = _names(preamble, layout.delimiter, len(columns))
    return unnamed(columns) if names is None else named(zip(names, columns, strict=False))


def _split(line: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        line = " ".join(line.split())
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def _layout(lines: list[str]) -> _Layout:
    """The first line with three numbers, and what parts them."""
    for row, line in enumerate(lines):
        for delimiter in _DELIMITERS:
            cells = _split(line.partition("#")[0], delimiter)
            in_a_cell = any(
                re.search(r"\d\s+[-+\d]", cell) and not re.search("[:a-z]", cell) for cell in cells
            )
            if (
                sum(map(bool, map(_NUMBER.fullmatch, cells))) >= 3
                and not in_a_cell
                and not _COMMENT.match(line)
            ):
                return _Layout(row, delimiter, len(cells))
    raise ValueError(f"none of its first {len(lines)} lines holds three numbers")


def _decimal_mark(rows: list[str], delimiter: str) -> str:
    numbers = [cell for row in rows for cell in _split(row, delimiter) if _NUMBER.fullmatch(cell)]
    with_comma = [number for number in numbers if "," in number]
    if with_comma and all(re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", n) for n in with_comma):
        raise ValueError(
            f"the comma in {with_comma[0]} could mark decimals or thousands: "
            "save the file with decimal points and no grouping"
        )
    return "," if with_comma else "."


def _table(path: Path, layout: _Layout, decimal: str) -> Any:
    spaced = layout.delimiter == " "
    table = require("pandas", "io").read_csv(
        path,
        sep=r"\s+" if spaced else layout.delimiter,
        decimal=decimal,
        header=None,
        skiprows=layout.first_row,
        comment="#",
        skipinitialspace=True,
        float_precision="round_trip",
        low_memory=False,
        # Between spaces there are no empty cells, only rows that are too short.
        keep_default_na=False,
        na_values=["nan", "NaN", "NAN", "-nan", "NA", "N/A", "null", *[""] * (not spaced)],
    )
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 4096))
        last = file.read().decode("utf-8-sig", "replace").strip("\r\n ").splitlines()[-1]
    if re.match(r'\s*"?[-+.\d]', last) and len(_split(last, layout.delimiter)) < layout.width:
        raise ValueError(
            f"it is truncated: its last row, {last!r}, is short of {layout.width} values"
        )
    return table.dropna(how="all")


def _numbers_or_words(column: Any) -> Any:
    """A column that pandas could not read as numbers must not start with one."""
    if column.dtype.kind not in "biuf" and _NUMBER.fullmatch(str(column.dropna().iloc[0]).strip()):
        numbers = require("pandas", "io").to_numeric(column.str.strip(), errors="coerce")
        if len(unread := column[numbers.isna() & column.notna()]):
            raise ValueError(
                f"point {unread.index[0] + 1}, column {column.name + 1} "
                f"holds {unread.iloc[0]!r} where a number should be"
            )
        column = numbers
    return column.to_numpy()


def _names(preamble: list[str], delimiter: str, width: int) -> list[str] | None:
    """From the last line that names the coordinates, comment or not."""
    for line in reversed(preamble):
        for candidate in (delimiter, *_DELIMITERS):
            names = _split(_COMMENT.sub("", line, 1) if _COMMENT.match(line) else line, candidate)
            if {"x", "y", "z"} <= set(map(axis_called, names)):
                if len(names) < width:
                    raise ValueError(f"its header names {len(names)} columns, but it has {width}")
                return [name or "index" for name in names]
    if preamble and not _COMMENT.match(preamble[-1]):
        names = _split(preamble[-1], delimiter)
        if sum(map(bool, names)) >= width - 1:
            raise ValueError(f"its header {names} does not say which columns are x, y and z")
    return None
