"""Scales and restores values: `(value - centre) * slope + intercept`, by group and channel."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sparsebn.dtypes import FLOAT64, dtype_name
from sparsebn.functional import batch_norm
from sparsebn.scaler.groups import Groups
from sparsebn.scaler.kernels import Block, along_lines


class Lines(NamedTuple):
    table: NDArray[np.float64]
    """[groups, channels, 3]. A line is NaN where no value was fitted."""
    groups: Groups
    features: Sequence[Hashable]

    def apply(self, channels: slice, block: Block, out: Block) -> None:
        if len(block) == 0:
            return
        lines, codes = self.table[:, channels], self.groups.codes
        if codes is None:
            centre, slope, intercept = np.ascontiguousarray(lines[0].T)
            batch_norm(block, centre, np.ones_like(slope), slope, intercept, True, 0, 0, out=out)
        elif out.itemsize > 2:
            along_lines(lines, block, codes, out)
        else:
            along_lines(lines, block, codes, wide := np.empty(block.shape, FLOAT64))
            with np.errstate(over="ignore"):
                out[:] = wide
        if dtype_name(out.dtype) == "float16" or np.isnan(lines).any():
            self._refuse_losses(channels, block, out)

    def _refuse_losses(self, channels: slice, block: Block, out: Block) -> None:
        lost = np.isfinite(block) > np.isfinite(out)
        if not lost.any():
            return
        row, column = np.argwhere(lost)[0]
        name, codes = self.features[channels][column], self.groups.codes
        if np.isinf(out[row, column]):
            raise ValueError(
                f"data's {name!r} lies so far from the statistics that it overflows {out.dtype}: "
                "choose a wider dtype"
            )
        group = "" if codes is None else f" in the group {self.groups.labels[codes[row, 0]]!r}"
        raise ValueError(
            f"data has values for {name!r}{group}, but all that were fitted are missing"
        )
