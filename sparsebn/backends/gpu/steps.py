"""The steps of the forward's first two kernels, which are the same for every signature."""

import torch

from sparsebn.backends.gpu.channels import share_channels
from sparsebn.backends.gpu.coefficients import GPU_TABLE_ROWS
from sparsebn.backends.gpu.finalize import from_batch, from_running
from sparsebn.backends.gpu.launch import Dtypes, Step, form_of
from sparsebn.backends.gpu.moments import measure
from sparsebn.backends.gpu.tiles import appetite_for, share_out
from sparsebn.backends.interface import NO_UPDATE, Layout, Update
from sparsebn.backends.tables import REPORT_ROWS
from sparsebn.dtypes import FLOAT32, PRECISIONS, Precision

TABLE = torch.float64
"""The dtype of every table, and of the parts."""


def statistics_of(precision: Precision) -> torch.dtype:
    return torch.float32 if precision.statistics is FLOAT32 else torch.float64


def empty_tables(
    beside: torch.Tensor, channels: int, statistics: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """The table and the report, which `finalizing` fills."""
    table = beside.new_empty(GPU_TABLE_ROWS, channels, dtype=TABLE)
    return table, table.new_empty(REPORT_ROWS, channels, dtype=statistics)


def measuring(processors: int, layout: Layout, x: torch.dtype, exact: bool) -> tuple[Step, int]:
    """For (x, parts). Also gives the number of parts."""
    appetite = appetite_for("measure", x.itemsize, 1, False)
    tiling, grid, extent, part_count = share_out(layout, appetite, processors)
    form = form_of(measure, (x, TABLE), (tiling, exact or x.itemsize == 8))
    return Step(form, grid, extent), part_count


def finalizing(
    processors: int,
    channels: int,
    part_count: int | None,
    parameters: Dtypes,
    epsilon: float | None,
    update: Update | None,
    precision: Precision,
    counting: bool = False,
) -> Step:
    """For (table, report, *parameters). With parts, those come first and a counter comes last."""
    grid, block = share_channels(channels, processors, part_count is not None)
    dtypes = TABLE, statistics_of(precision), *parameters
    if part_count is None:
        form = form_of(from_running, dtypes, (epsilon is None, block))
        return Step(form, grid, (channels, epsilon or 0.0))
    update, counter = update or NO_UPDATE, torch.int64 if counting else None
    form = form_of(from_batch, (TABLE, *dtypes, counter), (update.unbiased, update.in_place, block))
    settings = epsilon or 0.0, update.keep, update.take, _largest(update, parameters, precision)
    return Step(form, grid, (part_count, channels, *settings))


def _largest(update: Update, parameters: Dtypes, precision: Precision) -> float:
    """The largest number that fits wherever the updated statistics go."""
    in_place = update.in_place and parameters[0] is not None
    narrow = torch.float32 in (parameters[:2] if in_place else [statistics_of(precision)])
    return min(update.largest, PRECISIONS["float32" if narrow else "float64"].largest)
