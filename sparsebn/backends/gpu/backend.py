"""The GPU backend: allocates, and launches on the tensors' device and its current stream.

Nothing here reads a result, so the host never waits and a CUDA graph can capture any call. For
the same reason a non-finite batch raises no warning, and a negative variance gives NaN.
"""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from sparsebn.backends.gpu.gradients import Operands, merge_gradients, propagate, sum_gradients
from sparsebn.backends.gpu.normalize import normalize
from sparsebn.backends.gpu.statistics import Source, from_batch, measure
from sparsebn.backends.gpu.tiles import plan
from sparsebn.backends.interface import (
    NO_UPDATE,
    Array,
    Gate,
    Layout,
    Parameters,
    Update,
    largest_statistic,
)
from sparsebn.backends.tables import MOMENT_ROWS, REPORT_ROWS, SUM_ROWS, TABLE_ROWS
from sparsebn.backends.torch_arrays import Tensors
from sparsebn.dtypes import Precision, precision_of

# 256 threads give each 16 bytes of a 16-bit tile. Left to itself, ptxas spills to save registers.
LAUNCH_OPTIONS = {
    "cuda": {"num_warps": 8, "maxnreg": 255, "enable_fp_fusion": True},
    "hip": {"num_warps": 4, "enable_fp_fusion": True},
}


class GpuBackend(Tensors):
    def moments(self, x: Array, layout: Layout, exact: bool) -> Array:
        grid, tiling, size, part_count = plan(layout, True)
        parts = self._matrix(part_count * MOMENT_ROWS, tiling.channels)
        self.launch(measure, grid, x, parts, tiling, size)
        return parts

    def finalize(
        self,
        channels: int,
        parts: Array | None,
        parameters: Parameters,
        epsilon: float | None,
        update: Update | None,
        precision: Precision,
    ) -> tuple[Array, Array]:
        table = self._matrix(TABLE_ROWS, channels)
        report = self._matrix(REPORT_ROWS, channels, precision)
        source = Source(table, report, *(v if v is None else v.contiguous() for v in parameters))
        if parts is None:
            # The next pass fills both, which saves a launch.
            table.pending = source[1:], -1.0 if epsilon is None else epsilon
            return table, report

        keep, take, unbiased, in_place = update or NO_UPDATE
        largest = largest_statistic(parameters, in_place, precision)
        grid, block = _channel_blocks(channels)
        settings = epsilon, keep, take, largest, unbiased, in_place, block
        self.launch(from_batch, grid, parts, len(parts) // MOMENT_ROWS, source, channels, *settings)
        for vector, packed in zip(parameters[:2], source[2:4], strict=True):
            if in_place and vector is not None and vector is not packed:
                vector.copy_(packed)
        return table, report

    def normalize(
        self, x: Array, layout: Layout, table: Array, residual: Array | None, relu: bool, out: Array
    ) -> None:
        grid, tiling, size, _ = plan(layout, False)
        work = _work(x.itemsize == 8 or out.itemsize == 8)
        self.launch(normalize, grid, x, residual, out, *_source(table), tiling, size, relu, work)

    def gradient_sums(
        self,
        x: Array,
        layout: Layout,
        table: Array,
        y_grad: Array,
        gate: Gate | None,
        recentre: bool,
    ) -> tuple[Array, Array]:
        grid, tiling, size, part_count = plan(layout, True)
        channels = tiling.channels
        operands, threshold, gate_work = _gated(x, y_grad, gate)
        parts = self._matrix(part_count * SUM_ROWS, channels)
        arguments = operands, parts, *_source(table), threshold, tiling, size, gate_work
        self.launch(sum_gradients, grid, *arguments)

        sums = self._matrix(SUM_ROWS, channels)
        grads = self._matrix(2, channels, precision_of(x.dtype))
        blocks, block = _channel_blocks(channels)
        settings = channels, size // channels, recentre, block
        self.launch(merge_gradients, blocks, parts, part_count, table, sums, grads, *settings)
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
        grid, tiling, size, _ = plan(layout, False)
        operands, threshold, gate_work = _gated(x, y_grad, gate)
        work = _work(x.itemsize == 8 or x_grad.itemsize == 8)
        settings = *_source(table), threshold, tiling, size, gate_work, work
        self.launch(propagate, grid, operands, sums, x_grad, residual_grad, *settings)

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any) -> None:
        # On a CPU this is Triton's interpreter, whose NumPy would warn about every NaN.
        on_gpu = self.device.type == "cuda"
        with torch.cuda.device(self.device) if on_gpu else np.errstate(all="ignore"):
            kernel[grid](*arguments, **LAUNCH_OPTIONS["hip" if torch.version.hip else "cuda"])

    def _matrix(self, rows: int, channels: int, values: Precision | None = None) -> Array:
        """In float64, or in the statistics dtype of `values`."""
        wide = values is None or values.statistics.itemsize == 8
        dtype = torch.float64 if wide else torch.float32
        return torch.empty((rows, channels), dtype=dtype, device=self.device)


def _source(table: Array) -> tuple[Source, float]:
    others, epsilon = table.__dict__.pop("pending", ((None,) * 5, 0.0))
    return Source(table, *others), epsilon


def _channel_blocks(channels: int) -> tuple[tuple[int], int]:
    """Few channels have many parts each, and so take a program each."""
    block = 1 if channels <= 32 else 8
    return (triton.cdiv(channels, block),), block


def _work(wide: bool) -> Any:
    return tl.float64 if wide else tl.float32


def _gated(x: Array, y_grad: Array, gate: Gate | None) -> tuple[Operands, float, Any]:
    """The operands, then the threshold and dtype for recomputing the gate, if it has to be."""
    if gate is None or gate.output is not None:
        return Operands(x, y_grad, gate and gate.output), 0.0, None
    work = _work(x.itemsize == 8 or gate.precision.name == "float64")
    return Operands(x, y_grad, None), gate.precision.largest_zero, work
