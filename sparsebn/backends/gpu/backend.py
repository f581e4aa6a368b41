"""The GPU backend: allocates, and launches on the tensors' device and its current stream.

Nothing here reads a result, so the host never waits and a CUDA graph can capture any call. For
the same reason a non-finite batch raises no warning, and a negative variance gives NaN.
"""

from functools import cache

import torch

from sparsebn.backends.gpu.launch import Interpreter, Launcher, Tensors, dtypes_of
from sparsebn.backends.gpu.plan import GpuPlan
from sparsebn.backends.gpu.steps import TABLE, empty_tables, finalizing, measuring, statistics_of
from sparsebn.backends.interface import Array, Layout, Parameters, Signature, Update
from sparsebn.backends.passes import Plan
from sparsebn.backends.tables import MOMENT_ROWS
from sparsebn.backends.torch_arrays import TorchArrays, is_packed_16_bit
from sparsebn.dtypes import Precision


class GpuBackend(TorchArrays):
    def __init__(self, device: torch.device, launch: Launcher | Interpreter) -> None:
        super().__init__(device)
        self.launch = launch

    @cache  # noqa: B019  # Backends last as long as the process.
    def plan(self, signature: Signature) -> Plan:
        return GpuPlan(self, signature, self.launch)

    def as_parameter(self, vector: Array, written: bool) -> Array:
        """The kernels read 16-bit floats too, which spares a half model two launches."""
        if written or not is_packed_16_bit(vector):
            return super().as_parameter(vector, written)
        return vector

    def moments(self, x: Array, layout: Layout, exact: bool) -> Array:
        step, part_count = measuring(self.launch.processors, layout, x.dtype, exact)
        parts = torch.empty(part_count * MOMENT_ROWS, layout[1], dtype=TABLE, device=self.device)
        self.launch([step], (x, parts))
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
        beside = torch.empty(0, device=self.device)
        table, report = empty_tables(beside, channels, statistics_of(precision))
        tensors: Tensors = table, report, *parameters
        part_count = None
        if parts is not None:
            tensors = parts.contiguous(), *tensors, None
            part_count = parts.shape[0] // MOMENT_ROWS
        settings = dtypes_of(parameters), epsilon, update, precision
        self.launch([finalizing(self.launch.processors, channels, part_count, *settings)], tensors)
        return table, report
