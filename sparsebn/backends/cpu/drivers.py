"""One compiled call for each direction. The passes come as addresses, so none is compiled twice.

Each driver runs the usual case, in which float32 is enough. It gives 0 once that is done, and
otherwise says where the passes have to take over one at a time.
"""

import numpy as np

from sparsebn.backends.cpu.finalize import Parameters, Settings
from sparsebn.backends.interface import Layout
from sparsebn.backends.tables import SUM_ROWS
from sparsebn.jit import Crew, Kernel, Matrix, Table, Values, address, call, free, words, zeros

FROM_THE_START, FROM_THE_LAST_PASS = 1, 2

ANY = ("float32",)
"""The key for `Values` that a driver only passes on."""

Passes = tuple[int, int, int]


@Kernel
def forward(
    passes: Passes,
    crew: Crew,
    layout: Layout,
    x: Values,
    residual: Values,
    y: Values,
    parameters: Parameters,
    counter: Values,
    table: Table,
    report: Matrix,
    epsilon: float,
    update: Settings,
    slope: float,
) -> int:
    """Without a `measure`, the statistics are the running ones."""
    measure, finalize, normalize = passes
    if measure == 0:
        if call(finalize, parameters, table, report, epsilon, False):
            return FROM_THE_START
    elif call(measure, crew, layout, x, table, 0) or call(
        finalize, table, 1, parameters, table, report, epsilon, update, 0
    ):
        return FROM_THE_START
    if address(counter):
        words(address(counter))[0] += 1
    return FROM_THE_LAST_PASS if call(normalize, crew, layout, x, table, residual, y, slope) else 0


@Kernel
def backward(
    passes: Passes,
    crew: Crew,
    layout: Layout,
    x: Values,
    y_grad: Values,
    kept: Values,
    slope: float,
    zero: float,
    table: Table,
    recentre: bool,
    parameter_grads: Matrix,
    x_grad: Values,
    residual_grad: Values,
) -> int:
    """If `staged`, the first pass leaves the gated gradient in `x_grad` for the second."""
    sum_gradients, input_gradient, staged = passes
    sums = zeros(np.float64, SUM_ROWS, layout[1])
    rest = kept, slope, zero, table, sums
    failed = call(sum_gradients, crew, layout, x, y_grad, *rest, parameter_grads, recentre, x_grad)
    if not failed:
        gradient = x_grad if staged else y_grad
        failed = call(input_gradient, crew, layout, x, gradient, *rest, x_grad, residual_grad)
    free(sums)
    return FROM_THE_START if failed else 0
