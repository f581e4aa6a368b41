"""Delimited text. The first rows tell its layout, and pandas reads it."""

import csv
import io
import re
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from sparsebn.clouds.readers.columns import Columns, axis_called, named, unnamed
from sparsebn.extras import require

_SAMPLED_LINES = 500
_DELIMITERS = ";", "|", ",", "\t", " "
_SPREADSHEET_ERRORS = ["#N/A", "#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!"]
_MISSING = ["nan", "NaN", "NAN", "-nan", "NA", "N/A", "n/a", "null", *_SPREADSHEET_ERRORS]
_COMMENT_MARK = rf"(?:#(?!{'|'.join(re.escape(error[1:]) for error in _SPREADSHEET_ERRORS)})|//)"
_COMMENT = re.compile(rf"(?<![^\s\ufeff]){_COMMENT_MARK}[^\r\n]*")
_NUMBER = re.compile(r"[-+]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|nan|inf)", re.IGNORECASE)


class _Layout(NamedTuple):
    first_row: int
    delimiter: str
    width: int


def read_text(path: Path) -> Columns:
    content = path.read_bytes()
    try:
        head = islice(io.TextIOWrapper(io.BytesIO(content), "utf-8-sig"), _SAMPLED_LINES)
        lines = [line.strip("\n") for line in head]
        layout = _layout(lines)
        table = _table(content, layout, _decimal_mark(lines[layout.first_row :], layout.delimiter))
    except (UnicodeDecodeError, csv.Error) as error:
        raise ValueError(f"it is not UTF-8 text ({error})") from error

    preamble = [line for line in lines[: layout.first_row] if re.search(r"\w", line)]
    if preamble and (count := preamble[-1].strip(" \t;,")).isdecimal():
        if int(count) != len(table):
            raise ValueError(f"it is truncated: it holds {len(table):,} of {int(count):,} points")
        preamble.pop()
    width = layout.width
    while width > 3 and table[width - 1].isna().all():  # Rows may end in a delimiter.
        width -= 1
    columns = [_numbers_or_words(column) for _, column in table.items()]
    names = _names(preamble, layout.delimiter, width)
    return unnamed(columns[:width]) if names is None else named(zip(names, columns, strict=False))


def _split(line: str, delimiter: str) -> list[str]:
    line = _COMMENT.sub("", line)
    if delimiter == " ":
        line = " ".join(line.split())
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def _count_numbers(cells: list[str]) -> int:
    return sum(_NUMBER.fullmatch(cell) is not None for cell in cells)


def _layout(lines: list[str]) -> _Layout:
    """The first line with three numbers, and what parts them."""
    for row, line in enumerate(lines):
        for delimiter in _DELIMITERS:
            cells = _split(line, delimiter)
            # "1,5 2,5 3,5 4" split at its commas has numbers too, but some share a cell.
            shared = any(re.fullmatch(r"\d+(\s+[-+]?\d+)+", cell) for cell in cells)
            if _count_numbers(cells) >= 3 and not shared:
                return _Layout(row, delimiter, len(cells))
    raise ValueError(f"none of its first {len(lines)} lines holds three numbers")


def _decimal_mark(rows: list[str], delimiter: str) -> str:
    telling = '"' if delimiter == "," else ","  # Between commas, a decimal one is in quotes.
    cells = [cell for row in rows if telling in row for cell in _split(row, delimiter)]
    with_comma = [cell for cell in cells if "," in cell and _NUMBER.fullmatch(cell)]
    if with_comma and all(re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", n) for n in with_comma):
        raise ValueError(
            f"the comma in {with_comma[0]} could mark decimals or thousands: "
            "save the file with decimal points and no grouping"
        )
    return "," if with_comma else "."


def _table(content: bytes, layout: _Layout, decimal: str) -> Any:
    if b"#" in content or b"/" in content:  # To pandas, a row that starts with #N/A is a comment.
        content = _COMMENT.sub("", content.decode()).encode()
    last = content[-4096:].decode("utf-8-sig", "replace").strip("\r\n ").splitlines()[-1]
    if re.match(r'\s*"?[-+.\d]', last) and len(_split(last, layout.delimiter)) < layout.width:
        raise ValueError(f"it is truncated: its last row, {last!r}, is not {layout.width} values")

    spaced = layout.delimiter == " "
    table = require("pandas", "io").read_csv(
        io.BytesIO(content),
        sep=r"\s+" if spaced else layout.delimiter,
        decimal=decimal,
        header=None,
        skiprows=layout.first_row,
        skipinitialspace=True,
        low_memory=False,
        # Between spaces there are no empty cells, only rows that are too short.
        keep_default_na=False,
        na_values=_MISSING if spaced else ["", *_MISSING],
    )
    if table.shape[1] != layout.width:
        raise ValueError(f"line {layout.first_row + 1} cannot be split into columns")
    return table.dropna(how="all") if table[0].hasnans else table


def _numbers_or_words(column: Any) -> Any:
    """A column that is half numbers or more must be all numbers."""
    if column.dtype.kind not in "biuf":
        cells = column.dropna().astype(str).str.strip()
        is_number = cells.str.fullmatch(_NUMBER.pattern, case=False)
        if is_number.mean() >= 0.5:
            odd = cells[~is_number] if not is_number.all() else cells[cells.str.contains("[.,]")]
            if len(odd):
                raise ValueError(
                    f"point {odd.index[0] + 1}, column {column.name + 1} "
                    f"holds {odd.iloc[0]!r} where a number like the others should be"
                )
            column = column.astype(float)
    return column.to_numpy()


def _names(preamble: list[str], delimiter: str, width: int) -> list[str] | None:
    """From the last line that names the coordinates, comment or not."""
    for line in reversed(preamble):
        for candidate in (delimiter, *_DELIMITERS):
            names = _split(line.lstrip("#/ "), candidate)
            if {"x", "y", "z"} <= set(map(axis_called, names)):
                while not names[-1]:
                    names.pop()
                if len(names) < width:
                    raise ValueError(f"its header names {len(names)} columns, but it has {width}")
                return [name or "index" for name in names]
        cells = _split(line, delimiter)
        if len(cells) >= width - 1 and 2 * _count_numbers(cells) >= len(cells):
            raise ValueError(f"its first row, {line!r}, does not hold three numbers")
    if preamble and sum(map(bool, names := _split(preamble[-1], delimiter))) >= width:
        raise ValueError(f"its header {names} does not say which columns are x, y and z")
    return None
