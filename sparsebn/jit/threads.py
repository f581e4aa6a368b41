"""Decides how many threads a call may use, and when it must use none, and starts the pool."""

import ctypes
import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numba
from llvmlite import binding

from sparsebn.jit import scheduler
from sparsebn.jit.machine_code import compiler_lock

_PF_FORKNOEXEC = 0x40


class Crew(NamedTuple):
    """The threads that a call may use. It may be kept, since each launch checks the rest."""

    threads: int
    """At most. `numba.set_num_threads`, a busy pool or a fork may leave fewer."""
    scheduler: int
    """The address of `scheduler.share_out`."""
    board: int


SOLO = Crew(1, 0, 0)

_crews: list[Crew] = []


class _Limit(threading.local):
    threads = sys.maxsize


_limit = _Limit()


def thread_limit() -> int:
    return _limit.threads


@contextmanager
def single_threaded() -> Iterator[None]:
    """Keep this thread's calls on NumPy arrays off the pool."""
    before, _limit.threads = _limit.threads, 1
    try:
        yield
    finally:
        _limit.threads = before


def crew_for(elements: int, limit: int) -> Crew:
    """As many threads as `limit`, NUMBA_NUM_THREADS and OMP_NUM_THREADS allow."""
    if limit == 1 or elements < 2 or _forked:
        return SOLO
    if not _crews:
        with compiler_lock:
            _crews[:] = _crews or _start_pool()
    return _crews[min(limit, len(_crews)) - 1]


def _start_pool() -> list[Crew]:
    size = numba.config.NUMBA_NUM_THREADS
    openmp_limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if openmp_limit.isdecimal() and "NUMBA_NUM_THREADS" not in os.environ:
        size = min(size, int(openmp_limit))
    if size < 2:
        return [SOLO]

    _start_numba()
    address = _new_board(size)
    # Numba's workqueue aborts the process if two threads use it at once, and cannot be asked
    # whether the user's own `prange` has it. So threads of our own take its place.
    if numba.threading_layer() == "workqueue":
        _start_workers(address, size)
        share_out = scheduler.share_out.address(scheduler.enlist_workers)
    else:
        share_out = scheduler.share_out.address(scheduler.enlist_numba)
    return [SOLO, *(Crew(threads, share_out, address) for threads in range(2, size + 1))]


def _start_numba() -> None:
    """Start Numba's threading layer, and put back the two settings that this disturbs."""
    torch = sys.modules.get("torch")
    torch_threads = torch and torch.get_num_threads()
    start_method = multiprocessing.get_start_method(allow_none=True)
    numba.get_num_threads()
    if start_method is None:
        multiprocessing.set_start_method(None, force=True)
    if torch and torch.get_num_threads() != torch_threads:
        torch.set_num_threads(torch_threads)


def _new_board(size: int) -> int:
    """Its address. It is never freed, since workers outlive the interpreter."""
    line = 8 * scheduler.LINE
    block = _python("PyMem_RawCalloc", 1, 8 * scheduler.SEATS + (size + 1) * line)
    if not block:
        raise MemoryError("cannot allocate the thread pool")
    address = block + -block % line
    board = _words(address)
    board[scheduler.ONE] = 1
    board[scheduler.PARALLEL_FOR] = binding.address_of_symbol("numba_parallel_for")
    board[scheduler.GET_THREADS] = binding.address_of_symbol("get_num_threads")
    board[scheduler.SET_THREADS] = binding.address_of_symbol("set_num_threads")
    board[scheduler.ACQUIRE] = _address_of(ctypes.pythonapi.PyThread_acquire_lock)
    board[scheduler.RELEASE] = _address_of(ctypes.pythonapi.PyThread_release_lock)
    if hasattr(time, "CLOCK_MONOTONIC"):
        board[scheduler.CLOCK] = _address_of(ctypes.CDLL(None).clock_gettime)
        board[scheduler.CLOCK_ID] = time.CLOCK_MONOTONIC
    return address


def _start_workers(address: int, size: int) -> None:
    """Native threads, which never enter Python. If one cannot start, the others do its work."""
    serve = scheduler.worker_function[()]()
    for number in range(1, size):
        seat = address + 8 * (scheduler.SEATS + number * scheduler.LINE)
        if lock := _python("PyThread_allocate_lock"):
            _python("PyThread_acquire_lock", lock, 1)
            _words(seat)[scheduler.LOCK], _words(seat)[scheduler.BOARD] = lock, address
            _python("PyThread_start_new_thread", serve, seat)


def _python(function: str, *arguments: int) -> int:
    """Call Python's C API, without setting the prototypes that all users of `pythonapi` share."""
    prototype = ctypes.PYFUNCTYPE(ctypes.c_size_t, *[ctypes.c_size_t] * len(arguments))
    return int(prototype((function, ctypes.pythonapi))(*arguments))


def _address_of(function: Any) -> Any:
    return ctypes.cast(function, ctypes.c_void_p).value


def _words(address: int) -> Any:
    return ctypes.cast(address, ctypes.POINTER(ctypes.c_int64))


def _imported_after_fork() -> bool:
    try:
        fields_after_name = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return False
    return bool(int(fields_after_name[6]) & _PF_FORKNOEXEC)


def _note_fork() -> None:
    global _forked
    _forked = True
    if len(_crews) > 1:  # For the crews that callers have kept.
        _words(_crews[-1].board)[scheduler.BUSY] = 1


# GNU OpenMP hangs or kills a forked child whose parent has used it, even if only through PyTorch.
_forked = _imported_after_fork()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
