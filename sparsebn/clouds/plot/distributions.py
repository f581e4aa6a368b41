"""A histogram for each channel, before and after."""

from typing import TYPE_CHECKING, Any

import numpy as np

from sparsebn.clouds.cloud import PointCloud
from sparsebn.clouds.fields import Column
from sparsebn.clouds.plot.panels import channels_of, checked_axes, divided, remark
from sparsebn.clouds.sizing import sample_of
from sparsebn.coo import SparseCOO

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_CHANNELS, _BINS = 16, 48
_TAIL = 0.1  # The percent at each end that may lie outside a histogram, so as not to squeeze it.


def plot_distributions(
    before: PointCloud | SparseCOO, after: PointCloud | SparseCOO, ax: "Axes | None" = None
) -> "Axes":
    """Draw two histograms for each channel, before and after, each on its own scale.

    A histogram spans all but the outermost thousandth of the values at either end.

    Parameters
    ----------
    before, after : PointCloud or SparseCOO
        Channels are matched by name, or by position if either has no names. Of two clouds, the
        measurements that differ are drawn. At most 16 channels are.
    ax : matplotlib.axes.Axes, optional
        The place to fill with the histograms. Left out, it is a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The frame around the histograms. Its `figure` can be saved.

    Examples
    --------
    >>> import sparsebn as sb
    >>> from matplotlib.figure import Figure
    >>> x = sb.simulate_scan().voxelize(0.5, ["z", "intensity"])
    >>> ax = plot_distributions(x, sb.batch_norm_coo(x).y, Figure().subplots())
    >>> [panel.get_ylabel() for panel in ax.figure.axes[1::2]]
    ['z', 'intensity']
    """
    pairs = _pairs(before, after)
    shown = pairs[:_MOST_CHANNELS]
    frame: Axes = checked_axes(ax, (7, 0.5 + 0.8 * len(shown)))
    panels = divided(frame, len(shown), 2)
    for (name, old, new), (left, right) in zip(shown, panels, strict=True):
        _histogram(left, old, "0.55")
        _histogram(right, new, "C0")
        left.set_ylabel(name, rotation=0, ha="right", va="center", parse_math=False)
    panels[0, 0].set_title("before", size="medium")
    panels[0, 1].set_title("after", size="medium")
    if len(pairs) > len(shown):
        panels[-1, 0].set_xlabel(f"and {len(pairs) - len(shown)} more channels")
    return frame


def _pairs(before: Any, after: Any) -> list[tuple[str, Column, Column]]:
    old, new = channels_of(before, "before"), channels_of(after, "after")
    if isinstance(before, PointCloud):
        measurements = before.measurements()
        old = [(name, column) for name, column in old if name in measurements]
    if all(isinstance(x, PointCloud) or x.channel_names for x in (before, after)):
        named = dict(new)
        pairs = [(name, column, named[name]) for name, column in old if name in named]
    elif len(old) == len(new):
        pairs = [(name, a, b) for (name, a), (_, b) in zip(old, new, strict=True)]
    else:
        raise ValueError(f"before has {len(old)} channels, but after has {len(new)}")
    if not pairs:
        raise ValueError("before and after have no channel in common")
    changed = [(name, a, b) for name, a, b in pairs if a is not b]
    return changed or pairs


def _histogram(ax: Any, column: Column, colour: str) -> None:
    values = column.astype(np.float64)
    values = values[np.isfinite(values)]
    ax.set_yticks([])
    ax.spines[["left", "right", "top"]].set_visible(False)
    ax.tick_params(labelsize="small")
    ax.ticklabel_format(axis="x", useOffset=False, scilimits=(-4, 10))
    ax.locator_params(axis="x", nbins=4)
    if len(values) < len(column):
        remark(ax, f"{len(column) - len(values):,} missing")
    if len(values):
        edges = _edges(values)
        counts = np.histogram(values, len(edges) - 1, (edges[0], edges[-1]))[0]
        ax.stairs(counts, edges, fill=True, color=colour)


def _edges(values: Column) -> Column:
    """Bins that hold equally many steps of values that come in steps, so that no comb shows."""
    sample = sample_of(values)
    low, high = np.percentile(sample, [_TAIL, 100 - _TAIL], method="nearest")
    if low == high:
        low, high = values.min(), values.max()
    gaps = np.diff(np.unique(sample))
    if high - low <= 1e-12 * abs(low):
        return np.asarray(low + np.linspace(-1, 1, _BINS) * max(1, abs(low) * 1e-6))
    step = max(float(np.median(gaps)) if len(gaps) else 0, (high - low) / 1e6)
    width = step * np.ceil((high - low) / _BINS / step)
    return np.asarray(low - step / 2 + width * np.arange((high - low + step / 2) // width + 2))
