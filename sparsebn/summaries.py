"""HTML summaries for notebooks. Everything that comes from a user or a file is escaped."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

from sparsebn.dtypes import dtype_name

_MAX_CHANNELS = 24


def storage_of(array: Any) -> str:
    """Such as "float32, 1.2 MB"."""
    return f"{dtype_name(array.dtype)}, {array.nbytes / 1e6:.3g} MB"


def card(
    title: str, facts: Mapping[str, Any], names: Sequence[str] | None, columns: Mapping[str, Any]
) -> str:
    """A table of facts, beside one with a row for each channel."""
    tables = [[_row(name, value) for name, value in facts.items() if value is not None]]
    if columns:
        channels = list(zip(*(column.tolist() for column in columns.values()), strict=True))
        rows = [_row("channel", *columns, cell="th")]
        for channel, numbers in enumerate(channels[:_MAX_CHANNELS]):
            rows.append(_row(names[channel] if names else channel, *(f"{n:.7g}" for n in numbers)))
        if len(channels) > _MAX_CHANNELS:
            rows.append(_row(f"{len(channels) - _MAX_CHANNELS} more"))
        tables.append(rows)
    body = "".join(f"<table>{''.join(rows)}</table>" for rows in tables)
    layout = "display: flex; flex-wrap: wrap; gap: 2em; align-items: start"
    # The classes keep MathJax from reading dollar signs in names.
    return f'<b>{title}</b><div class="tex2jax_ignore mathjax_ignore" style="{layout}">{body}</div>'


def _row(head: Any, *values: Any, cell: str = "td") -> str:
    cells = "".join(f"<{cell}>{escape(str(value))}</{cell}>" for value in values)
    return f"<tr><th>{escape(str(head))}</th>{cells}</tr>"
