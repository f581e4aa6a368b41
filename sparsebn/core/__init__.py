"""Batch norm itself. Every interface translates its arguments and calls `forward` or `backward`.

Each checks everything before anything is written, then runs the passes of the values' backend.
"""

from typing import Any, NamedTuple

from sparsebn.backends.interface import (
    MOMENT_ROWS,
    Array,
    Backend,
    Gate,
    Parameters,
    Peers,
    Reserve,
    Update,
)
from sparsebn.core.arguments import checked_epsilon
from sparsebn.core.inputs import Batch
from sparsebn.dtypes import PRECISIONS, precision_of

# Deviations whose squares underflow in float32 count for nothing beside a larger epsilon.
_MIN_FLOAT32_EPSILON = 1e-25


class Gradients(NamedTuple):
    """The gradients of batch norm's inputs."""

    x_grad: Any
    scale_grad: Any
    bias_grad: Any
    residual_grad: Any
    """None if the forward had no residual."""


def merge(backend: Backend, parts: Array) -> Array:
    """Stacked partial moments as those of one part, in the caller's kind of array."""
    channels = parts.shape[1]
    table, _ = backend.finalize(channels, parts, Parameters(), 0.0, None, PRECISIONS["float64"])
    return backend.release(table[:MOMENT_ROWS])


def measure(x: Any, axis: int) -> Array:
    """The exact moments of an array, in the caller's kind of array."""
    batch = Batch(x, axis)
    return merge(batch.backend, batch.backend.moments(batch.x, batch.layout, True))


def forward(
    x: Any,
    axis: int,
    mean: Any,
    variance: Any,
    scale: Any,
    bias: Any,
    epsilon: float,
    update: Update | None,
    relu: bool = False,
    residual: Any = None,
    out: Any = None,
    peers: Peers | None = None,
    row_major: bool = False,
) -> tuple[Array, Array, Reserve]:
    """Normalize by the batch's statistics, or by `mean` and `variance` if there is no update.

    Gives (y, report, reserve). `y` has x's axis order in memory, unless it must be `row_major`.
    """
    batch = Batch(x, axis, row_major)
    backend = batch.backend
    epsilon = checked_epsilon(epsilon)
    if (mean is None) != (variance is None):
        raise ValueError("pass both the running mean and the running variance, or neither")
    if mean is None and update is None:
        raise ValueError("running statistics were asked for, but mean and variance are None")
    written = update is not None and update.in_place
    parameters = batch.parameters((mean, variance, scale, bias), written)
    addend = None if residual is None else batch.operand(residual, "residual")
    target, overwrites_x = None, False
    record = backend.recorder(x, scale, bias, residual)
    if out is not None:
        if record:
            raise ValueError("out= would cut y off from autograd: leave it out, or use no_grad()")
        target, overwrites_x = batch.target(out, "out", residual=residual)
    y = batch.buffer_for(target)

    parts = None
    if update is not None:
        exact = epsilon < _MIN_FLOAT32_EPSILON or y.itemsize == 8
        parts = backend.moments(batch.x, batch.layout, exact)
        if peers is not None:
            parts = backend.adopt_table(peers.gather(merge(backend, parts)), "the peers' moments")
    table, report = backend.finalize(
        batch.channels, parts, parameters, epsilon, update, batch.precision
    )
    backend.normalize(batch.x, batch.layout, table, addend, relu, y)

    reserve = Reserve(
        table,
        batch.shape,
        axis,
        batch.precision,
        update is not None,
        precision_of(y.dtype) if relu else None,
        None if addend is None else precision_of(addend.dtype),
        overwrites_x,
        peers,
    )
    y = batch.deliver(y, target, out)
    if record:
        y = record(x, scale, bias, residual, (y, reserve, backward))
    return y, backend.release(report), reserve


def restore(
    x: Any, axis: int, mean: Any, spread: Any, scale: Any, epsilon: float | None, from_batch: bool
) -> Reserve:
    """The reserve of a plain forward, rebuilt from its statistics.

    `spread` is the variance, or without an epsilon the inverse standard deviation.
    """
    batch = Batch(x, axis)
    role = "invstd" if epsilon is None else "variance"
    if mean is None or spread is None:
        raise ValueError(f"the backward needs the mean and the {role} that the forward used")
    parameters = Parameters(
        batch.vector(mean, "mean"), batch.vector(spread, role), batch.vector(scale, "scale")
    )
    epsilon = None if epsilon is None else checked_epsilon(epsilon)
    table, _ = batch.backend.finalize(
        batch.channels, None, parameters, epsilon, None, batch.precision
    )
    return Reserve(table, batch.shape, axis, batch.precision, from_batch)


def backward(
    x: Any,
    y_grad: Any,
    reserve: Reserve,
    y: Any = None,
    for_input: bool = True,
    for_parameters: bool = True,
    out: Any = None,
) -> Gradients:
    """The gradients of the forward that left `reserve`. A ReLU with a residual reads `y`."""
    if reserve.overwrote_x:
        raise ValueError("the forward overwrote x, which its gradient needs: do not pass out=x")
    batch = Batch(x, reserve.axis)
    backend = batch.backend
    if batch.shape != reserve.shape or batch.precision.name != reserve.precision.name:
        raise ValueError(
            f"x is {batch.precision.name} {batch.shape}, "
            f"but the forward ran on {reserve.precision.name} {reserve.shape}"
        )
    table = backend.adopt_table(reserve.table, "the forward's result")
    gradient = batch.operand(y_grad, "y_grad")
    addend, gate = reserve.residual_precision, None
    if reserve.relu_precision is not None:
        gate = Gate(None if addend is None else batch.operand(y, "y"), reserve.relu_precision)
    target = None
    if out is not None:
        target, _ = batch.target(out, "the input's gradient", y_grad=y_grad)

    sums = scale_grad = bias_grad = x_grad = residual_grad = None
    if for_parameters or reserve.batch_statistics:
        peers = reserve.peers
        recentre = reserve.batch_statistics and peers is None
        sums, grads = backend.gradient_sums(batch.x, batch.layout, table, gradient, gate, recentre)
        if peers is not None:
            sums = backend.adopt_table(peers.add(backend.release(sums)), "the peers' sums")
        scale_grad, bias_grad = backend.release(grads[0]), backend.release(grads[1])
    if for_input:
        x_grad = batch.buffer_for(target)
        if addend is not None:
            residual_grad = backend.empty_like(batch.x, backend.dtype_for(addend))
        sums = sums if reserve.batch_statistics else None
        backend.input_gradient(
            batch.x, batch.layout, table, gradient, gate, sums, x_grad, residual_grad
        )
        x_grad = batch.deliver(x_grad, target, out)
        if addend is not None:
            residual_grad = batch.deliver(residual_grad)
    return Gradients(x_grad, scale_grad, bias_grad, residual_grad)
