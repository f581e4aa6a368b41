"""Launches each pass for a signature: three kernels in each direction, and two in inference."""

from typing import Any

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


class GpuPlan(Plan):
    def __init__(
        self,
        backend: Backend,
        signature: Signature,
        launch: Launcher | Interpreter,
        device: torch.device,
    ) -> None:
        super().__init__(backend, signature)
        self.launch, self.device, self.wide = launch, device, signature.is_wide
        name, slope = signature.activation or (None, 0.0)
        zero, work = PRECISIONS[signature.y].largest_zero, _work(self.wide)
        smooth = signature.activation is not None and signature.activation.is_smooth
        self.fusion = Fusion(name, slope, smooth, zero, signature.kept, work)
        self.statistics = getattr(torch, self.precision.statistics.name)

        names = filter(None, (signature.x, signature.y, signature.residual))
        self.itemsize = max(getattr(torch, name).itemsize for name in names)
        arrays = 1 if signature.residual is None else 2
        self.writing = appetite_for("write", self.itemsize, arrays, smooth or self.itemsize == 8)
        self.arrays = 2 if signature.kept is None else 3
        """Those that the backward reads."""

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
        grads, trend = self._matrix(2, layout, self.statistics), self._trend_for(layout, x_grad)
        self._merge(layout, (parts, table, None, grads, trend), self.fusion.work, True)
        self._write(layout, inputs, trend, x_grad, residual_grad)
        return grads

    def normalize(
        self, x: Array, layout: Layout, table: Array, residual: Array | None, y: Array
    ) -> None:
        tiling, grid, extent, _ = share_out(layout, self.writing, self.launch.processors)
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
        sums = self._matrix(SUM_ROWS, layout, torch.float64)
        grads = self._matrix(2, layout, self.statistics)
        self._merge(layout, (parts, table, sums, grads, None), self.fusion.work, recentre)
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
            trend = self._trend_for(layout, x_grad)
            self._merge(layout, (sums, table, None, None, trend), None, True)
        self._write(layout, (x, y_grad, kept, table), trend, x_grad, residual_grad)

    def _sum(self, layout: Layout, inputs: tuple[Array, ...], exact: bool) -> Array:
        """Partial sums of (x, y_grad, kept, table). `exact` rules out float32."""
        itemsize = max(self.itemsize, inputs[1].itemsize)
        wide = exact or itemsize == 8
        appetite = appetite_for("sum", itemsize, self.arrays, wide or self.fusion.smooth)
        tiling, grid, extent, part_count = share_out(layout, appetite, self.launch.processors)
        parts = self._matrix(part_count * SUM_ROWS, layout, torch.float64)
        constants = tiling, self.fusion, _work(wide)
        self.launch(sum_gradients, grid, (*inputs, parts), extent, constants)
        return parts

    def _merge(
        self, layout: Layout, tensors: tuple[Array, ...], centred_in: Any, recentre: bool
    ) -> None:
        grid, block = share_channels(layout[1], self.launch.processors, True)
        sizes = tensors[0].shape[0] // SUM_ROWS, layout[1]
        self.launch(merge_gradients, grid, tensors, sizes, (centred_in, recentre, block))

    def _write(
        self,
        layout: Layout,
        inputs: tuple[Array, ...],
        trend: Array | None,
        x_grad: Array,
        residual_grad: Array | None,
    ) -> None:
        itemsize = max(self.itemsize, inputs[1].itemsize, x_grad.itemsize)
        appetite = appetite_for("write", itemsize, self.arrays, itemsize == 8 or self.fusion.smooth)
        tiling, grid, extent, _ = share_out(layout, appetite, self.launch.processors)
        constants = tiling, self.fusion, _work(self.wide or x_grad.itemsize == 8)
        self.launch(
            input_gradient, grid, (*inputs, trend, x_grad, residual_grad), extent, constants
        )

    def _with_lines(self, table: Array) -> Array:
        """The table, or a completed copy of one that has only the rows that all backends share."""
        rows, channels = table.shape
        if rows == GPU_TABLE_ROWS:
            return table
        completed = table.new_empty(GPU_TABLE_ROWS, channels)
        completed[:TABLE_ROWS] = table[:TABLE_ROWS]
        grid, block = share_channels(channels, self.launch.processors, False)
        self.launch(fit_lines, grid, (completed,), (channels,), (block,))
        return completed

    def _trend_for(self, layout: Layout, x_grad: Array) -> Array:
        wide = self.wide or x_grad.itemsize == 8
        return self._matrix(TREND_ROWS, layout, torch.float64 if wide else torch.float32)

    def _matrix(self, rows: int, layout: Layout, dtype: torch.dtype) -> Array:
        return torch.empty(rows, layout[1], dtype=dtype, device=self.device)


def _work(wide: bool) -> Any:
    return tl.float64 if wide else tl.float32
