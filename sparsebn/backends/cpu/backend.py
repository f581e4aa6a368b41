"""The CPU backend: picks each kernel's variant and gives it its scratch space."""

from typing import Any

import numpy as np

from sparsebn.backends.cpu.arrays import NumpyArrays
from sparsebn.backends.cpu.finalize import (
    CPU_TABLE_ROWS,
    REJECTED,
    RUNNING_MEAN,
    RUNNING_VARIANCE,
    from_batch,
    from_running,
)
from sparsebn.backends.cpu.formats import LANES
from sparsebn.backends.cpu.gradients import (
    GRADIENT_SUMS,
    TREND_ROWS,
    fit_trend,
    propagate,
    sum_gradients,
)
from sparsebn.backends.cpu.moments import MOMENT_SUMS, measure
from sparsebn.backends.cpu.normalize import LINE_ROWS, fit_line, normalize
from sparsebn.backends.cpu.threads import Crew, crew_for, thread_limit
from sparsebn.backends.cpu.walk import Walk, plan
from sparsebn.backends.interface import (
    BIAS,
    MOMENT_ROWS,
    NO_UPDATE,
    REPORT_ROWS,
    SCALE,
    SUM_ROWS,
    Array,
    Gate,
    Layout,
    Parameters,
    Update,
    largest_statistic,
)
from sparsebn.dtypes import FLOAT32, FLOAT64, Precision, precision_of
from sparsebn.messages import list_channels, warn

# A pass that touches less than this leaves its output in the cache, for whatever reads it next.
_CACHE_BYTES = 24 << 20


class CpuBackend(NumpyArrays):
    thread_limit = staticmethod(thread_limit)

    def moments(self, x: Array, layout: Layout, exact: bool) -> Array:
        walk = plan(layout, True)
        moments = np.zeros((MOMENT_ROWS, walk.channels))
        if walk.size:
            crew, partial = self._crew(walk), (walk.chunks * MOMENT_SUMS, walk.slots)
            work = FLOAT64 if exact or x.itemsize == 8 else FLOAT32
            attempt = 0
            while measure[x.dtype, work](
                crew, walk, x, np.empty((1, walk.slots), work), np.zeros(partial), moments, attempt
            ):
                work, attempt = FLOAT64, attempt + 1
        return moments

    def finalize(
        self,
        channels: int,
        parts: Array | None,
        parameters: Parameters,
        epsilon: float | None,
        update: Update | None,
        precision: Precision,
    ) -> tuple[Array, Array]:
        mean, variance, scale, bias = parameters
        table = np.empty((CPU_TABLE_ROWS, channels))
        table[SCALE] = 1.0 if scale is None else scale
        table[BIAS] = 0.0 if bias is None else bias
        if mean is not None:
            table[RUNNING_MEAN] = mean
            table[RUNNING_VARIANCE] = variance
        report = np.empty((REPORT_ROWS, channels), precision.statistics)

        if parts is None:
            if from_running[report.dtype](table, report, epsilon or 0.0, epsilon is None):
                raise ValueError(f"variance is negative in {_rejected(table)}")
            return table, report

        keep, take, unbiased, in_place = update or NO_UPDATE
        tracking = mean is not None
        largest = largest_statistic(parameters, in_place, precision)
        rejections = from_batch[report.dtype](
            parts, table, report, epsilon, tracking, keep, take, unbiased, largest
        )
        if rejections and update:
            kept = "; the running statistics there were not updated" if tracking else ""
            warn(
                f"the batch's statistics are NaN, infinite or too large in {_rejected(table)}{kept}"
            )
        if mean is not None and variance is not None and in_place:
            mean[...] = table[RUNNING_MEAN]
            variance[...] = table[RUNNING_VARIANCE]
        return table, report

    def normalize(
        self, x: Array, layout: Layout, table: Array, residual: Array | None, relu: bool, out: Array
    ) -> None:
        walk = plan(layout, False)
        line = _line(walk, table, x.itemsize == 8 or out.itemsize == 8)
        normalize[x.dtype, line.dtype, _dtype(residual), out.dtype](
            self._crew(walk), walk, x, line, residual, out, relu, *_writing(walk, out, 2)
        )

    def gradient_sums(
        self,
        x: Array,
        layout: Layout,
        table: Array,
        y_grad: Array,
        gate: Gate | None,
        recentre: bool,
    ) -> tuple[Array, Array]:
        walk = plan(layout, True)
        dtypes, operands = _gated_operands(walk, x, y_grad, table, gate)
        sums = np.empty((SUM_ROWS, walk.channels))
        grads = np.empty((2, walk.channels), precision_of(x.dtype).statistics)
        for work in _work_dtypes(x.itemsize > 2 or y_grad.itemsize > 4):
            means = np.empty((1, walk.slots), work)
            partial = np.zeros((walk.chunks * GRADIENT_SUMS, walk.slots))
            if sum_gradients[*dtypes, work, grads.dtype](
                self._crew(walk), walk, *operands, table, means, partial, sums, grads, recentre
            ):
                break
        return sums, grads

    def input_gradient(
        self,
        x: Array,
        layout: Layout,
        table: Array,
        y_grad: Array,
        gate: Gate | None,
        sums: Array | None,
        x_grad: Array,
        residual_grad: Array | None,
    ) -> None:
        walk = plan(layout, False)
        dtypes, operands = _gated_operands(walk, x, y_grad, table, gate)
        for work in _work_dtypes(x.itemsize == 8 or x_grad.itemsize == 8):
            trend = np.zeros((TREND_ROWS, walk.slots), work)
            if fit_trend[_dtype(sums), work](walk, table, sums, trend):
                break
        writing = _writing(walk, x_grad, 3)
        propagate[*dtypes, work, x_grad.dtype, _dtype(residual_grad)](
            self._crew(walk), walk, *operands, trend, sums is None, x_grad, residual_grad, *writing
        )

    def _crew(self, walk: Walk) -> Crew:
        return crew_for(walk.chunks, walk.size, self.thread_limit())


def _work_dtypes(wide: bool) -> tuple[Any, ...]:
    return (FLOAT64,) if wide else (FLOAT32, FLOAT64)


def _line(walk: Walk, table: Array, wide: bool) -> Array:
    """The forward's coefficients, in float32 if they allow it."""
    for work in _work_dtypes(wide):
        line = np.empty((LINE_ROWS, walk.slots), work)
        if fit_line[work](walk, table, line):
            break
    return line


def _gated_operands(
    walk: Walk, x: Array, y_grad: Array, table: Array, gate: Gate | None
) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The dtypes and arguments that both backward kernels start with."""
    if gate is None:
        return (x.dtype, y_grad.dtype, None, None), (x, y_grad, None, None, 0.0)
    if gate.output is not None:
        return (x.dtype, y_grad.dtype, None, gate.output.dtype), (x, y_grad, None, gate.output, 0.0)
    line = _line(walk, table, x.itemsize == 8 or gate.precision.name == "float64")
    threshold = gate.precision.largest_zero
    return (x.dtype, y_grad.dtype, line.dtype, None), (x, y_grad, line, None, threshold)


def _writing(walk: Walk, out: Array, arrays: int) -> tuple[int, bool]:
    """The strips' height, and whether to stream, for a pass over this many arrays like `out`."""
    height = 64 if walk.width <= LANES else 16 if walk.width <= 4 * LANES else 8
    # A 16-bit vector is half a cache line, which streams badly.
    if arrays * out.nbytes < _CACHE_BYTES or out.itemsize == 2:
        return height, False
    if (walk.width or walk.inner) % LANES == 0 and out.ctypes.data % 64 == 0:
        return height if walk.width <= LANES else 8, True
    # Ordinary stores that miss the cache are fast only in address order.
    return height if walk.width <= LANES else 1, False


def _dtype(array: Array | None) -> Any:
    return None if array is None else array.dtype


def _rejected(table: Array) -> str:
    return list_channels(np.flatnonzero(table[REJECTED]))
