"""The second forward pass: each value along its channel's line, then the residual and the ReLU."""

from sparsebn.backends.cpu.coefficients import LINE_ROWS, along, fit_line, line_of
from sparsebn.backends.cpu.strips import read, should_stream, storing, write
from sparsebn.backends.cpu.walk import STREAMING, Strip, Walker, plan
from sparsebn.backends.interface import Layout
from sparsebn.jit import (
    Constant,
    Crew,
    Kernel,
    Matrix,
    Table,
    Values,
    for_each_chunk,
    free,
    inlined,
    rounded_like,
    where,
    zeros,
)


@Kernel
def normalize(
    walker: Constant[Walker],
    work: Constant[type],
    relu: Constant[bool],
    crew: Crew,
    layout: Layout,
    x: Values,
    table: Table,
    residual: Values | None,
    out: Values,
) -> bool:
    """Says whether `work` was wide enough. If not, nothing was written."""
    walk = plan(layout, False)
    line = zeros(work, LINE_ROWS, walk.slots)
    fits = fit_line(walk, table, line)
    visit, arguments = _normalize_strip, (x, line, residual, out, relu)
    if fits and should_stream(walk, out, 2):
        for_each_chunk(crew, walk.chunks, True, walker, (walk, STREAMING, visit, arguments))
    elif fits:
        for_each_chunk(crew, walk.chunks, True, walker, (walk, storing(out), visit, arguments))
    free(line)
    return fits


@inlined
def _normalize_strip(
    strip: Strip, x: Values, line: Matrix, residual: Values | None, out: Values, relu: bool
) -> None:
    coefficients = line_of(line, strip)
    for step in range(strip.steps):
        y = along(coefficients, read(x, strip, step))
        if residual is not None:  # A float64 residual is added in float64.
            y = rounded_like(y + read(residual, strip, step), line)
        write(out, strip, step, where(y < 0.0, 0.0, y) if relu else y)
