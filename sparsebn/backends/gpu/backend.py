"""The GPU backend: allocates, and launches on the tensors' device and its current stream.

Nothing here reads a result, so the host never waits and a CUDA graph can capture any call. For
the same reason a non-finite batch raises no warning, and a negative variance gives NaN.
"""

from functools import cache

import torch

from sparsebn.backends.gpu.channels import share_channels
from sparsebn.backends.gpu.coefficients import GPU_TABLE_ROWS
from sparsebn.backends.gpu.finalize import from_batch, from_running
from sparsebn.backends.gpu.launch import Interpreter, Launcher
from sparsebn.backends.gpu.moments import measure
from sparsebn.backends.gpu.plan import GpuPlan
from sparsebn.backends.gpu.tiles import appetite_for, share_out
from sparsebn.backends.interface import NO_UPDATE, Array, Layout, Parameters, Signature, Update
from sparsebn.backends.passes import Plan
from sparsebn.backends.tables import MOMENT_ROWS, REPORT_ROWS
from sparsebn.backends.torch_arrays import TorchArrays
from sparsebn.dtypes import FLOAT32, Precision


class GpuBackend(TorchArrays):
    def __init__(self, device: torch.device, launch: Launcher | Interpreter) -> None:
        super().__init__(device)
        self.launch = launch

    @cache  # noqa: B019  # Backends last as long as the process.
    def plan(self, signature: Signature) -> Plan:
        return GpuPlan(self, signature, self.launch)

    def moments(self, x: Array, layout: Layout, exact: bool) -> Array:
        wide = exact or x.itemsize == 8
        appetite = appetite_for("measure", x.itemsize, 1, False)
        tiling, grid, extent, part_count = share_out(layout, appetite, self.launch.processors)
        rows = part_count * MOMENT_ROWS
        parts = torch.empty(rows, layout[1], dtype=torch.float64, device=self.device)
        self.launch(measure, grid, (x, parts), extent, (tiling, wide))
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
        dtype = torch.float32 if precision.statistics is FLOAT32 else torch.float64
        table = torch.empty(GPU_TABLE_ROWS, channels, dtype=torch.float64, device=self.device)
        report = torch.empty(REPORT_ROWS, channels, dtype=dtype, device=self.device)
        grid, block = share_channels(channels, self.launch.processors, parts is not None)
        if parts is None:
            tensors, numbers = (table, report, *parameters), (channels, epsilon or 0.0)
            self.launch(from_running, grid, tensors, numbers, (epsilon is None, block))
            return table, report

        update = update or NO_UPDATE
        sizes = parts.shape[0] // MOMENT_ROWS, channels
        settings = epsilon or 0.0, update.keep, update.take, update.limit(parameters, precision)
        self.launch(
            from_batch,
            grid,
            (parts.contiguous(), table, report, *parameters),
            sizes + settings,
            (update.unbiased, update.in_place, block),
        )
        return table, report
