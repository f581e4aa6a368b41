"""Launches each pass for a signature: three kernels in each direction, and two in inference."""

import torch
import triton.language as tl

from sparsebn.backends.gpu.activations import Fusion
from sparsebn.backends.gpu.channels import share_channels
from sparsebn.backends.gpu.coefficients import GPU_TABLE_ROWS, fit_lines
from sparsebn.backends.gpu.gradient_sums import sum_gradients
from sparsebn.backends.gpu.input_gradient import input_gradient
from sparsebn.backends.gpu.launch import Interpreter, Launcher
from sparsebn.backends.gpu.normalize import normalize
from sparsebn.backends.gpu.tiles import appetite_for, share_out
from sparsebn.backends.gpu.trend import TREND_ROWS, merge_gradients
from sparsebn.backends.interface import Array, Layout, Reserve, Signature
from sparsebn.backends.passes import Backend, Plan
from sparsebn.backends.tables import SUM_ROWS, TABLE_ROWS
from sparsebn.dtypes import PRECISIONS

Inputs = tuple[Array, Array, Array | None, Array]
"""What both passes of the backward read: x, y_grad, the array that was kept, and the table."""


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
        self.statistics = getattr(torch, self.precision.statistics.name)

        names = filter(None, (signature.x, signature.y, signature.residual))
        self.itemsize = max(getattr(torch, name).itemsize for name in names)
        forward_reads = 1 if signature.residual is None else 2
        self.backward_reads = 2 if signature.kept is None else 3
        self.normalizing = appetite_for("write", self.itemsize, forward_reads, smooth)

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
        table = self._with_lines(table)
        if x_grad is None or reserve.peers is not None or not reserve.batch_statistics:
            outputs = for_parameters, x_grad, residual_grad
            return super().backward(reserve, table, x, y_grad, kept, *outputs)
        layout, inputs = reserve.layout, (x, y_grad, kept, table)
        parts = self._sum(layout, inputs, x_grad.itemsize > x.itemsize)
        grads = table.new_empty(2, layout[1], dtype=self.statistics)
        trend = self._empty_trend(layout, table, x_grad)
        self._merge((parts, table, None, grads, trend), self.fusion, True)
        self._write(layout, inputs, trend, x_grad, residual_grad)
        return grads

    def normalize(
        self, x: Array, layout: Layout, table: Array, residual: Array | None, y: Array
    ) -> None:
        tiling, grid, extent, _ = share_out(layout, self.normalizing, self.processors)
        tensors = x, residual, y, self._with_lines(table)
        self.launch(normalize, grid, tensors, extent, (tiling, self.fusion))

    def gradient_sums(
        self,
        x: Array,
        layout: Layout,
        table: Array,
        y_grad: Array,
        kept: Array | None,
        recentre: bool,
    ) -> tuple[Array, Array]:
        parts = self._sum(layout, (x, y_grad, kept, table), False)
        sums = table.new_empty(SUM_ROWS, layout[1])
        grads = table.new_empty(2, layout[1], dtype=self.statistics)
        self._merge((parts, table, sums, grads, None), self.fusion, recentre)
        return sums, grads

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
            trend = self._empty_trend(layout, table, x_grad)
            self._merge((sums, table, None, None, trend), None, True)
        self._write(layout, (x, y_grad, kept, table), trend, x_grad, residual_grad)

    def _sum(self, layout: Layout, inputs: Inputs, exact: bool) -> Array:
        """Each program's gradient sums, stacked. `exact` rules out float32."""
        itemsize = max(self.itemsize, inputs[1].itemsize)
        appetite = appetite_for("sum", itemsize, self.backward_reads, self.fusion.smooth)
        tiling, grid, extent, part_count = share_out(layout, appetite, self.processors)
        parts = inputs[3].new_empty(part_count * SUM_ROWS, layout[1])
        constants = tiling, self.fusion, exact or itemsize == 8
        self.launch(sum_gradients, grid, (*inputs, parts), extent, constants)
        return parts

    def _merge(self, tensors: tuple[Array, ...], fusion: Fusion | None, recentre: bool) -> None:
        rows, channels = tensors[0].shape
        grid, block = share_channels(channels, self.processors, True)
        sizes = rows // SUM_ROWS, channels
        self.launch(merge_gradients, grid, tensors, sizes, (fusion, recentre, block))

    def _write(
        self,
        layout: Layout,
        inputs: Inputs,
        trend: Array | None,
        x_grad: Array,
        residual_grad: Array | None,
    ) -> None:
        itemsize = max(self.itemsize, inputs[1].itemsize, x_grad.itemsize)
        appetite = appetite_for("write", itemsize, self.backward_reads, self.fusion.smooth)
        tiling, grid, extent, _ = share_out(layout, appetite, self.processors)
        constants = tiling, self.fusion, self.wide or x_grad.itemsize == 8
        tensors = *inputs, trend, x_grad, residual_grad
        self.launch(input_gradient, grid, tensors, extent, constants)

    def _empty_trend(self, layout: Layout, table: Array, x_grad: Array) -> Array:
        dtype = torch.float64 if self.wide or x_grad.itemsize == 8 else torch.float32
        return table.new_empty(TREND_ROWS, layout[1], dtype=dtype)

    def _with_lines(self, table: Array) -> Array:
        """The table, or a completed copy of one that has only the rows that all backends share."""
        rows, channels = table.shape
        if rows == GPU_TABLE_ROWS:
            return table
        completed = table.new_empty(GPU_TABLE_ROWS, channels)
        completed[:TABLE_ROWS] = table[:TABLE_ROWS]
        grid, block = share_channels(channels, self.processors, False)
        self.launch(fit_lines, grid, (completed,), (channels,), (block,))
        return completed
