"""How chunks are shared out. A process has one pool for life, so most tests start their own."""

import time

import pytest

from sparsebn.jit import SOLO
from tests.jit.chunks import order_of
from tests.jit.layers import LAYERS, environment_for
from tests.support import run_python

PRELUDE = """
import ctypes, time, numba, pytest
from sparsebn.jit import crew_for, scheduler
from tests.jit.chunks import fail_in_one, hold_up, order_of
crew = crew_for(1 << 30, 99)
board = ctypes.cast(crew.board, ctypes.POINTER(ctypes.c_int64))
def rest(until, stall):
    board[scheduler._REST_UNTIL], board[scheduler._STALL] = until, stall
"""


@pytest.mark.parametrize("chunks", [0, 1, 7])
def test_one_thread_goes_forwards_or_backwards(chunks):
    assert order_of(SOLO, chunks, False) == [*range(chunks)]
    assert order_of(SOLO, chunks, True) == [*range(chunks)][::-1]


@pytest.mark.parametrize("layer", LAYERS)
def test_each_chunk_runs_once_whatever_the_count_and_the_crew(layer):
    code = """
for threads in (2, 3, 5):
    for chunks in [*range(14), 64, 1001]:
        for backwards in (False, True):
            for stall in (0, 300, 3000):  # Rests that end at some point within the call.
                rest(1 << 62, stall)
                order_of(crew_for(1 << 30, threads), chunks, backwards)
rest(1 << 62, 1 << 40)
assert order_of(crew, 9, False) == order_of(crew, 9, True)[::-1] == [*range(9)]

for bad in (0, 6):
    rest(0, 0)
    with pytest.raises(IndexError, match="the bad chunk"):
        fail_in_one[()](crew, 7, bad)
assert not board[scheduler.BUSY]
print(numba.get_num_threads())
"""
    assert run_python(PRELUDE + code, **environment_for(layer, 5)) == "5"


@pytest.mark.parametrize("layer", LAYERS)
def test_a_stuck_thread_loses_the_rest_of_its_run(layer):
    code = """
for slow in (0, 6):
    rest(0, 0)
    workers = hold_up(crew, 12, slow)
    assert set(workers) == {0, 1} and workers[slow + 1] != workers[slow]
"""
    run_python(PRELUDE + code, timeout=60, **environment_for(layer, 2))


@pytest.mark.skipif(not hasattr(time, "CLOCK_MONOTONIC"), reason="needs the clock")
def test_losses_beyond_the_credit_start_a_rest():
    code = """
board[scheduler._SPENT], before = 1 << 40, time.clock_gettime_ns(time.CLOCK_MONOTONIC)
order_of(crew, 4, False)
assert board[scheduler._SPENT] == scheduler._MAX_CREDIT
now = time.clock_gettime_ns(time.CLOCK_MONOTONIC)
assert before < board[scheduler._REST_UNTIL] - scheduler._MAX_REST < now
"""
    run_python(PRELUDE + code, NUMBA_NUM_THREADS="2")
