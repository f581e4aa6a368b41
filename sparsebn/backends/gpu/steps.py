"""The steps of the forward's first two kernels, which are the same for every signature."""

from functools import cache, lru_cache

import torch

from sparsebn.backends.gpu.channels import for_each_channel
from sparsebn.backends.gpu.coefficients import GPU_TABLE_ROWS
from sparsebn.backends.gpu.finalize import from_batch, from_running
from sparsebn.backends.gpu.launch import Dtypes, Form, Step
from sparsebn.backends.gpu.moments import measure
from sparsebn.backends.gpu.tiles import Pattern, appetite_for, for_each_tile
from sparsebn.backends.interface import Update
from sparsebn.backends.tables import REPORT_ROWS
from sparsebn.dtypes import FLOAT32, PRECISIONS, Precision

TABLE = torch.float64
"""The dtype of every table, and of the parts."""

REMEMBERED = 1024
"""The limit on each cache whose keys can keep changing, as row counts and momenta do."""


def statistics_of(precision: Precision) -> torch.dtype:
    return torch.float32 if precision.statistics is FLOAT32 else torch.float64


def empty_tables(
    beside: torch.Tensor, channels: int, report: torch.dtype | None
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The table and, given a dtype, the report. `recalling` or `finalizing` fills them."""
    table = beside.new_empty(GPU_TABLE_ROWS, channels, dtype=TABLE)
    return table, None if report is None else table.new_empty(REPORT_ROWS, channels, dtype=report)


@cache
def measuring(pattern: Pattern, x: torch.dtype, exact: bool) -> Form:
    """For (x, parts)."""
    appetite = appetite_for("measure", x.itemsize, 1, False)
    return for_each_tile(measure, (x, TABLE), (exact or x.itemsize == 8,), pattern, appetite)


@lru_cache(REMEMBERED)
def recalling(
    channels: int, parameters: Dtypes, epsilon: float | None, report: torch.dtype | None
) -> Step:
    """For (table, report, *parameters)."""
    dtypes, constants = (TABLE, report, *parameters), (epsilon is None,)
    return for_each_channel(from_running, dtypes, constants, (channels, epsilon or 0.0))


@lru_cache(REMEMBERED)
def finalizing(
    processors: int,
    channels: int,
    parameters: Dtypes,
    epsilon: float,
    update: Update,
    statistics: torch.dtype,
    report: torch.dtype | None,
    counting: bool = False,
) -> Step:
    """For (parts, table, report, *parameters, counter), once it is told how many parts."""
    counter = torch.int64 if counting else None
    dtypes = TABLE, TABLE, report, *parameters, counter
    constants = update.unbiased, update.in_place
    numbers = channels, epsilon, update.keep, update.take, _largest(update, parameters, statistics)
    return for_each_channel(from_batch, dtypes, constants, numbers, processors)


def _largest(update: Update, parameters: Dtypes, statistics: torch.dtype) -> float:
    """The largest number that fits wherever the updated statistics go."""
    in_place = update.in_place and parameters[0] is not None
    narrow = torch.float32 in (parameters[:2] if in_place else [statistics])
    return min(update.largest, PRECISIONS["float32" if narrow else "float64"].largest)
