"""Turns a channel into colours, and explains them beside the picture."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sparsebn.clouds.fields import Column, holds_numbers, is_label
from sparsebn.clouds.sizing import sample_of
from sparsebn.extras import require

_MISSING = (0.8, 0.8, 0.8, 1.0)
_MOST_IN_LEGEND = 20
_LAS_CLASSES = {
    0: ("never classified", "#bdbdbd"),
    1: ("unclassified", "#8c8c8c"),
    2: ("ground", "#c9a66b"),
    3: ("low vegetation", "#b5de7a"),
    4: ("medium vegetation", "#63b356"),
    5: ("high vegetation", "#1e7135"),
    6: ("building", "#d1493f"),
    7: ("low noise", "#e377c2"),
    9: ("water", "#3f8fd2"),
    10: ("rail", "#6b4c3b"),
    11: ("road", "#404040"),
    17: ("bridge deck", "#7b5ea7"),
}


class Colouring(NamedTuple):
    colours: Callable[[NDArray[np.intp]], NDArray[Any]]
    """Red, green, blue and alpha for some rows."""
    explain: Callable[[Any], object]
    """Adds a colour bar or a legend to axes."""


def colouring_for(name: str, columns: list[Column]) -> Colouring:
    if len(columns) == 3:
        return _true_colour(np.stack(columns, axis=1, dtype=np.float32, casting="unsafe"))
    (column,) = columns
    is_named = not name.startswith("channel ")
    if not holds_numbers(column) or (is_named and is_label(name, column)):
        return _by_class(name, column if holds_numbers(column) else column.astype(str))
    return _by_value(name, column.astype(np.float64))


def _true_colour(values: NDArray[np.float32]) -> Colouring:
    """Fractions, bytes or 16 bits by their range. Normalized colours are stretched to fit."""
    finite = np.isfinite(values)
    low, high = values.min(initial=0, where=finite), values.max(initial=0, where=finite)
    white = next((top for top in (1, 255, 65535) if high <= top), high)
    if low < 0:
        low, white = np.percentile(values[finite], [1, 99]) + np.array([0, 1e-9])

    def colours(rows: NDArray[np.intp]) -> NDArray[Any]:
        shades = np.c_[((values[rows] - low) / (white - low)).clip(0, 1), np.ones(len(rows))]
        return np.where(finite[rows].all(axis=1, keepdims=True), shades, _MISSING)

    return Colouring(colours, lambda ax: None)


def _by_value(name: str, values: Column) -> Colouring:
    known = sample_of(values[np.isfinite(values)])
    low, high = np.percentile(known, [1, 99]) if len(known) else (0, 0)
    margin = 0 if low < high else max(1, abs(low) * 1e-6)
    shades = require("matplotlib", "plot").colormaps["viridis"].with_extremes(bad=_MISSING)
    norm = require("matplotlib.colors", "plot").Normalize(low - margin, high + margin)
    scale = require("matplotlib.cm", "plot").ScalarMappable(norm, shades)

    def explain(ax: Any) -> None:
        bar = ax.figure.colorbar(scale, cax=ax.inset_axes((1.03, 0, 0.03, 1)))
        bar.set_label(name, parse_math=False)
        bar.formatter.set_useOffset(False)

    return Colouring(lambda rows: scale.to_rgba(values[rows]), explain)


def _by_class(name: str, labels: Column) -> Colouring:
    kinds = np.unique(labels)
    palette = require("matplotlib", "plot").colormaps["tab20"].colors
    palette = palette[::2] + palette[1::2]
    # Other data sets number their classes in their own ways.
    standard = _LAS_CLASSES if name.lower().removeprefix("scalar_") == "classification" else {}
    texts, shades = [], []
    for place, kind in enumerate(kinds.tolist()):
        meaning, shade = standard.get(kind, ("", palette[place % len(palette)]))
        if kind != kind:
            kind, shade = "missing", _MISSING
        texts.append(f"{kind if isinstance(kind, str) else f'{kind:.0f}'} {meaning}".strip())
        shades.append(shade)
    table = require("matplotlib.colors", "plot").to_rgba_array(shades)

    def explain(ax: Any) -> None:
        patch = require("matplotlib.patches", "plot").Patch
        listed = len(kinds) if len(kinds) <= _MOST_IN_LEGEND else 0
        legend = ax.legend(
            [patch(color=shade) for shade in table[:listed]],
            texts[:listed],
            title=name if listed else f"{name}: {len(kinds):,} values",
            loc="upper left",
            bbox_to_anchor=(1.01, 1),
            frameon=False,
            alignment="left",
        )
        for text in (legend.get_title(), *legend.get_texts()):
            text.set_parse_math(False)

    return Colouring(lambda rows: table[np.searchsorted(kinds, labels[rows])], explain)
