"""The GPU backend: allocates, and launches on the tensors' device and its current stream.

Nothing here reads a result, so the host never waits and a CUDA graph can capture any call. For
the same reason a non-finite batch raises no warning, and a negative variance gives NaN.
"""

from functools import cache

import torch

from sparsebn.backends.gpu.channels import with_parts
from sparsebn.backends.gpu.launch import Interpreter, Launcher, dtypes_of
from sparsebn.backends.gpu.plan import GpuPlan
from sparsebn.backends.gpu.steps import (
    TABLE,
    empty_tables,
    finalizing,
    measuring,
    recalling,
    statistics_of,
)
from sparsebn.backends.gpu.tiles import pattern_of, share_out
from sparsebn.backends.interface import NO_UPDATE, Array, Layout, Parameters, Signature, Update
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
        form = measuring(pattern_of(layout), x.dtype, exact)
        step, part_count = share_out(form, layout, self.launch.processors)
        parts = torch.empty(layout[1], part_count * MOMENT_ROWS, dtype=TABLE, device=self.device)
        self.launch([step], (x, parts))
        return parts.T

    def finalize(
        self,
        channels: int,
        parts: Array | None,
        parameters: Parameters,
        epsilon: float | None,
        update: Update | None,
        precision: Precision,
    ) -> tuple[Array, Array]:
        beside, statistics = torch.empty(0, device=self.device), statistics_of(precision)
        table, report = empty_tables(beside, channels, statistics)
        tables, dtypes = (table, report, *parameters), dtypes_of(parameters)
        if parts is None:
            self.launch([recalling(channels, dtypes, epsilon, statistics)], tables)
        else:
            settings = channels, dtypes, epsilon or 0.0, update or NO_UPDATE, statistics
            merging = finalizing(self.launch.processors, *settings, report=statistics)
            step = with_parts(len(parts) // MOMENT_ROWS, merging)
            self.launch([step], (parts.T.contiguous(), *tables, None))
        return table, report
