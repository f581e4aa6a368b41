"""Runs a plan's kernels on each cloud: sorts the rows, and widens only the clouds that need it."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from sparsebn.backends.cpu import cloud_drivers
from sparsebn.backends.cpu.copies import move_rows
from sparsebn.backends.cpu.drivers import ANY
from sparsebn.backends.cpu.finalize import CPU_TABLE_ROWS, REJECTED, from_batch
from sparsebn.backends.cpu.gradient_sums import sum_gradients
from sparsebn.backends.cpu.input_gradient import input_gradient
from sparsebn.backends.cpu.memory import placed_beside
from sparsebn.backends.cpu.moments import ATTEMPTS, measure
from sparsebn.backends.cpu.normalize import normalize
from sparsebn.backends.cpu.plan import CpuPlan
from sparsebn.backends.cpu.walk import walker_for
from sparsebn.backends.interface import Array, Clouds, Parameters
from sparsebn.backends.passes import MIN_FLOAT32_EPSILON
from sparsebn.jit import SOLO, Integers, Kernel
from sparsebn.messages import list_channels, warn

_DOWN_ROWS = walker_for((1, 1, 1))
_MIN_SHARED_ELEMENTS = (
    1 << 18
)  # A smaller cloud is best left to one thread, in whose cache it fits.


def sorted_clouds(labels: Array, groups: int, epsilon: float) -> Clouds:
    """For a NumPy vector of labels."""
    numbers = np.ascontiguousarray(labels, np.int64)
    if (highest := int(numbers.view(np.uint64).max(initial=0))) > 4 * len(numbers):  # Or negative.
        numbers, highest = np.unique(numbers, return_inverse=True)[1], len(numbers)
    starts = np.zeros(highest + 2, np.int64)
    is_sorted = _count[()](numbers, starts)
    bounds = np.unique(starts)
    if is_sorted:
        return Clouds(labels, groups, epsilon, bounds)
    places = np.empty(len(numbers), np.int64)
    _place[()](numbers, starts, places)
    return Clouds(labels, groups, epsilon, bounds, places)


@Kernel
def _count(labels: Integers, starts: Integers) -> int:
    """Find where each label's rows would start, and whether they are there already."""
    is_sorted, run = True, 0
    for row in range(1, len(labels) + 1):
        if row == len(labels) or labels[row] != labels[run]:
            is_sorted &= row == len(labels) or labels[row] > labels[run]
            starts[labels[run] + 1] += row - run
            run = row
    for label in range(1, len(starts)):
        starts[label] += starts[label - 1]
    return is_sorted


@Kernel
def _place(labels: Integers, starts: Integers, places: Integers) -> None:
    for row in range(len(labels)):
        places[row] = starts[labels[row]]
        starts[labels[row]] += 1


class CloudPlan:
    def __init__(self, plan: CpuPlan, clouds: Clouds) -> None:
        self.plan, self.clouds = plan, clouds
        assert clouds.bounds is not None
        self.bounds = clouds.bounds
        self.count = len(self.bounds) - 1

    def forward(self, x: Array, parameters: Parameters) -> tuple[Array, Array]:
        """y, and the clouds' tables one below the other."""
        plan, epsilon = self.plan, self.clouds.epsilon
        rows = self._sorted(x)
        y = plan.backend.empty_like(x, x.dtype) if rows is x else rows
        tables = np.zeros((max(self.count, 1) * CPU_TABLE_ROWS, x.shape[1]))

        def attempt(measured: type, work: type, *crews_and_rows: Any) -> None:
            passes = (
                measure.address((_DOWN_ROWS, measured, x.dtype)),
                from_batch.address("float64"),
                normalize.address(plan.normalizing(_DOWN_ROWS, work)),
            )
            settings = epsilon, plan.slope, ATTEMPTS if measured is np.float64 else 1
            operands = self._sizes(x, x), rows, y, parameters, tables, settings
            cloud_drivers.forward[ANY * 2](passes, *crews_and_rows, *operands)

        variants: list[tuple[type, type]] = [(np.float64, work) for work in plan.works]
        if len(variants) > 1 and epsilon >= MIN_FLOAT32_EPSILON:
            variants.insert(0, (np.float32, np.float32))
        self._until_done(x.shape[1], (partial(attempt, *variant) for variant in variants))
        if (rejected := tables[REJECTED::CPU_TABLE_ROWS].any(axis=0)).any():
            channels = list_channels(np.flatnonzero(rejected))
            warn(f"a cloud's statistics are NaN or infinite in {channels}")
        return self._unsorted(y, x), tables

    def backward(self, tables: Array, x: Array, y_grad: Array) -> tuple[Array, Array]:
        """x_grad, and the gradients of scale and bias as two rows."""
        plan, sizes = self.plan, self._sizes(x, y_grad)
        rows, gradient = self._sorted(x), self._sorted(y_grad)
        x_grad = plan.backend.empty_like(x, x.dtype) if rows is x else rows
        grads = np.empty((2 * self.count, sizes.channels), plan.precision.statistics)

        def attempt(gate_work: Any, work: type, *crews_and_rows: Any) -> None:
            dtypes, pooled = (y_grad.dtype, x.dtype), sizes.group > 1
            spreading = plan.spreading(_DOWN_ROWS, work, gate_work, False, *dtypes, pooled)
            passes = (
                sum_gradients.address(plan.summing(_DOWN_ROWS, np.float64, gate_work, dtypes[0])),
                input_gradient.address(spreading),
            )
            operands = sizes, (rows, gradient, x_grad), (plan.slope, plan.zero), tables, grads
            cloud_drivers.backward[*ANY * 3, grads.dtype](passes, *crews_and_rows, *operands)

        variants = product(plan.gate_works, plan.works)
        self._until_done(sizes.channels, (partial(attempt, *variant) for variant in variants))
        totals = grads.reshape(-1, 2, sizes.channels).sum(axis=0, dtype=np.float64)
        return self._unsorted(x_grad, x), totals.astype(grads.dtype)

    def _until_done(self, channels: int, attempts: Iterable[Callable[..., None]]) -> None:
        flags = np.ones(self.count, np.int64)
        crew = self.plan.crew(int(self.bounds[-1]) * channels)
        large = (self.bounds[1:] - self.bounds[:-1]) * channels >= _MIN_SHARED_ELEMENTS
        for attempt in attempts:
            for crews, chosen in (((crew, SOLO), ~large), ((SOLO, crew), large)):
                if len(clouds := (flags * chosen).nonzero()[0]):
                    attempt(crews, (clouds, self.bounds, flags))
            if not flags.any():
                break

    def _sizes(self, x: Array, y_grad: Array) -> cloud_drivers.Sizes:
        channels = x.shape[1]
        rows = channels * x.itemsize, channels * y_grad.itemsize
        return cloud_drivers.Sizes(channels, channels // self.clouds.groups, *rows)

    def _sorted(self, array: Array) -> Array:
        """The array itself, or its bytes in a NumPy array, whose memory is reused."""
        if self.clouds.places is None:
            return array
        return self._moved(True, array, placed_beside(array, np.dtype(f"f{array.itemsize}")), array)

    def _unsorted(self, rows: Array, like: Array) -> Array:
        if self.clouds.places is None:
            return rows
        return self._moved(False, rows, self.plan.backend.empty_like(like, like.dtype), like)

    def _moved(self, sorting: bool, source: Array, target: Array, like: Array) -> Array:
        crew = self.plan.crew(like.shape[0] * like.shape[1])
        kernel = move_rows[sorting, like.dtype, like.dtype]
        kernel(crew, like.shape[1], source, self.clouds.places, target)
        return target
