"""Kernels that show how their chunks were run."""

import numpy as np

from sparsebn.jit import Crew, Integers, Kernel, for_each_chunk, inlined
from sparsebn.jit.launch import for_each_item
from sparsebn.jit.native import atomic_read, fetch_add, words


@inlined
def _count(chunk, counts, order, clock):
    counts[chunk + 1] += 1
    order[chunk] = fetch_add(words(clock), 0, 1)


@Kernel
def _count_all(
    crew: Crew, chunks: int, backwards: bool, counts: Integers, order: Integers, clock: int
) -> None:
    for_each_chunk(crew, chunks, backwards, _count, (counts, order, clock))


def order_of(crew, chunks, backwards):
    """When each chunk ran. Each must run once, and no other at all."""
    counts, order, clock = (np.zeros(size, np.int64) for size in (chunks + 2, chunks, 1))
    _count_all[()](crew, chunks, backwards, counts, order, clock.ctypes.data)
    assert counts.tolist() == [0, *[1] * chunks, 0]
    return order.tolist()


@inlined
def _wait(chunk, worker, slow, workers, finished):
    workers[chunk] = worker
    while chunk == slow and atomic_read(words(finished), 0) < len(workers) - 1:
        pass
    fetch_add(words(finished), 0, 1)


@Kernel
def _wait_in_one(crew: Crew, workers: Integers, slow: int, finished: int) -> None:
    for_each_item(crew, len(workers), _wait, (slow, workers, finished))


def hold_up(crew, chunks, slow):
    """Who ran each chunk. Returns only if the others run while one thread is stuck in `slow`."""
    workers, finished = np.zeros(chunks, np.int64), np.zeros(1, np.int64)
    _wait_in_one[()](crew, workers, slow, finished.ctypes.data)
    return workers.tolist()


@inlined
def _fail(chunk, bad):
    if chunk == bad:
        raise IndexError("the bad chunk")


@Kernel
def fail_in_one(crew: Crew, chunks: int, bad: int) -> None:
    for_each_chunk(crew, chunks, False, _fail, (bad,))
