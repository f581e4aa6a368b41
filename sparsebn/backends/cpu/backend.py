"""The CPU backend. Its kernels take NumPy arrays and tensors alike, and its tables are NumPy's."""

from abc import abstractmethod
from functools import cache
from math import prod
from typing import Any, cast

import numpy as np

from sparsebn.backends.arrays import inverse_of, order_by_strides
from sparsebn.backends.cpu.copies import MIN_COPIED_ELEMENTS, convert, pack_matrix
from sparsebn.backends.cpu.finalize import CPU_TABLE_ROWS, REJECTED, from_batch, from_running
from sparsebn.backends.cpu.memory import MIN_PLACED_BYTES, row_major_like
from sparsebn.backends.cpu.moments import measure
from sparsebn.backends.cpu.plan import CpuPlan
from sparsebn.backends.cpu.walk import walker_for
from sparsebn.backends.interface import NO_UPDATE, Array, Layout, Parameters, Signature, Update
from sparsebn.backends.numpy_arrays import NumpyArrays
from sparsebn.backends.passes import Backend, NegativeVarianceError, Plan
from sparsebn.backends.tables import MOMENT_ROWS, REPORT_ROWS
from sparsebn.dtypes import PRECISIONS, Precision, dtype_name
from sparsebn.jit import SOLO, Crew, crew_for, thread_limit
from sparsebn.messages import list_channels, warn

_MIN_SHARED_ELEMENTS = 1 << 16  # Less takes about as long as waking another thread does.


class CpuBackend:
    @staticmethod
    @abstractmethod
    def thread_limit() -> int: ...

    @cache  # noqa: B019  # Backends last as long as the process.
    def plan(self, signature: Signature) -> Plan:
        return CpuPlan(cast(Backend, self), signature, self.crew)

    def moments(self, x: Array, layout: Layout, exact: bool) -> Array:
        moments = np.zeros((MOMENT_ROWS, layout[1]))
        if layout[0] and layout[2]:
            walker, crew, attempt = walker_for(layout), self.crew(prod(layout)), 0
            work = np.float64 if exact or x.itemsize == 8 else np.float32
            while measure[walker, work, x.dtype](crew, layout, x, moments, attempt):
                work, attempt = np.float64, attempt + 1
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
        dtype = precision.statistics
        table = np.empty((CPU_TABLE_ROWS, channels))
        report = np.empty((REPORT_ROWS, channels), dtype)
        if parts is None:
            if from_running[dtype](parameters, table, report, epsilon or 0.0, epsilon is None):
                raise NegativeVarianceError(_rejected(table))
            return table, report

        settings = update or NO_UPDATE
        arguments = parts, len(parts) // MOMENT_ROWS, parameters, table, report, epsilon, settings
        if (rejections := from_batch[dtype](*arguments, 0)) and update:
            # The warning comes before the update, since it may have been made an error.
            kept = (
                "" if parameters[0] is None else "; the running statistics there were not updated"
            )
            warn(
                f"the batch's statistics are NaN, infinite or too large in {_rejected(table)}{kept}"
            )
            from_batch[dtype](*arguments, rejections)
        return table, report

    def pack_quickly(self, array: Array, strides: tuple[int, ...], packed: Array) -> bool:
        """Copy a large matrix with these strides in bytes. False for any other array."""
        size = array.nbytes // array.itemsize
        if size < MIN_COPIED_ELEMENTS or len(strides) != 2 or 0 in strides:
            return False
        (pitch, gap), (stride, other_gap) = (divmod(each, array.itemsize) for each in strides)
        if gap or other_gap or dtype_name(array.dtype) not in PRECISIONS:
            return False
        arguments = self.crew(size), tuple(array.shape), (pitch, stride), array, packed
        pack_matrix[array.dtype, array.dtype](*arguments)
        return True

    def crew(self, size: int) -> Crew:
        """The threads for a pass over this many elements."""
        return SOLO if size < _MIN_SHARED_ELEMENTS else crew_for(size, self.thread_limit())


class NumpyBackend(NumpyArrays, CpuBackend):
    thread_limit = staticmethod(thread_limit)

    def pack(self, array: Array) -> Array:
        packed = row_major_like(array, array.dtype)
        if not (array.dtype.isnative and self.pack_quickly(array, array.strides, packed)):
            packed[...] = array
        return packed

    def empty_like(self, array: Array, dtype: Any) -> Array:
        if dtype is array.dtype and array.nbytes < MIN_PLACED_BYTES:
            return np.empty_like(array)
        if array.flags.c_contiguous or not (order := order_by_strides(array.strides)):
            return row_major_like(array, dtype)
        return row_major_like(array.transpose(order), dtype).transpose(inverse_of(order))

    def converted(self, array: Array, precision: Precision) -> Array | None:
        """A packed array of floats in another precision, or None if that may not hold them."""
        target, excess = self.empty_like(array, self.dtype_for(precision)), np.zeros((1, 1))
        layout = (1, 1, array.size)
        kernel = convert[walker_for(layout), array.dtype, target.dtype]
        kernel(self.crew(array.size), layout, array, target, precision.largest, excess)
        return None if excess[0, 0] else target


def _rejected(table: Array) -> str:
    return list_channels(np.flatnonzero(table[REJECTED]))
