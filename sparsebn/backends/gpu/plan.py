"""Launches each pass for a signature: three kernels in each direction, and two in inference.

To spare the host, a direction's steps are remembered for each layout, so that a call only
allocates and launches.
"""

from functools import lru_cache

import torch
import triton.language as tl

from sparsebn.backends.gpu.activations import Fusion
from sparsebn.backends.gpu.channels import share_channels
from sparsebn.backends.gpu.coefficients import GPU_TABLE_ROWS, fit_lines
from sparsebn.backends.gpu.gradient_sums import sum_gradients
from sparsebn.backends.gpu.input_gradient import input_gradient
from sparsebn.backends.gpu.launch import Dtypes, Interpreter, Launcher, Step, dtypes_of, form_of
from sparsebn.backends.gpu.normalize import normalize
from sparsebn.backends.gpu.steps import TABLE, empty_tables, finalizing, measuring, statistics_of
from sparsebn.backends.gpu.tiles import appetite_for, share_out
from sparsebn.backends.gpu.trend import TREND_ROWS, merge_gradients
from sparsebn.backends.interface import Array, Layout, Parameters, Peers, Reserve, Signature, Update
from sparsebn.backends.passes import Backend, Plan
from sparsebn.backends.tables import MOMENT_ROWS, SUM_ROWS, TABLE_ROWS
from sparsebn.dtypes import PRECISIONS

_REMEMBERED = 1024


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
    ) -> tuple[Array, Array]:
        if peers is not None:
            return super().forward(
                x, layout, parameters, epsilon, update, residual, y, peers, counter
            )
        steps, part_count = self.forward_steps(
            layout, dtypes_of(parameters), epsilon, update, counter is not None
        )
        table, report = empty_tables(x, layout[1], self.statistics)
        tables, writing = (table, report, *parameters), (x, residual, y, table)
        if part_count is None:
            self.launch(steps, tables, writing)
        else:
            parts = table.new_empty(part_count * MOMENT_ROWS, layout[1])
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
        parts = table.new_empty(part_count * SUM_ROWS, layout[1])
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
        self.launch([self._normalizing(layout)], (x, residual, y, self._with_lines(table)))

    def gradient_sums(
        self,
        x: Array,
        layout: Layout,
        table: Array,
        y_grad: Array,
        kept: Array | None,
        recentre: bool,
    ) -> tuple[Array, Array]:
        summing, part_count = self._summing(layout, y_grad.dtype, False)
        parts = table.new_empty(part_count * SUM_ROWS, layout[1])
        outputs = table.new_empty(SUM_ROWS, layout[1]), *self._empty_grads(table), None
        merging = self._merging(layout, part_count, dtypes_of(outputs), self.fusion, recentre)
        self.launch([summing, merging], (x, y_grad, kept, table, parts), (parts, table, *outputs))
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
            merging = self._merging(layout, 1, dtypes_of(outputs), None, True)
            self.launch([merging], (sums, table, *outputs))
        spreading = self._spreading(layout, y_grad.dtype, x_grad.dtype, trend is not None)
        self.launch([spreading], (x, y_grad, kept, table, trend, x_grad, residual_grad))

    @lru_cache(_REMEMBERED)  # noqa: B019  # Plans last as long as the process.
    def forward_steps(
        self,
        layout: Layout,
        parameters: Dtypes,
        epsilon: float,
        update: Update | None,
        counting: bool,
    ) -> tuple[list[Step], int | None]:
        """Also gives the number of parts, if the statistics are the batch's."""
        steps, part_count = [], None
        if update is not None:
            step, part_count = measuring(self.processors, layout, self.x, self.is_exact(epsilon))
            steps.append(step)
        settings = parameters, epsilon, update, self.precision, counting
        steps.append(finalizing(self.processors, layout[1], part_count, *settings))
        return [*steps, self._normalizing(layout)], part_count

    @lru_cache(_REMEMBERED)  # noqa: B019
    def backward_steps(
        self, layout: Layout, y_grad: torch.dtype, x_grad: torch.dtype
    ) -> tuple[list[Step], int, torch.dtype]:
        """Also gives the number of parts, and the trend's dtype."""
        summing, part_count = self._summing(layout, y_grad, x_grad.itemsize > self.x.itemsize)
        outputs = None, self.statistics, self.statistics, (work := self._gradient_work(x_grad))
        merging = self._merging(layout, part_count, outputs, self.fusion, True)
        return [summing, merging, self._spreading(layout, y_grad, x_grad, True)], part_count, work

    def _normalizing(self, layout: Layout) -> Step:
        reads = 1 if self.residual is None else 2
        appetite = appetite_for("write", self.itemsize, reads, self.fusion.smooth)
        tiling, grid, extent, _ = share_out(layout, appetite, self.processors)
        dtypes = self.x, self.residual, self.y, TABLE
        return Step(form_of(normalize, dtypes, (tiling, self.fusion)), grid, extent)

    def _summing(self, layout: Layout, y_grad: torch.dtype, exact: bool) -> tuple[Step, int]:
        """Also gives the number of parts. `exact` rules out float32."""
        itemsize = max(self.itemsize, y_grad.itemsize)
        appetite = appetite_for("sum", itemsize, self.backward_reads, self.fusion.smooth)
        tiling, grid, extent, part_count = share_out(layout, appetite, self.processors)
        dtypes = self.x, y_grad, self.kept, TABLE, TABLE
        form = form_of(sum_gradients, dtypes, (tiling, self.fusion, exact or itemsize == 8))
        return Step(form, grid, extent), part_count

    def _merging(
        self,
        layout: Layout,
        part_count: int,
        outputs: Dtypes,
        fusion: Fusion | None,
        recentre: bool,
    ) -> Step:
        grid, block = share_channels(layout[1], self.processors, True)
        form = form_of(merge_gradients, (TABLE, TABLE, *outputs), (fusion, recentre, block))
        return Step(form, grid, (part_count, layout[1]))

    def _spreading(
        self, layout: Layout, y_grad: torch.dtype, x_grad: torch.dtype, with_trend: bool
    ) -> Step:
        itemsize = max(self.itemsize, y_grad.itemsize, x_grad.itemsize)
        appetite = appetite_for("write", itemsize, self.backward_reads, self.fusion.smooth)
        tiling, grid, extent, _ = share_out(layout, appetite, self.processors)
        work = self._gradient_work(x_grad)
        trend = work if with_trend else None
        dtypes = self.x, y_grad, self.kept, TABLE, trend, x_grad, self.residual
        form = form_of(input_gradient, dtypes, (tiling, self.fusion, work is torch.float64))
        return Step(form, grid, extent)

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
        grid, block = share_channels(channels, self.processors, False)
        self.launch([Step(form_of(fit_lines, (TABLE,), (block,)), grid, (channels,))], (completed,))
        return completed
