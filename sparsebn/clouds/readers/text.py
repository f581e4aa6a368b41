"""Delimited text. Its first lines tell the layout, and pandas reads the rows."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import chain, islice, tee
from pathlib import Path
from typing import Any

import numpy as np

from sparsebn.clouds.fields import Column, names_a_measurement
from sparsebn.clouds.readers.columns import Columns, axes_among, named_text
from sparsebn.extras import require

# The first of these that decodes. Judging by how the text looks would misread columns of numbers.
_ENCODINGS = ["utf_8", "utf_16", "cp1252", "latin_1"]
_HEAD_LINES = 500
_DELIMITERS = ";|,\t "
_MISSING = ["nan", "NaN", "NAN", "-nan", "NA", "N/A", "n/a", "null", "NULL", "None"]
_MISSING += ["#N/A", "#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!"]  # Excel's.
_MISSING += ["-nan(ind)", "1.#QNAN", "-1.#IND"]  # As C programs print it on Windows.
_NUMBER = re.compile(r"[-+]?((\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?|nan|inf)", re.IGNORECASE)
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_COMMENT = re.compile(r"\s*(#(?!N/A|[A-Z/0]+[!?])|//|[\s,;|]*$)")
_REMARK = re.compile(r"^([-+.,;|\d\seE]*\d) +(#|//) .*")  # After nothing but numbers.
_HEADER_MARK = re.compile(r"^\s*(#|//|%)+ *((?i:columns|fields): *|(?=[^,;|\t]))")
# As pandas writes them. Without its index, only the fractions below tell them from a point.
_NUMBERED_COLUMNS = re.compile(r"(?=[,;\t]0|.*\n.*(?:\.|;\d+,))\W?0(\W)1\1[2](\1[3](\1\d+)*)?\n")
_TOTAL = re.compile(r"(grand )?totals?:?|sum|average|mean", re.IGNORECASE)
_COUNT = re.compile(rb"\n *(\d+)[ \t,;]*(?=\n|$)")


def read_text(path: Path, names: list[str] | None) -> Columns:
    decode = require("charset_normalizer", "io").from_path
    text = decode(path, steps=1, chunk_size=1, threshold=99, cp_isolation=_ENCODINGS).best()
    content = str(text or "").encode()
    head = list(islice(io.TextIOWrapper(io.BytesIO(content), "utf-8", newline=""), _HEAD_LINES))
    lines = [line.rstrip("\r\n") for line in head]
    try:
        first, delimiter, header = _layout(lines, names)
        body = b"\n" * first + memoryview(content)[len("".join(head[:first]).encode()) :]
        if b"#" in body or (b"/" in body and b"//" in body) or re.search(rb"\n[,;|\t]{2}", body):
            body = "".join(_without_comments(body.decode(), delimiter, names or header)).encode()
        stated = _COUNT.findall("\n".join(["", *lines[:first]]).encode())[-1:]
        if stated:  # A file may hold several scans, each after its own count.
            parts = _COUNT.split(body.replace(b"\r\n", b"\n").replace(b"\r", b"\n"))
            stated, body = stated + parts[1::2], b"".join(parts[::2])
        may_be_short = delimiter != " " and delimiter in "".join(lines[:first])
        table = _table(body, lines[first:], delimiter, len(header or ()) * may_be_short)
    except csv.Error as error:
        raise ValueError(f"it is not delimited text ({error})") from error
    if stated and (count := sum(map(int, stated))) != len(table):
        raise ValueError(f"it is truncated: it holds {len(table):,} of {count:,} points")
    columns = [_numbers_or_words(table[place], names or header or []) for place in table]
    return named_text(columns, header, names, path.suffix.lower())


def _split(line: str, delimiter: str) -> list[str]:
    line = _REMARK.sub(r"\1", line)
    if delimiter == " ":  # A unit belongs to the name before it.
        line = re.sub(r" (?=[(\[])", "", " ".join(line.split()))
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def _count_numbers(cells: list[str]) -> int:
    # "1,5 2,5 3,5 4" split at its commas has numbers too, but some share a cell.
    shared = any(re.fullmatch(r"\d+(\s+[-+]?\d+)+", cell) for cell in cells)
    return 0 if shared else sum(cell in _MISSING or bool(_NUMBER.fullmatch(cell)) for cell in cells)


def _is_comment(line: str, names: list[str] | None) -> bool:
    """Where the first column is no coordinate, a row may start with a name such as "#4"."""
    if names and re.match(r"#\S", line) and names[0] not in axes_among(names).values():
        return all(_count_numbers(_split(line, delimiter)) < 3 for delimiter in _DELIMITERS)
    return _COMMENT.match(line) is not None


def _header_in(line: str) -> list[str] | None:
    splits = (_split(_HEADER_MARK.sub("", line), mark) for mark in _DELIMITERS)
    return next((c for c in splits if len(axes_among(c)) == 3 and not _count_numbers(c[:2])), None)


def _layout(lines: list[str], names: list[str] | None) -> tuple[int, str, list[str] | None]:
    """The first row's line, its delimiter, and the header."""
    if numbered := _NUMBERED_COLUMNS.match("\n".join(lines[:2])):
        return 1, numbered[1], lines[0].split(numbered[1])
    header, start = None, 0
    for row, line in enumerate(lines):
        parting = [mark for mark in _DELIMITERS if _count_numbers(_split(line, mark)) >= 3]
        if not (header and _COMMENT.match(line)) and (found := _header_in(line)):
            header, start = found, row + 1
        elif parting and not _is_comment(line, names or header):
            is_title = not header and line[0].isalpha() and any(map(_header_in, lines[row:][:20]))
            if not is_title:
                break
    else:
        raise ValueError("none of its first lines holds three numbers without grouping or units")
    delimiter, width = parting[0], len(_split(line, parting[0]))
    for earlier, line in reversed(list(enumerate(lines))[start:row]):
        cells = _split(_HEADER_MARK.sub("", line), delimiter)
        filled, numbers, axes = sum(map(bool, cells)), _count_numbers(cells), len(axes_among(cells))
        if _COMMENT.match(line) and (numbers or (delimiter == " " and not axes)):
            continue
        is_partial = 0 < filled <= 2 * numbers and len(cells) >= width - 1 and any(cells[1:])
        is_odd = line.count('"') % 2 or (filled > 1 and any(re.match(r"\W?\d", c) for c in cells))
        if is_partial or (header and is_odd):
            row = earlier  # Its numbers are missing or odd, or it goes on in the next line.
        elif not header and (axes == 2 or filled >= max(width - 1, 3)):
            header = cells if delimiter != " " or not numbers else None
    return row, delimiter, header


def _without_comments(body: str, delimiter: str, names: list[str] | None) -> Iterator[str]:
    """The parser says how many lines a row takes, so nothing inside a cell is a comment."""
    lines = io.StringIO(body, newline=None)
    for line in lines:
        if _is_comment(line, names):
            yield "\n"
        elif '"' in line:
            parsed, taken = tee(chain([line], lines))
            parser = csv.reader(parsed, delimiter=delimiter, skipinitialspace=True)
            next(parser)
            yield from islice(taken, parser.line_num)
        else:
            yield _REMARK.sub(r"\1", line) if "#" in line or "/" in line else line


def _table(body: bytes, rows: list[str], delimiter: str, named: int) -> Any:
    width = len(_split(rows[0], delimiter))
    last = body[-4096:].splitlines(keepends=True)[-1].decode(errors="ignore")
    if not re.search(r'["\r\n]', last) and 0 < len(_split(last, delimiter)) < width:
        raise ValueError(f"it is truncated: its last row, {last!r}, is not {width} values")
    telling = '"' if delimiter == "," else ","  # Between commas, a decimal one is in quotes.
    cells = [cell for row in rows if telling in row for cell in _split(row, delimiter)]
    with_comma = [cell for cell in cells if "," in cell and _NUMBER.fullmatch(cell)]
    is_usual = delimiter == ";" and len(with_comma) >= 30  # Millimetres, in a comma's country.
    if with_comma and not is_usual and all(map(_GROUPED.fullmatch, with_comma)):
        raise ValueError(
            f"the comma in {with_comma[0]} could mark decimals or thousands: "
            "save the file with decimal points and no grouping"
        )
    pandas = require("pandas", "io")
    # Before 3.1, its default parser is exact only up to 15 digits.
    is_coarse = pandas.__version__ < "3.1" and re.search(r"[.,]\d{9}", " ".join(rows))
    return pandas.read_csv(
        io.BytesIO(body),
        sep=r"\s+" if delimiter == " " else delimiter,
        decimal="," if with_comma else ".",
        names=range(max(width, named)),
        skipinitialspace=True,
        low_memory=False,
        # Between spaces there are no empty cells, only rows that are too short.
        keep_default_na=False,
        na_values=_MISSING if delimiter == " " else ["", *_MISSING],
        **({"float_precision": "round_trip"} if is_coarse else {}),
    )


def _numbers_or_words(column: Any, names: list[str]) -> Column:
    """A column that is half numbers must be all numbers, unless it may hold names or codes."""
    if column.dtype.kind in "biuf":
        return np.array(column)
    cells, name = column.dropna().astype(str).str.strip(), names[column.name :][:1]
    if column.name == 0 and _TOTAL.fullmatch(str(column.iloc[-1])):
        raise ValueError(f"its last row is a {column.iloc[-1]!r}, not a point: remove it")
    is_number = cells.str.fullmatch(_NUMBER.pattern, case=False)
    fractions = cells[is_number & cells.str.contains("[.,]")]
    is_measured = not name or axes_among(name) or names_a_measurement(name[0]) or len(fractions)
    if not (is_measured and is_number.mean() >= 0.5):
        return np.array(cells.reindex(column.index))
    if len(odd := fractions if is_number.all() else cells[~is_number]):
        raise ValueError(
            f"point {odd.index[0] + 1}, column {column.name + 1} "
            f"holds {odd.iloc[0]!r} where a number like the others should be"
        )
    return np.array(column, float)
