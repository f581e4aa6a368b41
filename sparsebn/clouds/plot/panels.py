"""What the pictures share: named columns to draw, and axes to draw them in."""

from typing import Any

from sparsebn.clouds.cloud import PointCloud
from sparsebn.clouds.fields import Column, holds_numbers
from sparsebn.coo import SparseCOO
from sparsebn.extras import require


def channels_of(x: object, role: str) -> list[tuple[str, Column]]:
    if isinstance(x, PointCloud):
        return list(x.fields.items())
    if not isinstance(x, SparseCOO):
        raise TypeError(f"{role} must be a PointCloud or a SparseCOO, not {type(x).__name__}")
    values = x.on_host("a plot")[1]
    if not holds_numbers(values):
        raise TypeError(f"{role} must hold real numbers, not {values.dtype}")
    names = x.channel_names or [f"channel {n}" for n in range(x.shape[-1])]
    return list(zip(names, values.T, strict=True))


def checked_axes(ax: Any, size: tuple[float, float] | None = None) -> Any:
    if ax is None:
        return require("matplotlib.pyplot", "plot").subplots(figsize=size, layout="constrained")[1]
    if not isinstance(ax, require("matplotlib.axes", "plot").Axes):
        raise TypeError(f"ax must be matplotlib axes, not {type(ax).__name__}")
    return ax


def divided(ax: Any, rows: int, columns: int) -> Any:
    """A matrix of new axes in the place of `ax`, which stays as their invisible frame."""
    ax.set_axis_off()
    if (place := ax.get_subplotspec()) is not None:
        return place.subgridspec(rows, columns).subplots(squeeze=False)
    left, bottom, right, top = ax.get_position().extents
    grid = ax.figure.add_gridspec(rows, columns, left=left, bottom=bottom, right=right, top=top)
    return grid.subplots(squeeze=False)


def remark(ax: Any, text: str) -> None:
    """Says what a picture leaves out."""
    box = {"facecolor": "white", "edgecolor": "none", "alpha": 0.8, "pad": 1}
    ax.text(0.99, 0.98, text, transform=ax.transAxes, ha="right", va="top", size="small", bbox=box)
