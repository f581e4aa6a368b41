"""Pictures of a sparse tensor. Both summarize first, so matplotlib never sees the rows."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparsebn.coo import SparseCOO, checked_coo
from sparsebn.extras import require

_MAX_PIXELS, _MIN_PIXELS = 400, 60
_QUANTILES = (0, 25, 50, 75, 100)


def plot_cloud(x: SparseCOO, channel: int | str = 0, ax: Any = None) -> Any:
    """The cloud from above, coloured by a channel's name or number. Gives the matplotlib axes."""
    indices, values = checked_coo(x).on_host("plot_cloud")
    names = _names(x)
    if channel not in (*names, *range(-len(names), len(names))) or len(indices) < 2:
        raise ValueError(f"plot_cloud needs two grid axes and one of the channels {names}")
    column = names.index(channel) if isinstance(channel, str) else channel
    ax = _axes(ax)
    colours = values[:, column].astype(np.float64)
    if np.isfinite(colours).any():
        sites = indices[-3:].T if x.grid is None else x.grid.centres(indices)
        step = 1.0 if x.grid is None else max(x.grid.voxel_size[:2])
        picture, extent = _from_above(sites, colours, step)
        low, high = np.percentile(colours[np.isfinite(colours)], [1, 99])
        image = ax.imshow(
            picture, origin="lower", extent=extent, vmin=low, vmax=high, interpolation="nearest"
        )
        bar = ax.figure.colorbar(image, cax=ax.inset_axes((1.03, 0, 0.03, 1)))
        bar.set_label(names[column], parse_math=False)
    ax.set(xlabel="x", ylabel="y")
    ax.ticklabel_format(useOffset=False, style="plain")
    ax.locator_params(nbins=5)
    return ax


def plot_distributions(before: SparseCOO, after: SparseCOO, ax: Any = None) -> Any:
    """Each channel's range, quartiles and median, before and after. Gives the matplotlib axes."""
    names = _names(checked_coo(before))
    if checked_coo(after).shape[-1] != len(names):
        raise ValueError(f"before has {len(names)} channels, but after has {after.shape[-1]}")
    ax = _axes(ax)
    ax.set_xscale("symlog", linthresh=3, linscale=2)
    for label, x, shift, colour in (("before", before, -0.17, "0.5"), ("after", after, 0.17, "C0")):
        columns = x.on_host("plot_distributions")[1].T
        low, first, median, third, high = np.transpose([_quantiles(column) for column in columns])
        rows = np.arange(len(names)) + shift
        ax.hlines(rows, low, high, colour, linewidth=1)
        ax.hlines(rows, first, third, colour, linewidth=6, label=label)
        ax.plot(median, rows, "o", markerfacecolor="white", markeredgecolor=colour, markersize=5)
    ax.set_yticks(range(len(names)), names, parse_math=False)
    ax.set(ylim=(len(names) - 0.5, -0.5), xlabel="value (linear within ±3, logarithmic beyond)")
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)
    ax.grid(axis="x", alpha=0.3)
    return ax


def _names(x: SparseCOO) -> list[str]:
    return list(x.channel_names or (f"channel {n}" for n in range(x.shape[-1])))


def _axes(ax: Any) -> Any:
    return (
        require("matplotlib.pyplot", "plot").subplots(layout="constrained")[1] if ax is None else ax
    )


def _quantiles(column: NDArray[Any]) -> Any:
    finite = column[np.isfinite(column)].astype(np.float64)
    return np.percentile(finite, _QUANTILES) if len(finite) else np.full(len(_QUANTILES), np.nan)


def _from_above(
    sites: NDArray[Any], colours: NDArray[Any], step: float
) -> tuple[NDArray[Any], tuple[float, ...]]:
    """An image of the highest site over each pixel, and its extent."""
    low, high = (np.array([end(sites[:, 0]), end(sites[:, 1])]) for end in (np.min, np.max))
    across = np.clip(1.2 * np.sqrt(len(sites)), _MIN_PIXELS, _MAX_PIXELS)
    pixel = step * max(1, np.ceil((high - low).max() / across / step))  # Whole voxels: no moiré.
    corner = low - step / 2
    width, height = ((high - corner) // pixel).astype(int) + 1
    column, row = ((sites[:, :2] - corner) // pixel).astype(np.intp).T
    pixels, top = row * width + column, np.full(width * height, -np.inf)
    altitude = sites[:, 2] if sites.shape[1] > 2 else np.zeros(len(sites))
    np.maximum.at(top, pixels, altitude.astype(np.float64))
    visible = altitude == top[pixels]
    picture = np.full(width * height, np.nan)
    picture[pixels[visible]] = colours[visible]
    left, bottom = corner
    return picture.reshape(height, width), (
        left,
        left + width * pixel,
        bottom,
        bottom + height * pixel,
    )
