"""The second forward pass: each value along its channel's line, the residual, the activation."""

from sparsebn.backends.cpu.activations import Function
from sparsebn.backends.cpu.coefficients import LINE_ROWS, Line, along, fit_line, line_of
from sparsebn.backends.cpu.strips import read, should_stream, storing, write
from sparsebn.backends.cpu.walk import STREAMING, Strip, Walker, walk_for
from sparsebn.backends.interface import Layout
from sparsebn.jit import (
    Constant,
    Crew,
    Kernel,
    Matrix,
    Table,
    Values,
    Vector,
    for_each_chunk,
    free,
    inlined,
    rounded_like,
    zeros,
)


@Kernel
def normalize(
    walker: Constant[Walker],
    work: Constant[type],
    function: Constant[Function],
    crew: Crew,
    layout: Layout,
    x: Values,
    table: Table,
    residual: Values | None,
    out: Values,
    slope: float,
) -> int:
    """Gives 1, with nothing written, if `work` is too narrow."""
    walk = walk_for(layout, False)
    line = zeros(work, LINE_ROWS, walk.slots)
    fits = fit_line(walk, table, line)
    visit, arguments = _normalize_strip, (x, line, residual, out, function, slope)
    if fits and should_stream(walk, out, 2):
        for_each_chunk(crew, walk.chunks, True, walker, (walk, STREAMING, visit, arguments))
    elif fits:
        for_each_chunk(crew, walk.chunks, True, walker, (walk, storing(out), visit, arguments))
    free(line)
    return not fits


@inlined
def _normalize_strip(
    strip: Strip,
    x: Values,
    line: Matrix,
    residual: Values | None,
    out: Values,
    function: Function,
    slope: float,
) -> None:
    coefficients = line_of(line, strip)
    for step in range(strip.steps):
        z = before_activation(strip, step, read(x, strip, step), coefficients, residual)
        write(out, strip, step, function(z, slope))


@inlined
def before_activation(
    strip: Strip, step: int, x: Vector, line: Line, residual: Values | None
) -> Vector:
    z = along(line, x)
    if residual is not None:  # A float64 residual is added in float64.
        z = rounded_like(z + read(residual, strip, step), z)
    return z
