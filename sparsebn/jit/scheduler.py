"""Shares a kernel's chunks among threads.

Each thread has a *seat* with a run of chunks, the same run in every pass, so that the data stays in
its cache. When its run is done it takes chunks from the others, so a slow thread holds up nobody.

OpenMP still waits for every thread at the end, and one that the system has put aside for another
process stalls the call for milliseconds. So the scheduler keeps an account of the time that sharing
has saved and lost. When that is overdrawn it *rests*: each call starts alone, and asks for help
only once it has worked for as long as the last stall took.

All state lies on the *board*: lines of int64 words, one for each of the groups below.
"""

from collections.abc import Callable
from typing import Any

from sparsebn.jit.compiler import Constant, Kernel
from sparsebn.jit.inlining import inlined
from sparsebn.jit.native import (
    atomic_read,
    beyond,
    c_function,
    call_c,
    exchange,
    fence,
    fetch_add,
    words,
)

LINE = 16  # Words, so that no two lines share a cache line on any processor.

# The caller's own words.
BUSY, _REST_UNTIL, _STALL = range(3)
# The addresses of C functions, of which only the clock may be missing, and two constants.
CLOCK, GET_THREADS, SET_THREADS, PARALLEL_FOR, ACQUIRE, RELEASE, CLOCK_ID, ONE = range(16, 24)
# The job. The gate holds 1 while it is open, plus 2 for each worker inside.
_RUN, _JOB, _STEP, _SEATS_TAKEN, _GATE = range(32, 37)
SEATS = 48
# A seat's words: a `timespec`, its run of chunks, what its thread did, and how to wake a worker.
_SECONDS, _NANOSECONDS, _FIRST, _COUNT, _CLAIMED, _WORKED, _FINISHED = range(7)
_CALLS, LOCK, BOARD = range(7, 10)

# In nanoseconds: the stall that a quiet spell pays for, and the longest rest.
_MAX_CREDIT, _MAX_REST = 5_000_000, 250_000_000
_REST_FACTOR = 16  # Time lost is made up by this much rest, so stalls take a sixteenth at most.
_SPINS = 200_000  # About 0.1 ms, in which the next pass finds a worker awake.


@Kernel
def share_out(
    enlist: Constant[Callable[[Any, int, int], None]],
    address: int,
    threads: int,
    chunks: int,
    backwards: int,
    run: int,
    job: int,
) -> int:
    """Call `run(job, chunk, seat)` for every chunk and return 1, or for none and return 0.

    One call at a time has the pool. More would only oversubscribe the cores.
    """
    board = words(address)
    allowed = call_c(board[GET_THREADS], ())
    if allowed < 2 or exchange(board, BUSY, 1):
        return 0

    low, now = 0, _now(board, 0)
    deadline = now + board[_STALL] if now < board[_REST_UNTIL] else now
    while chunks and now < deadline:
        chunks -= 1
        call_c(run, (job, low + backwards * chunks, 0))
        low, now = low + 1 - backwards, _now(board, 0)
        fence()

    if chunks:
        threads = min(threads, allowed)
        seats = min(threads, chunks)
        board[_RUN], board[_JOB] = run, job
        board[_STEP], board[_SEATS_TAKEN] = 1 - 2 * backwards, seats
        for number in range(seats):
            seat = beyond(board, SEATS + number * LINE)
            start, stop = number * chunks // seats, (number + 1) * chunks // seats
            seat[_FIRST], seat[_COUNT] = low + (stop - 1 if backwards else start), stop - start
            seat[_CLAIMED] = seat[_WORKED] = seat[_FINISHED] = 0
        enlist(board, threads, allowed)
        _settle_account(board, chunks, now)
    exchange(board, BUSY, 0)
    return 1


@inlined
def _work(board: Any, number: int) -> None:
    """Run the chunks of one seat, then what is left of the others'."""
    start, finished, seats = _now(board, number), 0, board[_SEATS_TAKEN]
    for turn in range(number, number + seats):
        seat = beyond(board, SEATS + (turn - seats if turn >= seats else turn) * LINE)
        place = fetch_add(seat, _CLAIMED, 1)
        while place < seat[_COUNT]:
            call_c(board[_RUN], (board[_JOB], seat[_FIRST] + place * board[_STEP], number))
            place, finished = fetch_add(seat, _CLAIMED, 1), finished + 1
    fence()
    seat = beyond(board, SEATS + number * LINE)
    seat[_WORKED] += _now(board, number) - start
    seat[_FINISHED] += finished


@inlined
def _settle_account(board: Any, chunks: int, start: int) -> None:
    now = _now(board, 0)
    alone = 1 << 62  # The time that the quickest thread would have needed for all.
    for number in range(board[_SEATS_TAKEN]):
        seat = beyond(board, SEATS + number * LINE)
        if seat[_FINISHED]:
            alone = min(alone, seat[_WORKED] // seat[_FINISHED] * chunks)
    lost = now - start - alone
    stall = board[_STALL] if start < board[_REST_UNTIL] else 0
    board[_STALL] = min(lost if lost > stall else stall, _MAX_REST // _REST_FACTOR)
    # A rest that ended in the past is credit, up to a limit.
    until = now - min(now - board[_REST_UNTIL], _REST_FACTOR * _MAX_CREDIT)
    board[_REST_UNTIL] = min(until + _REST_FACTOR * lost, now + _MAX_REST)


@inlined
def _now(board: Any, number: int) -> int:
    """In nanoseconds. Without a clock it stays 0, and nothing ever rests."""
    seat = beyond(board, SEATS + number * LINE)
    if board[CLOCK]:
        call_c(board[CLOCK], (board[CLOCK_ID], seat))
    now: int = seat[_SECONDS] * 1_000_000_000 + seat[_NANOSECONDS]
    return now


@inlined
def enlist_numba(board: Any, threads: int, allowed: int) -> None:
    """Work on the pool behind `prange`, which on OpenMP is PyTorch's too.

    All `threads` start even if there are fewer seats, since GNU OpenMP ends those that a team
    leaves out. The pool slices an array that starts at address 1 and has one byte for each seat.
    """
    one, seats = beyond(board, ONE), beyond(board, _SEATS_TAKEN)
    call_c(board[PARALLEL_FOR], (c_function(_take_slice), one, seats, one, board, 0, 1, threads))
    call_c(board[SET_THREADS], (allowed,))  # The pool leaves this thread's limit at `threads`.


@inlined
def _take_slice(addresses: int, sizes: int, steps: int, board: int) -> None:
    _work(words(board), words(addresses)[0] - 1)


@inlined
def enlist_workers(board: Any, threads: int, allowed: int) -> None:
    """Work beside the threads that run `worker_function`. Nobody waits for one that comes late."""
    fetch_add(board, _GATE, 1)
    for number in range(1, board[_SEATS_TAKEN]):
        seat = beyond(board, SEATS + number * LINE)
        if fetch_add(seat, _CALLS, 1) < 0:  # Its worker is asleep.
            call_c(board[RELEASE], (seat[LOCK],))
    _work(board, 0)
    fetch_add(board, _GATE, -1)
    while atomic_read(board, _GATE):
        pass


@Kernel
def worker_function() -> int:
    """The address of a C function for a thread to run for ever, given the address of its seat."""
    return c_function(_serve)  # type: ignore[no-any-return]


@inlined
def _serve(address: int) -> None:
    seat = words(address)
    board, number = words(seat[BOARD]), ((address - seat[BOARD]) // 8 - SEATS) // LINE
    while seat[LOCK]:
        for _ in range(_SPINS):
            if atomic_read(seat, _CALLS):
                break
        if fetch_add(seat, _CALLS, -1) == 0:
            call_c(board[ACQUIRE], (seat[LOCK], 1))
        if fetch_add(board, _GATE, 2) & 1 and number < board[_SEATS_TAKEN]:
            _work(board, number)
        fetch_add(board, _GATE, -2)
