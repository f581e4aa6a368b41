"""Work whose items differ in size: each thread takes the next item when it is free."""

from typing import Any

import numpy as np
from numba.core import types

from sparsebn.jit.inlining import inlined
from sparsebn.jit.launch import SHARES, for_each_chunk
from sparsebn.jit.primitives import WORD, Site, primitive
from sparsebn.jit.scratch import free, zeros
from sparsebn.jit.threads import Crew

_ITEMS, _WORKERS = range(2)


@inlined
def for_each_item(crew: Crew, count: int, task: Any, arguments: Any) -> None:
    """In a kernel, call `task(item, worker, *arguments)` for each of `count` items.

    `worker` is below `crew.threads`, and no two threads share one, so it can select scratch memory.
    """
    taken = zeros(np.int64, 1, 2)
    for_each_chunk(crew, SHARES, False, _take_turns, (taken, count, task, arguments))
    free(taken)


@inlined
def _take_turns(_chunk: int, taken: Any, count: int, task: Any, arguments: Any) -> None:
    # A thread leaves its first chunk only when no item is left, so it becomes a worker once.
    item = _take(taken, _ITEMS)
    worker = _take(taken, _WORKERS) if item < count else 0
    while item < count:
        task(item, worker, *arguments)
        item = _take(taken, _ITEMS)


@primitive(lambda counters, which: types.intp)
def _take(site: Site, counters: Any, which: Any) -> Any:
    data = site.context.make_array(site.types[0])(site.context, site.builder, counters).data
    return site.builder.atomic_rmw("add", site.builder.gep(data, [which]), WORD(1), "monotonic")
