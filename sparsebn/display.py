"""HTML summaries for notebooks. Everything that comes from a user or a file is escaped."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

from sparsebn.coo import SparseCOO, values_in
from sparsebn.dtypes import PRECISIONS, dtype_name
from sparsebn.functional import BatchNormResult
from sparsebn.layer import BatchNorm
from sparsebn.moments import Moments

_MAX_CHANNELS = 24


def cloud_html(x: SparseCOO) -> str:
    columns = {}
    if x.nnz and x.shape[-1] and dtype_name(x.dtype) in PRECISIONS:
        moments = Moments.of(x)
        columns = {"mean": moments.mean, "deviation": moments.variance**0.5}
    return _card("SparseCOO", _facts(x), x.channel_names, columns)


def layer_html(layer: BatchNorm) -> str:
    facts = {
        "channels": layer.num_features,
        "statistics used": "running" if layer.frozen else "the batch's",
        "momentum": layer.momentum,
        "epsilon": layer.epsilon,
        "activation": layer.activation,
        "state": layer.dtype,
    }
    columns = {key.lstrip("_"): vector for key, vector in layer.state_dict().items()}
    return _card("BatchNorm", facts, None, columns)


def result_html(result: BatchNormResult) -> str:
    facts = _facts(result.y) | {
        "statistics": dtype_name(result.saved_mean.dtype),
        "statistics used": "the batch's" if result.reserve_space.batch_statistics else "running",
    }
    columns = dict(zip(result._fields[1:5], result[1:5], strict=True))
    return _card("BatchNormResult", facts, getattr(result.y, "channel_names", None), columns)


def _facts(x: Any) -> dict[str, Any]:
    values = values_in(x)
    facts: dict[str, Any] = {
        "shape": tuple(x.shape),
        "values": f"{dtype_name(values.dtype)}, {_size(values)}",
    }
    if isinstance(x, SparseCOO):
        facts |= {
            "rows": f"{x.nnz:,}",
            "indices": f"{dtype_name(x.indices.dtype)}, {_size(x.indices)}",
            "voxel size": x.grid and x.grid.voxel_size,
            "origin": x.grid and x.grid.origin,
            "kernel maps": ", ".join(map(str, [*x.kmaps, *x.indices_dict])) or "none",
        }
    return facts


def _size(array: Any) -> str:
    return f"{array.nbytes / 1e6:.3g} MB"


def _card(
    title: str, facts: Mapping[str, Any], names: Sequence[str] | None, columns: Mapping[str, Any]
) -> str:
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
