"""Kernels that call each other by address."""

import numpy as np
import pytest

from sparsebn.jit import (
    SOLO,
    Constant,
    Crew,
    Kernel,
    Table,
    Values,
    crew_for,
    for_each_chunk,
    free,
    inlined,
    load,
    store,
    zeros,
)
from sparsebn.jit.calls import call


@inlined
def twice(x):
    return x + x


@inlined
def _scale_chunk(chunk, function, x, factor, out):
    store(out, 4 * chunk, 4, function(load(x, 4 * chunk, 4)) * factor)


@Kernel
def scale(
    function: Constant[object],
    crew: Crew,
    x: Values,
    unused: Values | None,
    factor: float,
    backwards: bool,
    table: Table,
    rows: int,
    out: Values,
) -> int:
    free(zeros(np.float64, rows, 1))
    for_each_chunk(crew, 4, backwards, _scale_chunk, (function, x, factor * table[0, 1], out))
    return rows + backwards


@Kernel
def drive(callee: int, crew: Crew, x: Values, table: Table, rows: int, out: Values) -> int:
    return call(callee, crew, x, None, 1.5, True, table, rows, out)


@inlined
def _drive_chunk(chunk, callee, solo, x, table, rows, out):
    call(callee, solo, x, x, 1.5, False, table, rows if chunk == 1 else 1, out)


@Kernel
def drive_in_tasks(
    callee: int, crew: Crew, solo: Crew, x: Values, table: Table, rows: int, out: Values
) -> None:
    for_each_chunk(crew, 2, False, _drive_chunk, (callee, solo, x, table, rows, out))


TABLE = np.array([[0.0, 2.0]])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("limit", [1, 2])
def test_one_driver_serves_every_variant_and_passes_on_failures(dtype, limit):
    callee, crew = scale.address((twice, dtype, None, dtype)), crew_for(1 << 30, limit)
    x, out = np.arange(16, dtype=dtype), np.zeros((2, 16), dtype)
    assert drive["float32", "float32"](callee, crew, x, TABLE, 5, out[0]) == 6
    drive_in_tasks["float32", "float32"](callee, crew, SOLO, x, TABLE, 5, out[1])
    assert (out == 6 * x).all()

    with pytest.raises(MemoryError):
        drive["float32", "float32"](callee, crew, x, TABLE, 1 << 58, out)
    with pytest.raises(MemoryError):
        drive_in_tasks["float32", "float32"](callee, crew, SOLO, x, TABLE, 1 << 58, out)


def test_only_a_kernel_that_returns_an_int_has_an_address():
    with pytest.raises(TypeError, match="drive_in_tasks must return an int"):
        drive_in_tasks.address(("float32", "float32"))
