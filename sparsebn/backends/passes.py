"""What the core asks of a backend about arithmetic: two passes over the data in each direction.

    moments > finalize > normalize          gradient_sums > input_gradient

Every array that reaches a pass has been checked and is contiguous, with shape (outer, C, inner)
up to a reshape. Parameters are contiguous float32 or float64, unless the backend can read others.
"""

from abc import ABC, abstractmethod
from typing import Protocol

from sparsebn.backends.arrays import Arrays
from sparsebn.backends.interface import (
    Array,
    Layout,
    Parameters,
    Peers,
    Reserve,
    Signature,
    Update,
)
from sparsebn.backends.tables import MOMENT_ROWS
from sparsebn.dtypes import PRECISIONS, Precision

# Deviations whose squares underflow in float32 count for nothing beside a larger epsilon.
MIN_FLOAT32_EPSILON = 1e-25


class NegativeVarianceError(ValueError):
    """Its message is the channels. The core adds what the caller calls the variance."""


class Backend(Arrays, Protocol):
    def moments(self, x: Array, layout: Layout, exact: bool) -> Array:
        """One or more parts' moments, stacked. `exact` rules out float32 partial sums."""

    def finalize(
        self,
        channels: int,
        parts: Array | None,
        parameters: Parameters,
        epsilon: float | None,
        update: Update | None,
        precision: Precision,
    ) -> tuple[Array, Array]:
        """Merge `parts`, guard, update the running statistics, and give (table, report).

        Without parts the parameters' statistics are used. Without epsilon their `variance` is
        already an inverse standard deviation. Without an update nothing is guarded.
        """

    def plan(self, signature: Signature) -> "Plan":
        """Made once for each signature."""


class Plan(ABC):
    """A backend's kernels for one signature.

    `forward` and `backward` here run one pass at a time, so that peers can be heard in between. A
    backend overrides them to do the usual case in one step.
    """

    def __init__(self, backend: Backend, signature: Signature) -> None:
        self.backend, self.signature = backend, signature
        self.precision = PRECISIONS[signature.x]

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
        """Fill `y`, and give (table, report). Without an update, use the running statistics.

        A `counter` is an int64 scalar, to which each update adds 1. A report that is not
        `reported` may be None.
        """
        backend, parts = self.backend, None
        if update is not None:
            parts = backend.moments(x, layout, self.is_exact(epsilon))
            if peers is not None:
                gathered = peers.gather(merge(backend, parts))
                parts = backend.adopt_table(gathered, "the peers' moments")
        table, report = backend.finalize(
            layout[1], parts, parameters, epsilon, update, self.precision
        )
        if counter is not None:
            counter += 1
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
        """Fill the gradients that are given, and give those of scale and bias as a pair."""
        backend, peers = self.backend, reserve.peers
        inputs = x, reserve.layout, table, y_grad, kept
        sums = parameter_grads = None
        if for_parameters or reserve.batch_statistics:
            recentre = reserve.batch_statistics and peers is None
            sums, parameter_grads = self.gradient_sums(*inputs, recentre)
            if peers is not None:
                sums = backend.adopt_table(peers.add(backend.release(sums)), "the peers' sums")
        if x_grad is not None:
            sums = sums if reserve.batch_statistics else None
            self.input_gradient(*inputs, sums, x_grad, residual_grad)
        return parameter_grads

    def is_exact(self, epsilon: float) -> bool:
        """Whether the moments must be summed in float64 from the start."""
        return epsilon < MIN_FLOAT32_EPSILON or self.signature.is_wide

    @abstractmethod
    def normalize(
        self, x: Array, layout: Layout, table: Array, residual: Array | None, y: Array
    ) -> None: ...

    @abstractmethod
    def gradient_sums(
        self,
        x: Array,
        layout: Layout,
        table: Array,
        y_grad: Array,
        kept: Array | None,
        recentre: bool,
    ) -> tuple[Array, Array]:
        """The sums, and the gradients of scale and bias as a pair in the statistics dtype.

        `recentre` says that the table's mean stands for the mean of this very x.
        """

    @abstractmethod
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
        """Without sums the statistics are constants."""


def merge(backend: Backend, parts: Array) -> Array:
    """Stacked partial moments as those of one part, in the caller's kind of array."""
    nothing = None, None, None, None
    table, _ = backend.finalize(parts.shape[1], parts, nothing, 0.0, None, PRECISIONS["float64"])
    return backend.release(table[:MOMENT_ROWS])
