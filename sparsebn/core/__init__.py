"""Batch norm itself. Every interface translates its arguments and calls `forward` or `backward`.

Each checks everything before anything is written, then runs the passes of the values' backend.
"""

from sparsebn.core.activations import ActivationLike, activation_of
from sparsebn.core.clouds import checked_clouds, forward_per_cloud
from sparsebn.core.gradients import Gradients, backward
from sparsebn.core.normalization import forward, restore
from sparsebn.core.statistics import measure, merged, statistics_from

__all__ = [
    "ActivationLike",
    "Gradients",
    "activation_of",
    "backward",
    "checked_clouds",
    "forward",
    "forward_per_cloud",
    "measure",
    "merged",
    "restore",
    "statistics_from",
]
