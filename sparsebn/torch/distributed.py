"""The one collective in each direction that synchronizes batch norm across ranks."""

from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor


class Peers(NamedTuple):
    group: Any
    size: int

    def gather(self, moments: Tensor) -> Tensor:
        """Every rank's moments, in rank order, so that all of them merge to the same bits."""
        gathered = moments.new_empty((self.size * len(moments), moments.shape[1]))
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # Renamed.
        gather(gathered, moments, self.group)
        return gathered

    def add(self, sums: Tensor) -> Tensor:
        dist.all_reduce(sums, group=self.group)
        return sums


def peers_in(group: Any) -> Peers | None:
    """None if this process is alone."""
    if not (dist.is_available() and dist.is_initialized()):
        return None
    size = dist.get_world_size(group)
    return Peers(group or dist.group.WORLD, size) if size > 1 else None
