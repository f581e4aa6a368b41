"""Instance and group norm: batch norm's own passes, run on one cloud's rows after another.

The rows are sorted by cloud. Each cloud has a table to itself, and a flag that stays set for as
long as the passes tried on it were too narrow.
"""

from typing import NamedTuple

import numpy as np

from sparsebn.backends.cpu.drivers import Passes
from sparsebn.backends.cpu.finalize import CPU_TABLE_ROWS, Parameters
from sparsebn.backends.tables import (
    OFFSET,
    PIVOT,
    REPORT_ROWS,
    SCALE,
    SUM_1,
    SUM_D,
    SUM_G,
    SUM_GD,
    SUM_ROWS,
    VARIANCE,
)
from sparsebn.jit import (
    Crew,
    Integers,
    Kernel,
    Matrix,
    Table,
    Values,
    address,
    call,
    for_each_chunk,
    free,
    inlined,
    zeros,
)

Crews = tuple[Crew, Crew]
"""The threads that share out the clouds, and those that share each cloud."""

Rows = tuple[Integers, Integers, Integers]
"""The clouds to do, each cloud's bounds, and each cloud's flag."""


class Sizes(NamedTuple):
    channels: int
    group: int
    x_row: int
    """In bytes, as for y and x_grad."""
    y_grad_row: int


@Kernel
def forward(
    passes: Passes,
    crews: Crews,
    rows: Rows,
    sizes: Sizes,
    x: Values,
    y: Values,
    parameters: Parameters,
    tables: Table,
    settings: tuple[float, float, int],
) -> None:
    """`settings` are epsilon, the slope, and how many attempts `measure` may make."""
    arguments = passes, crews[1], rows, sizes, address(x), address(y), parameters, tables, settings
    for_each_chunk(crews[0], len(rows[0]), False, _forward_of_cloud, arguments)


@inlined
def _forward_of_cloud(
    item: int,
    passes: Passes,
    crew: Crew,
    rows: Rows,
    sizes: Sizes,
    x: int,
    y: int,
    parameters: Parameters,
    tables: Table,
    settings: tuple[float, float, int],
) -> None:
    (measure, finalize, normalize), (epsilon, slope, attempts) = passes, settings
    clouds, bounds, flags = rows
    cloud = clouds[item]
    layout = bounds[cloud + 1] - bounds[cloud], sizes.channels, 1
    x, y = x + bounds[cloud] * sizes.x_row, y + bounds[cloud] * sizes.x_row
    table = tables[cloud * CPU_TABLE_ROWS : (cloud + 1) * CPU_TABLE_ROWS]
    for attempt in range(attempts):
        if call(measure, crew, layout, x, table, attempt) == 0:
            _pool_moments(table, sizes.group)
            report = zeros(np.float64, REPORT_ROWS, sizes.channels)
            update = 0.0, 1.0, False, False, np.inf
            call(finalize, table, 1, parameters, table, report, epsilon, update, 0)
            free(report)
            flags[cloud] = call(normalize, crew, layout, x, table, None, y, slope)
            break


@inlined
def _pool_moments(table: Table, group: int) -> None:
    """Give each channel its group's moments. All channels have equally many rows."""
    for first in range(0, table.shape[1] if group > 1 else 0, group):
        pivot, offset, variance = table[PIVOT, first], 0.0, 0.0
        for channel in range(first, first + group):
            table[OFFSET, channel] += table[PIVOT, channel] - pivot
            offset += table[OFFSET, channel]
        offset /= group
        for channel in range(first, first + group):
            gap = table[OFFSET, channel] - offset
            variance += table[VARIANCE, channel] + gap * gap
        for channel in range(first, first + group):
            table[PIVOT, channel], table[OFFSET, channel] = pivot, offset
            table[VARIANCE, channel] = variance / group if variance < np.inf else np.nan


@Kernel
def backward(
    passes: tuple[int, int],
    crews: Crews,
    rows: Rows,
    sizes: Sizes,
    arrays: tuple[Values, Values, Values],
    gate: tuple[float, float],
    tables: Table,
    grads: Matrix,
) -> None:
    """`arrays` are x, y_grad and x_grad. `grads` gets two rows for each cloud."""
    addresses = address(arrays[0]), address(arrays[1]), address(arrays[2])
    arguments = passes, crews[1], rows, sizes, addresses, gate, tables, grads
    for_each_chunk(crews[0], len(rows[0]), True, _backward_of_cloud, arguments)


@inlined
def _backward_of_cloud(
    item: int,
    passes: tuple[int, int],
    crew: Crew,
    rows: Rows,
    sizes: Sizes,
    addresses: tuple[int, int, int],
    gate: tuple[float, float],
    tables: Table,
    grads: Matrix,
) -> None:
    (sum_gradients, input_gradient), (x, y_grad, x_grad) = passes, addresses
    clouds, bounds, flags = rows
    cloud = clouds[item]
    first, layout = bounds[cloud], (bounds[cloud + 1] - bounds[cloud], sizes.channels, 1)
    table = tables[cloud * CPU_TABLE_ROWS : (cloud + 1) * CPU_TABLE_ROWS]
    sums = zeros(np.float64, SUM_ROWS, sizes.channels)
    arrays = x + first * sizes.x_row, y_grad + first * sizes.y_grad_row, None
    inputs = crew, layout, *arrays, *gate, table, sums
    if call(sum_gradients, *inputs, grads[2 * cloud : 2 * cloud + 2], sizes.group == 1, None) == 0:
        _pool_sums(table, sums, sizes.group)
        flags[cloud] = call(input_gradient, *inputs, x_grad + first * sizes.x_row, None)
    free(sums)


@inlined
def _pool_sums(table: Table, sums: Table, group: int) -> None:
    for first in range(0, table.shape[1] if group > 1 else 0, group):
        count, d, g, gd = sums[SUM_1, first] * group, 0.0, 0.0, 0.0
        for channel in range(first, first + group):
            d += sums[SUM_D, channel]
            g += table[SCALE, channel] * sums[SUM_G, channel]
            gd += table[SCALE, channel] * sums[SUM_GD, channel]
        for channel in range(first, first + group):
            sums[SUM_1, channel], sums[SUM_D, channel] = count, d
            sums[SUM_G, channel], sums[SUM_GD, channel] = g, gd
