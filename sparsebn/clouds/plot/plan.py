"""A cloud seen from above."""

from collections.abc import Callable
from math import ceil, sqrt
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from sparsebn.clouds.cloud import PointCloud
from sparsebn.clouds.fields import COLOURS, Column
from sparsebn.clouds.plot.colouring import colouring_for
from sparsebn.clouds.plot.panels import channels_of, checked_axes, divided, remark
from sparsebn.clouds.sizing import bounds_without_strays
from sparsebn.coo import SparseCOO

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_RESOLUTIONS = (300, 220, 160, 120, 90, 65, 45)
_MOST_CLOUDS = 12


def plot_cloud(
    x: PointCloud | SparseCOO, channel: int | str | None = None, ax: "Axes | None" = None
) -> "Axes":
    """Draw a cloud from above, with the highest point over each pixel.

    Measurements get a colour bar, classes get a legend, and missing values are grey. Each cloud
    of a batch gets a panel of its own, for up to 12 clouds.

    Parameters
    ----------
    x : PointCloud or SparseCOO
    channel : str or int, optional
        The name or number of the field or channel that gives the colour, or "rgb" for true
        colour. Left out, it is a `SparseCOO`'s first channel, and a `PointCloud`'s true colour,
        or its z if it has none.
    ax : matplotlib.axes.Axes, optional
        Where to draw. Left out, it is a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> import sparsebn as sb
    >>> from matplotlib.figure import Figure
    >>> ax = plot_cloud(sb.simulate_scan(aerial=True), "classification", Figure().subplots())
    >>> [text.get_text() for text in ax.get_legend().get_texts()]
    ['2 ground', '3 low vegetation', '5 high vegetation', '6 building']
    """
    name, columns = _chosen(x, channel)
    sites, step, clouds = _sites(x)
    frame: Axes = checked_axes(ax)
    colouring = colouring_for(name, columns)
    panels, across = [frame], 1
    if len(clouds) > 1:
        shown = min(len(clouds), _MOST_CLOUDS)
        across = ceil(sqrt(shown))
        panels = list(divided(frame, ceil(shown / across), across).flat)
        for spare in panels[shown:]:
            spare.set_axis_off()
        panels = panels[:shown]
    for panel, (number, rows) in zip(panels, clouds.items(), strict=False):
        if len(rows):
            _draw(panel, sites, rows, step, colouring.colours)
        if len(clouds) > 1:
            panel.set_title(f"cloud {number} of {x.shape[0]}", size="medium")  # type: ignore[union-attr]
        panel.use_sticky_edges = False  # Or the frame would hide the outermost points.
        panel.margins(0.02)
        panel.set(xlabel="x", ylabel="y")
        panel.ticklabel_format(useOffset=False, style="plain")
        panel.locator_params(nbins=4 if len(clouds) == 1 else 2)
    colouring.explain(panels[across - 1])
    return frame


def _chosen(x: Any, channel: object) -> tuple[str, list[Column]]:
    """The channel's name and its values: one column, or red, green and blue."""
    channels = channels_of(x, "x")
    names = [name for name, _ in channels]
    by_name = {name.lower(): column for name, column in reversed(channels)}
    triples = [triple for triple in (COLOURS, "rgb") if by_name.keys() >= set(triple)]
    colours = [by_name[name] for name in triples[0]] if triples else []
    if channel is None:
        is_coloured = any(colour.any() for colour in colours)  # LAS has room for them regardless.
        channel = 0 if isinstance(x, SparseCOO) else "rgb" if is_coloured else "z"
    if isinstance(channel, str) and channel in names:
        channel = names.index(channel)
    if isinstance(channel, int | np.integer) and -len(names) <= channel < len(names):
        return names[channel], [channels[channel][1]]
    if isinstance(channel, str) and channel == "rgb" and colours:
        return "rgb", colours
    raise ValueError(f"channel is {channel!r:.60}, but must be one of the channels {names}")


def _sites(x: PointCloud | SparseCOO) -> tuple[NDArray[Any], float, dict[int, NDArray[np.intp]]]:
    """The positions, the step between them if they are on a grid, and each cloud's rows."""
    if isinstance(x, PointCloud):
        return x.xyz, 0.0, {0: np.arange(len(x))}
    indices = x.host_indices("a plot")
    sites = indices[-3:].T if x.grid is None else x.grid.centres(indices)
    if sites.shape[1] < 2:
        raise ValueError("x needs two grid axes to be seen from above")
    clouds = {0: np.arange(x.nnz)}
    if len(indices) > sites.shape[1] and x.shape[0] > 1 and x.nnz:
        numbers = np.unique(indices[0])[:_MOST_CLOUDS].tolist()
        clouds = {number: np.flatnonzero(indices[0] == number) for number in numbers}
    return sites, 1.0 if x.grid is None else max(x.grid.voxel_size[:2]), clouds


def _draw(
    ax: Any,
    sites: NDArray[Any],
    rows: NDArray[np.intp],
    step: float,
    colours_of: Callable[[NDArray[np.intp]], NDArray[Any]],
) -> None:
    sites = sites if len(rows) == len(sites) else sites.take(rows, axis=0)
    plan = sites[:, :2]
    low, high = (np.array([end(plan[:, 0]), end(plan[:, 1])], float) for end in (np.min, np.max))
    near, far = bounds_without_strays(plan, np.ones(2))
    if 0 < (far - near).max() < (high - low).max() / 5:  # Strays would shrink the rest to a dot.
        inside = ((plan >= near) & (plan <= far)).all(axis=1)
        sites, rows, low, high = sites[inside], rows[inside], near, far
        remark(ax, f"{len(inside) - len(rows):,} far away not shown")

    for across in _RESOLUTIONS:  # The finest at which the picture is not full of holes.
        pixel = (high - low).max() / across or step or 1.0
        pixel = step * np.ceil(pixel / step) if step else pixel  # Whole voxels: no moiré.
        corner = low - (step or pixel) / 2
        width, height = ((high - corner) / pixel).astype(int) + 1
        column, row = (((sites[:, n] - corner[n]) / pixel).astype(np.intp) for n in (0, 1))
        pixels = row * width + column
        if len(sites) >= (2 if step else 4) * np.count_nonzero(np.bincount(pixels)):
            break
    altitude = sites[:, 2].astype(np.float64) if sites.shape[1] > 2 else np.zeros(len(sites))
    top = np.full(width * height, -np.inf)
    np.maximum.at(top, pixels, altitude)
    visible = altitude == top[pixels]
    picture = np.zeros((width * height, 4))
    picture[pixels[visible]] = colours_of(rows[visible])
    extent = corner[0], corner[0] + width * pixel, corner[1], corner[1] + height * pixel
    ax.imshow(
        picture.reshape(height, width, 4), origin="lower", extent=extent, interpolation="nearest"
    )
