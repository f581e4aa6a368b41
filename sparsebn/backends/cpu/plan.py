"""Picks each pass's kernel for a signature: in float32 first, then in float64 if need be."""

from collections.abc import Callable
from functools import cache
from itertools import product
from typing import Any, cast

import numpy as np

from sparsebn.backends.cpu import drivers
from sparsebn.backends.cpu.activations import FORMULAS
from sparsebn.backends.cpu.finalize import CPU_TABLE_ROWS, from_batch, from_running
from sparsebn.backends.cpu.gradient_sums import sum_gradients
from sparsebn.backends.cpu.input_gradient import input_gradient
from sparsebn.backends.cpu.moments import measure
from sparsebn.backends.cpu.normalize import normalize
from sparsebn.backends.cpu.walk import Walker, walker_for
from sparsebn.backends.interface import (
    NO_UPDATE,
    Array,
    Layout,
    Parameters,
    Peers,
    Reserve,
    Signature,
    Update,
)
from sparsebn.backends.passes import MIN_FLOAT32_EPSILON, Backend, Plan
from sparsebn.backends.tables import REPORT_ROWS, SUM_ROWS
from sparsebn.dtypes import PRECISIONS
from sparsebn.jit import Crew

_NARROW_FIRST, _WIDE = (np.float32, np.float64), (np.float64,)


class CpuPlan(Plan):
    def __init__(self, backend: Backend, signature: Signature, crew: Callable[[int], Crew]) -> None:
        super().__init__(backend, signature)
        activation = signature.activation
        self.crew, self.formula = crew, FORMULAS[activation and activation.name]
        self.slope = activation.slope if activation else 0.0
        self.zero = PRECISIONS[signature.y].largest_zero
        self.works = _WIDE if signature.is_wide else _NARROW_FIRST
        self.gate_works = self.works if activation and signature.kept != "y" else (None,)
        self.kept = signature.kept_dtype
        self.forward_kernels = cache(self._forward_kernels)
        self.backward_kernels = cache(self._backward_kernels)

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
        outer, channels, inner = layout
        size = outer * channels * inner
        if peers is not None or size == 0 or (epsilon < MIN_FLOAT32_EPSILON and update):
            return super().forward(
                x, layout, parameters, epsilon, update, residual, y, peers, counter
            )
        driver, passes = self.forward_kernels(walker_for(layout), update is not None)
        table = np.empty((CPU_TABLE_ROWS, channels))
        report = np.empty((REPORT_ROWS, channels), self.precision.statistics)
        crew, settings, slope = self.crew(size), update or NO_UPDATE, self.slope
        left = driver(
            passes,
            crew,
            layout,
            x,
            residual,
            y,
            parameters,
            counter,
            table,
            report,
            epsilon,
            settings,
            slope,
        )
        if left == drivers.FROM_THE_START:
            return super().forward(
                x, layout, parameters, epsilon, update, residual, y, peers, counter
            )
        if left == drivers.FROM_THE_LAST_PASS:
            self.normalize(x, layout, table, residual, y)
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
        outer, channels, inner = layout = reserve.layout
        from_batch = reserve.batch_statistics
        if x_grad is not None and reserve.peers is None and (from_batch or for_parameters):
            walker, crew = walker_for(layout), self.crew(outer * channels * inner)
            driver, passes = self.backward_kernels(walker, from_batch, y_grad.dtype, x_grad.dtype)
            grads = np.empty((2, channels), self.precision.statistics)
            inputs = crew, layout, x, y_grad, kept, self.slope, self.zero, table
            if not driver(passes, *inputs, from_batch, grads, x_grad, residual_grad):
                return grads
        outputs = for_parameters, x_grad, residual_grad
        return super().backward(reserve, table, x, y_grad, kept, *outputs)

    def normalize(
        self, x: Array, layout: Layout, table: Array, residual: Array | None, y: Array
    ) -> None:
        for work in self.works:
            kernel = normalize[self.normalizing(walker_for(layout), work)]
            if not kernel(self._crew_for(layout), layout, x, table, residual, y, self.slope):
                break

    def gradient_sums(
        self,
        x: Array,
        layout: Layout,
        table: Array,
        y_grad: Array,
        kept: Array | None,
        recentre: bool,
    ) -> tuple[Array, Array]:
        inputs = self._crew_for(layout), layout, x, y_grad, kept, self.slope, self.zero, table
        sums = np.empty((SUM_ROWS, layout[1]))
        grads = np.empty((2, layout[1]), self.precision.statistics)
        for gate_work in self.gate_works:
            variant = self.summing(walker_for(layout), np.float64, gate_work, y_grad.dtype)
            if not sum_gradients[variant](*inputs, sums, grads, recentre, None):
                break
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
        inputs = self._crew_for(layout), layout, x, y_grad, kept, self.slope, self.zero, table
        frozen, dtypes = sums is None, (y_grad.dtype, x_grad.dtype)
        # The gate widens last, since it must be the forward's.
        for gate_work, work in product(self.gate_works, self.gradient_works(x_grad.dtype)):
            variant = self.spreading(walker_for(layout), work, gate_work, frozen, *dtypes)
            outputs = x_grad, residual_grad
            if not input_gradient[variant](*inputs, table if frozen else sums, *outputs):
                break

    def _forward_kernels(self, walker: Walker, training: bool) -> tuple[Any, Any]:
        """The driver and its passes."""
        statistics, work = self.precision.statistics, self.works[0]
        passes = (
            measure.address((walker, work, self.signature.x)) if training else 0,
            (from_batch if training else from_running).address(statistics),
            normalize.address(self.normalizing(walker, work)),
        )
        return drivers.forward[*drivers.ANY * 4, statistics], passes

    def _backward_kernels(
        self, walker: Walker, from_batch: bool, y_grad: Any, x_grad: Any
    ) -> tuple[Any, Any]:
        short = self.signature.x in ("float16", "bfloat16") and x_grad.itemsize == 2
        summed = np.float32 if short and y_grad.itemsize <= 4 else np.float64
        work, gate_work = self.gradient_works(x_grad)[0], self.gate_works[0]
        # A smooth activation's derivative costs more than storing it, where that loses no digits.
        x, y, residual, activation = self.signature
        staged = bool(activation and activation.is_smooth) and x_grad.itemsize >= 4
        summing = self.summing(walker, summed, gate_work, y_grad, x_grad if staged else None)
        if staged:
            ungated = cast(CpuPlan, self.backend.plan(Signature(x, y, residual)))
            spreading = ungated.spreading(walker, work, None, not from_batch, x_grad, x_grad)
        else:
            spreading = self.spreading(walker, work, gate_work, not from_batch, y_grad, x_grad)
        passes = sum_gradients.address(summing), input_gradient.address(spreading), int(staged)
        return drivers.backward[
            *drivers.ANY * 3, self.precision.statistics, *drivers.ANY * 2
        ], passes

    # The keys of the kernels' variants.

    def normalizing(self, walker: Walker, work: type) -> tuple[Any, ...]:
        x, y, residual, _ = self.signature
        return walker, work, self.formula.function, x, residual, y

    def summing(
        self, walker: Walker, work: type, gate_work: Any, y_grad: Any, staged: Any = None
    ) -> tuple[Any, ...]:
        dtypes = self.signature.x, y_grad, self.kept, self.precision.statistics, staged
        return walker, work, gate_work, self.formula.gate, *dtypes

    def spreading(
        self,
        walker: Walker,
        work: type,
        gate_work: Any,
        frozen: bool,
        y_grad: Any,
        x_grad: Any,
        pooled: bool = False,
    ) -> tuple[Any, ...]:
        dtypes = self.signature.x, y_grad, self.kept, x_grad, self.signature.residual
        return walker, work, gate_work, self.formula.gate, frozen, pooled, *dtypes

    def gradient_works(self, x_grad: Any) -> tuple[type, ...]:
        return _WIDE if self.signature.x == "float64" or x_grad.itemsize == 8 else _NARROW_FIRST

    def _crew_for(self, layout: Layout) -> Crew:
        return self.crew(layout[0] * layout[1] * layout[2])
