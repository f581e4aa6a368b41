"""HTML summaries for notebooks. Everything that comes from a user or a file is escaped."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparsebn.dtypes import dtype_name, is_real

_MAX_CHANNELS = 32
_STATISTICS = ("mean", "deviation", "minimum", "maximum", "missing")


def storage_of(array: Any) -> str:
    """Such as "float32, 1.2 MB"."""
    return f"{dtype_name(array.dtype)}, {array.nbytes / 1e6:.3g} MB"


def describe(columns: Iterable[NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """For `card`: each column's mean, deviation, minimum and maximum, and its missing values."""
    table = np.array([_statistics(column) for column in columns], object).reshape(-1, 5)
    return dict(zip(_STATISTICS, table.T, strict=True))


def card(
    title: str,
    facts: Mapping[str, Any],
    names: Sequence[str] | None,
    columns: Mapping[str, Any],
    heading: str = "channel",
) -> str:
    """A table of facts, beside one with a row for each channel."""
    tables = [[_row(name, value) for name, value in facts.items() if value is not None]]
    if columns:
        channels = list(zip(*(column.tolist() for column in columns.values()), strict=True))
        rows = [_row(heading, *columns, cell="th")]
        for channel, numbers in enumerate(channels[:_MAX_CHANNELS]):
            rows.append(_row(names[channel] if names else channel, *map(_shown, numbers)))
        if len(channels) > _MAX_CHANNELS:
            rows.append(_row(f"{len(channels) - _MAX_CHANNELS} more"))
        tables.append(rows)
    body = "".join(f"<table>{''.join(rows)}</table>" for rows in tables)
    layout = "display: flex; flex-wrap: wrap; gap: 2em; align-items: start"
    # The classes keep MathJax from reading dollar signs in names.
    return f'<b>{title}</b><div class="tex2jax_ignore mathjax_ignore" style="{layout}">{body}</div>'


def _statistics(column: NDArray[Any]) -> tuple[Any, ...]:
    if not (column.dtype == bool or is_real(column.dtype)):
        return "", "", "", "", sum(not _is_present(value) for value in column.tolist())
    known = column.astype(np.float64)
    known = known[~np.isnan(known)]
    if len(known) == 0:
        return "", "", "", "", len(column)
    with np.errstate(all="ignore"):
        return known.mean(), known.std(), known.min(), known.max(), len(column) - len(known)


def _is_present(value: Any) -> bool:
    """None, NaN and pandas' NA are not."""
    return value is not None and (value == value) is True


def _shown(value: Any) -> str:
    if not isinstance(value, float):
        return f"{value:,}" if type(value) is int else str(value)
    return f"{value:.{10 if abs(value) >= 1e5 else 7}g}"  # Map coordinates keep their centimetres.


def _row(head: Any, *values: Any, cell: str = "td") -> str:
    cells = "".join(f"<{cell}>{escape(str(value))}</{cell}>" for value in values)
    return f"<tr><th>{escape(str(head))}</th>{cells}</tr>"
