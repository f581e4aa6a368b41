"""The CPU backend's passes: each picks its kernel's variant, in the narrowest dtypes that work."""

from abc import abstractmethod
from functools import cache
from itertools import product
from math import prod
from typing import Any

import numpy as np

from sparsebn.backends.cpu.copies import MIN_COPIED_ELEMENTS, pack_matrix
from sparsebn.backends.cpu.finalize import CPU_TABLE_ROWS, REJECTED, from_batch, from_running
from sparsebn.backends.cpu.gradient_sums import sum_gradients
from sparsebn.backends.cpu.input_gradient import propagate
from sparsebn.backends.cpu.moments import measure
from sparsebn.backends.cpu.normalize import normalize
from sparsebn.backends.cpu.walk import MIN_CHUNK_ELEMENTS, walker_for
from sparsebn.backends.interface import (
    MOMENT_ROWS,
    NO_UPDATE,
    REPORT_ROWS,
    SUM_ROWS,
    Array,
    Gate,
    Layout,
    Parameters,
    PlainParameters,
    Update,
    largest_statistic,
)
from sparsebn.dtypes import PRECISIONS, Precision, dtype_name, precision_of
from sparsebn.jit import SOLO, Crew, crew_for
from sparsebn.messages import list_channels, warn

_NARROW_FIRST, _WIDE = (np.float32, np.float64), (np.float64,)


class CpuPasses:
    """They take NumPy arrays and tensors alike. Their own tables are NumPy arrays."""

    @staticmethod
    @abstractmethod
    def thread_limit() -> int: ...

    @abstractmethod
    def as_plain(self, vector: Array) -> Array:
        """The vector itself if it is plain, and otherwise a plain copy."""

    @abstractmethod
    def empty_like(self, array: Array, dtype: Any) -> Array: ...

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
        plain: tuple[Any, ...] = parameters
        if type(parameters) is not PlainParameters:
            plain = tuple(v if v is None else self.as_plain(v) for v in parameters)
        dtype = precision.statistics
        table = np.empty((CPU_TABLE_ROWS, channels))
        report = np.empty((REPORT_ROWS, channels), dtype)
        if parts is None:
            if from_running[dtype](plain, table, report, epsilon or 0.0, epsilon is None):
                raise ValueError(f"variance is negative in {_rejected(table)}")
            return table, report

        settings = update or NO_UPDATE
        largest = largest_statistic(parameters, settings.in_place, precision)
        arguments = parts, plain, table, report, epsilon, settings, largest
        if (rejections := from_batch[dtype](*arguments, 0)) and update:
            # The warning comes before the update, since it may have been made an error.
            kept = "" if plain[0] is None else "; the running statistics there were not updated"
            warn(
                f"the batch's statistics are NaN, infinite or too large in {_rejected(table)}{kept}"
            )
            from_batch[dtype](*arguments, rejections)
        if plain is not parameters and settings.in_place:
            for vector, updated in zip(parameters[:2], plain[:2], strict=True):
                if vector is not None and vector is not updated:
                    vector[...] = updated
        return table, report

    def normalize(
        self, x: Array, layout: Layout, table: Array, residual: Array | None, relu: bool, out: Array
    ) -> None:
        walker, crew = walker_for(layout), self.crew(prod(layout))
        addend = None if residual is None else residual.dtype
        for work in _WIDE if x.itemsize == 8 or out.itemsize == 8 else _NARROW_FIRST:
            kernel = normalize[walker, work, relu, x.dtype, addend, out.dtype]
            if kernel(crew, layout, x, table, residual, out):
                break

    def gradient_sums(
        self,
        x: Array,
        layout: Layout,
        table: Array,
        y_grad: Array,
        gate: Gate | None,
        recentre: bool,
    ) -> tuple[Array, Array]:
        walker, crew = walker_for(layout), self.crew(prod(layout))
        output, output_dtype, threshold, gate_works = _gate(x, gate)
        sums = np.empty((SUM_ROWS, layout[1]))
        grads = np.empty((2, layout[1]), precision_of(x.dtype).statistics)
        works = _WIDE if x.itemsize > 2 or y_grad.itemsize > 4 else _NARROW_FIRST
        for work, gate_work in _pairs(works, gate_works):
            kernel = sum_gradients[
                walker, work, gate_work, x.dtype, y_grad.dtype, output_dtype, grads.dtype
            ]
            if kernel(crew, layout, x, y_grad, output, threshold, table, sums, grads, recentre):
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
        walker, crew = walker_for(layout), self.crew(prod(layout))
        output, output_dtype, threshold, gate_works = _gate(x, gate)
        frozen, sums = sums is None, table if sums is None else sums
        passed = None if residual_grad is None else residual_grad.dtype
        dtypes = x.dtype, y_grad.dtype, output_dtype, x_grad.dtype, passed
        works = _WIDE if x.itemsize == 8 or x_grad.itemsize == 8 else _NARROW_FIRST
        for work, gate_work in _pairs(works, gate_works):
            if propagate[walker, work, gate_work, frozen, *dtypes](
                crew, layout, x, y_grad, output, threshold, table, sums, x_grad, residual_grad
            ):
                break

    def packed_quickly(self, array: Array, strides: tuple[int, ...]) -> Array | None:
        """A packed copy of a large matrix with these strides in bytes, or else None."""
        size = array.nbytes // array.itemsize
        if size < MIN_COPIED_ELEMENTS or len(strides) != 2 or 0 in strides:
            return None
        (pitch, stride), misfits = np.divmod(strides, array.itemsize)
        if misfits.any() or dtype_name(array.dtype) not in PRECISIONS:
            return None
        packed = self.empty_like(array, array.dtype)
        arguments = self.crew(size), tuple(array.shape), (pitch, stride), array, packed
        pack_matrix[array.dtype, array.dtype](*arguments)
        return packed

    def crew(self, size: int) -> Crew:
        return SOLO if size < 2 * MIN_CHUNK_ELEMENTS else crew_for(size, self.thread_limit())


def _gate(x: Array, gate: Gate | None) -> tuple[Array | None, Any, float, tuple[Any, ...]]:
    """The output to read and its dtype, the threshold, and the dtypes to recompute it in."""
    if gate is None:
        return None, None, 0.0, (None,)
    if gate.output is not None:
        return gate.output, gate.output.dtype, 0.0, (None,)
    wide = x.itemsize == 8 or gate.precision.name == "float64"
    return None, None, gate.precision.largest_zero, _WIDE if wide else _NARROW_FIRST


@cache
def _pairs(works: tuple[Any, ...], gate_works: tuple[Any, ...]) -> list[tuple[Any, Any]]:
    """The gate widens last, since it must be the forward's."""
    return [(work, gate_work) for gate_work, work in product(gate_works, works)]


def _rejected(table: Array) -> str:
    return list_channels(np.flatnonzero(table[REJECTED]))
