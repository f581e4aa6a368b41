"""Computes an array's blocks a second time, so that they need not wait in memory between passes.

`dask.graph_manipulation.bind` is meant for this, but loses the dependencies of delayed blocks.
"""

from collections import Counter
from functools import partial
from typing import Any

import dask
import dask.array as da
from dask._task_spec import convert_legacy_graph
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, Task, TaskRef


def again_after(x: Any, signal: Any) -> Any:
    """A twin of `x` whose tasks start once the Delayed `signal` is done.

    It is `x` itself if its blocks share work, as after a shuffle, or are in memory already.
    """
    keys = list(dask.core.flatten(x.__dask_keys__()))
    graph = convert_legacy_graph(dict(x.__dask_optimize__(x.dask, x.__dask_keys__())))
    tasks = {key: node for key, node in graph.items() if not isinstance(node, DataNode)}
    uses = Counter(key for node in tasks.values() for key in node.dependencies if key in tasks)
    if max(uses.values(), default=0) > 1 or not all(key in tasks for key in keys):
        return x

    # The scheduler holds back tasks that wait only for one task of a kind, until a worker is free.
    # With a task for each step, workers would load far ahead of what they can write.
    name = f"reload-{dask.base.tokenize(x, signal.key)}"
    layer = {key: node for key, node in graph.items() if key not in tasks}
    for key in keys:
        steps = _steps_to(key, tasks)
        shared = list({need for step in steps.values() for need in step.dependencies} - set(steps))
        twin, inputs = (name, *key[1:]), map(TaskRef, [signal.key, *shared])
        layer[twin] = Task(twin, partial(_compute, steps, key, shared), *inputs)
    merged = HighLevelGraph.from_collections(name, layer, [signal, x])
    return da.Array(merged, name, x.chunks, meta=x._meta)


def _steps_to(key: Any, tasks: dict[Any, Any]) -> dict[Any, Any]:
    """The tasks behind one block, each before those that it needs."""
    steps, pending = {}, [key]
    while pending:
        step = pending.pop()
        steps[step] = tasks[step]
        pending += [need for need in tasks[step].dependencies if need in tasks]
    return steps


def _compute(steps: dict[Any, Any], key: Any, shared: list[Any], _signal: Any, *inputs: Any) -> Any:
    known = dict(zip(shared, inputs, strict=True))
    for name, step in reversed(steps.items()):
        known[name] = step(known)
        for used in step.dependencies & steps.keys():
            del known[used]
    return known[key]
