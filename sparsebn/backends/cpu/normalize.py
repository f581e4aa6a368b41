"""The second forward pass: each value along its channel's line, then the residual and the ReLU."""

from sparsebn.backends.cpu.compiler import Constant, Kernel, Matrix, Table
from sparsebn.backends.cpu.helpers import inlined
from sparsebn.backends.cpu.launch import for_each_chunk
from sparsebn.backends.cpu.lines import LINE_ROWS, along, fit_line, line_of
from sparsebn.backends.cpu.operands import Values
from sparsebn.backends.cpu.scratch import free, zeros
from sparsebn.backends.cpu.strips import read, should_stream, storing, write
from sparsebn.backends.cpu.threads import Crew
from sparsebn.backends.cpu.vectors import rounded_like, where
from sparsebn.backends.cpu.walk import STREAMING, Strip, Walker, plan
from sparsebn.backends.interface import Layout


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
