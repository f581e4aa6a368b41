"""Launches each pass for a signature: three kernels in each direction, and two in inference.

To spare the host, a direction's steps are remembered for each layout, so that a call only
allocates and launches. Point clouds seldom repeat a row count, so all that does not depend on it is
remembered apart.
"""

from functools import cache, lru_cache

import torch
import triton.language as tl

from sparsebn.backends.gpu.activations import Fusion
from sparsebn.backends.gpu.channels import for_each_channel, with_parts
from sparsebn.backends.gpu.coefficients import GPU_TABLE_ROWS, fit_lines
from sparsebn.backends.gpu.gradient_sums import sum_gradients
from sparsebn.backends.gpu.input_gradient import input_gradient
from sparsebn.backends.gpu.launch import Dtypes, Form, Interpreter, Launcher, Step, dtypes_of
from sparsebn.backends.gpu.normalize import normalize
from sparsebn.backends.gpu.steps import (
    REMEMBERED,
    TABLE,
    empty_tables,
    finalizing,
    measuring,
    recalling,
    statistics_of,
)
from sparsebn.backends.gpu.tiles import Pattern, appetite_for, for_each_tile, pattern_of, share_out
from sparsebn.backends.gpu.trend import TREND_ROWS, merge_gradients
from sparsebn.backends.interface import Array, Layout, Parameters, Peers, Reserve, Signature, Update
from sparsebn.backends.passes import Backend, Plan
from sparsebn.backends.tables import MOMENT_ROWS, SUM_ROWS, TABLE_ROWS
from sparsebn.dtypes import PRECISIONS


class GpuPlan(Plan):
    def __init__(
        self, backend: Backend, signature: Signature, launch: Launcher | Interpreter
    ) -> None:
        super().__init__(backend, signature)
        self.launch, self.processors, self.wide = launch, launch.processors, signature.is_wide
        name, slope = signature.activation or (None, 0.0)
        smooth = signature.activation is not None and signature.activation.is_smooth
        zero, work = PRECISIONS[signature.y].largest_zero, tl.float64 if self.wide else tl.float32
        self.fusion = Fusion(name, slope, smooth, zero, signature.kept, work)

        self.x, self.y = getattr(torch, signature.x), getattr(torch, signature.y)
        self.residual = getattr(torch, signature.residual) if signature.residual else None
        self.kept = getattr(torch, signature.kept_dtype) if signature.kept_dtype else None
        self.statistics = statistics_of(self.precision)
        self.itemsize = max(dtype.itemsize for dtype in (self.x, self.y, self.residual) if dtype)
        self.backward_reads = 2 if self.kept is None else 3

    def forward(
        self,
        x: Array,
        layout: Layout,
        parameters: Parameters,
        epsilon: float,
        update: Update | None,
        residual: Array | None,
        y: Array,
        peers: Peers | None,
        counter: Array | None,
        reported: bool = True,
    ) -> tuple[Array, Array]:
        if peers is not None:
            return super().forward(
                x, layout, parameters, epsilon, update, residual, y, peers, counter
            )
        report_dtype = self.statistics if reported else None
        steps, part_count = self.forward_steps(
            layout, dtypes_of(parameters), epsilon, update, report_dtype, counter is not None
        )
        table, report = empty_tables(x, layout[1], report_dtype)
        tables, writing = (table, report, *parameters), (x, residual, y, table)
        if part_count is None:
            self.launch(steps, tables, writing)
        else:
            parts = table.new_empty(layout[1], part_count * MOMENT_ROWS)
            self.launch(steps, (x, parts), (parts, *tables, counter), writing)
        return table, report

    def backward(
        self,
        reserve: Reserve,
        table: Array,
        x: Array,
        y_grad: Array,
        kept: Array | None,
        for_parameters: bool,
        x_grad: Array | None,
        residual_grad: Array | None,
    ) -> Array | None:
        table, layout = self._with_lines(table), reserve.layout
        if x_grad is None or reserve.peers is not None or not reserve.batch_statistics:
            outputs = for_parameters, x_grad, residual_grad
            return super().backward(reserve, table, x, y_grad, kept, *outputs)
        steps, part_count, work = self.backward_steps(layout, y_grad.dtype, x_grad.dtype)
        parts = table.new_empty(layout[1], part_count * SUM_ROWS)
        trend, grads = table.new_empty(TREND_ROWS, layout[1], dtype=work), self._empty_grads(table)
        self.launch(
            steps,
            (x, y_grad, kept, table, parts),
            (parts, table, None, *grads, trend),
            (x, y_grad, kept, table, trend, x_grad, residual_grad),
        )
        return grads

    def normalize(
        self, x: Array, layout: Layout, table: Array, residual: Array | None, y: Array
    ) -> None:
        step, _ = share_out(self._normalizing(pattern_of(layout)), layout, self.processors)
        self.launch([step], (x, residual, y, self._with_lines(table)))

    def gradient_sums(
        self,
        x: Array,
        layout: Layout,
        table: Array,
        y_grad: Array,
        kept: Array | None,
        recentre: bool,
    ) -> tuple[Array, Array]:
        form = self._summing(pattern_of(layout), y_grad.dtype, False)
        summing, part_count = share_out(form, layout, self.processors)
        parts = table.new_empty(layout[1], part_count * SUM_ROWS)
        outputs = table.new_empty(SUM_ROWS, layout[1]), *self._empty_grads(table), None
        merging = self._merging(layout[1], dtypes_of(outputs), self.fusion, recentre)
        steps = summing, with_parts(part_count, merging)
        self.launch(steps, (x, y_grad, kept, table, parts), (parts, table, *outputs))
        return outputs[0], outputs[1:3]

    def input_gradient(
        self,
        x: Array,
        layout: Layout,
        table: Array,
        y_grad: Array,
        kept: Array | None,
        sums: Array | None,
        x_grad: Array,
        residual_grad: Array | None,
    ) -> None:
        trend = None
        if sums is not None:
            trend = table.new_empty(TREND_ROWS, layout[1], dtype=self._gradient_work(x_grad.dtype))
            outputs = None, None, None, trend
            merging = self._merging(layout[1], dtypes_of(outputs), None, True)
            self.launch([with_parts(1, merging)], (sums.T.contiguous(), table, *outputs))
        form = self._spreading(pattern_of(layout), y_grad.dtype, x_grad.dtype, trend is not None)
        spreading, _ = share_out(form, layout, self.processors)
        self.launch([spreading], (x, y_grad, kept, table, trend, x_grad, residual_grad))

    @lru_cache(REMEMBERED)  # noqa: B019  # Plans last as long as the process.
    def forward_steps(
        self,
        layout: Layout,
        parameters: Dtypes,
        epsilon: float,
        update: Update | None,
        report: torch.dtype | None,
        counting: bool,
    ) -> tuple[list[Step], int | None]:
        """Also gives the number of parts, if the statistics are the batch's."""
        pattern, processors = pattern_of(layout), self.processors
        writing, _ = share_out(self._normalizing(pattern), layout, processors)
        if update is None:
            return [recalling(layout[1], parameters, epsilon, report), writing], None
        settings = layout[1], parameters, epsilon, update, self.statistics, report, counting
        form = measuring(pattern, self.x, self.is_exact(epsilon))
        summing, part_count = share_out(form, layout, processors)
        merging = with_parts(part_count, finalizing(processors, *settings))
        return [summing, merging, writing], part_count

    @lru_cache(REMEMBERED)  # noqa: B019
    def backward_steps(
        self, layout: Layout, y_grad: torch.dtype, x_grad: torch.dtype
    ) -> tuple[list[Step], int, torch.dtype]:
        """Also gives the number of parts, and the trend's dtype."""
        pattern, processors, work = pattern_of(layout), self.processors, self._gradient_work(x_grad)
        form = self._summing(pattern, y_grad, x_grad.itemsize > self.x.itemsize)
        summing, part_count = share_out(form, layout, processors)
        outputs = None, self.statistics, self.statistics, work
        merging = with_parts(part_count, self._merging(layout[1], outputs, self.fusion, True))
        writing, _ = share_out(self._spreading(pattern, y_grad, x_grad, True), layout, processors)
        return [summing, merging, writing], part_count, work

    @cache  # noqa: B019
    def _normalizing(self, pattern: Pattern) -> Form:
        reads = 1 if self.residual is None else 2
        appetite = appetite_for("write", self.itemsize, reads, self.fusion.smooth)
        dtypes = self.x, self.residual, self.y, TABLE
        return for_each_tile(normalize, dtypes, (self.fusion,), pattern, appetite)

    @cache  # noqa: B019
    def _summing(self, pattern: Pattern, y_grad: torch.dtype, exact: bool) -> Form:
        """`exact` rules out float32."""
        itemsize = max(self.itemsize, y_grad.itemsize)
        appetite = appetite_for("sum", itemsize, self.backward_reads, self.fusion.smooth)
        dtypes = self.x, y_grad, self.kept, TABLE, TABLE
        constants = self.fusion, exact or itemsize == 8
        return for_each_tile(sum_gradients, dtypes, constants, pattern, appetite)

    @cache  # noqa: B019
    def _merging(
        self, channels: int, outputs: Dtypes, fusion: Fusion | None, recentre: bool
    ) -> Step:
        dtypes, constants = (TABLE, TABLE, *outputs), (fusion, recentre)
        return for_each_channel(merge_gradients, dtypes, constants, (channels,), self.processors)

    @cache  # noqa: B019
    def _spreading(
        self, pattern: Pattern, y_grad: torch.dtype, x_grad: torch.dtype, with_trend: bool
    ) -> Form:
        itemsize = max(self.itemsize, y_grad.itemsize, x_grad.itemsize)
        appetite = appetite_for("write", itemsize, self.backward_reads, self.fusion.smooth)
        work = self._gradient_work(x_grad)
        trend = work if with_trend else None
        dtypes = self.x, y_grad, self.kept, TABLE, trend, x_grad, self.residual
        constants = self.fusion, work is torch.float64
        return for_each_tile(input_gradient, dtypes, constants, pattern, appetite)

    def _gradient_work(self, x_grad: torch.dtype) -> torch.dtype:
        return torch.float64 if self.wide or x_grad.itemsize == 8 else torch.float32

    def _empty_grads(self, table: Array) -> tuple[Array, Array]:
        """Two allocations take less time than one and two views of it."""
        scale_grad = table.new_empty(table.shape[1], dtype=self.statistics)
        return scale_grad, torch.empty_like(scale_grad)

    def _with_lines(self, table: Array) -> Array:
        """The table, or a completed copy of one that has only the rows that all backends share."""
        rows, channels = table.shape
        if rows == GPU_TABLE_ROWS:
            return table
        completed = table.new_empty(GPU_TABLE_ROWS, channels)
        completed[:TABLE_ROWS] = table[:TABLE_ROWS]
        self.launch([for_each_channel(fit_lines, (TABLE,), (), (channels,))], (completed,))
        return completed
