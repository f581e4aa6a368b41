"""How chunks are shared out. A process has one pool for life, so most tests start their own."""

import numpy as np
import pytest

from sparsebn.jit import SOLO, Kernel, scheduler
from sparsebn.jit.native import words
from tests.jit.chunks import order_of
from tests.jit.layers import LAYERS, environment_for
from tests.support import run_python

PRELUDE = """
import ctypes, numba, pytest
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
if board[scheduler.CLOCK]:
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


@Kernel
def settle(address: int, alone: int, elapsed: int) -> None:
    board = words(address)
    board[scheduler.SEATS + scheduler._WORKED] = alone
    scheduler._settle_account(board, 1, scheduler._now(board, 0) - elapsed)


def test_repeated_stalls_start_a_rest_and_gains_or_time_end_it():
    board = np.zeros(scheduler.SEATS + scheduler.LINE, np.int64)  # Its clock is set by hand.
    board[[scheduler._SEATS_TAKEN, scheduler.SEATS + scheduler._FINISHED]] = 1

    def rest_and_stall(second, alone, elapsed):
        """All in milliseconds, but for the `second` at which the call ends."""
        board[scheduler.SEATS + scheduler._SECONDS] = second
        settle[()](board.ctypes.data, alone * 10**6, elapsed * 10**6)
        rest = max(0, board[scheduler._REST_UNTIL] - second * 10**9)
        return rest / 1e6, board[scheduler._STALL] / 1e6

    assert rest_and_stall(10, alone=1, elapsed=5) == (0, 4)
    assert rest_and_stall(10, alone=1, elapsed=5) == (48, 4)
    assert rest_and_stall(10, alone=5, elapsed=6) == (64, 4)
    assert rest_and_stall(10, alone=20, elapsed=10)[0] == 0
    assert rest_and_stall(100, alone=1, elapsed=60_000) == (250, 15.625)  # A suspended process.
    assert rest_and_stall(101, alone=1, elapsed=2) == (0, 1)
