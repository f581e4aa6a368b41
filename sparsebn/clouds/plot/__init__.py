"""Pictures of clouds. They summarize first, so matplotlib never sees the points."""

from sparsebn.clouds.plot.distributions import plot_distributions
from sparsebn.clouds.plot.plan import plot_cloud

__all__ = ["plot_cloud", "plot_distributions"]
