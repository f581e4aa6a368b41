"""Decides how many threads of Numba's pool a call may use, and when it must use none."""

import ctypes
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numba
from llvmlite import binding

# Waking the workqueue layer takes tens of microseconds, the others one or two.
_WORKQUEUE_MIN_ELEMENTS = 1 << 20
_PF_FORKNOEXEC = 0x40


class Crew(NamedTuple):
    """The threads that one call may use."""

    threads: int
    parallel_for: int
    """The address of the pool's entry point."""
    busy: int
    """The address of a flag, set while some call has the pool."""


class _Pool(NamedTuple):
    crews: list[Crew]
    current_size: Callable[[], int]
    min_elements: int


SOLO = Crew(1, 0, 0)
_BUSY = ctypes.c_int64(0)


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
    """As many threads as the work, `limit`, OMP_NUM_THREADS and Numba's own setting allow."""
    if limit == 1 or _forked:
        return SOLO
    crews, current_size, min_elements = _pool()
    if elements < min_elements:
        return SOLO
    return crews[min(limit, current_size(), len(crews)) - 1]


@cache
def _pool() -> _Pool:
    torch = sys.modules.get("torch")
    torch_threads = torch and torch.get_num_threads()
    numba.get_num_threads()  # Starts the layer, which resets the OpenMP limit that PyTorch shares.
    if torch and torch.get_num_threads() != torch_threads:
        torch.set_num_threads(torch_threads)

    size = numba.config.NUMBA_NUM_THREADS
    openmp_limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if openmp_limit.isdecimal() and "NUMBA_NUM_THREADS" not in os.environ:
        size = max(1, min(size, int(openmp_limit)))
    entry = binding.address_of_symbol("numba_parallel_for")
    return _Pool(
        [Crew(threads, entry, ctypes.addressof(_BUSY)) for threads in range(1, size + 1)],
        ctypes.PYFUNCTYPE(ctypes.c_int)(binding.address_of_symbol("get_num_threads")),
        _WORKQUEUE_MIN_ELEMENTS if numba.threading_layer() == "workqueue" else 0,
    )


def _imported_after_fork() -> bool:
    try:
        fields_after_name = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return False
    return bool(int(fields_after_name[6]) & _PF_FORKNOEXEC)


def _note_fork() -> None:
    global _forked
    _forked = True


# GNU OpenMP hangs or kills a forked child whose parent has used it, even if only through PyTorch.
_forked = _imported_after_fork()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
