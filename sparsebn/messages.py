"""Wording shared by errors and warnings."""

import inspect
import warnings
from collections.abc import Iterable, Sequence

_MOST_LISTED = 8


def list_channels(channels: Iterable[int], names: Sequence[str] | None = None) -> str:
    """Such as "channel 3" or "channels 0 ('x'), 4 ('time')"."""
    labels = [f"{channel} ({names[channel]!r})" if names else str(channel) for channel in channels]
    rest = f" and {len(labels) - _MOST_LISTED} more" if len(labels) > _MOST_LISTED else ""
    return f"channel{'s' * (len(labels) > 1)} {', '.join(labels[:_MOST_LISTED])}{rest}"


def warn(message: str) -> None:
    """A RuntimeWarning that points at the line that called into sparsebn."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == "sparsebn":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RuntimeWarning, stacklevel=level)
