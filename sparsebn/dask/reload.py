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

    name = f"reload-{dask.base.tokenize(x, signal.key)}"
    twins = {key: (f"step-{name}", number) for number, key in enumerate(tasks)}
    twins |= {key: (name, *key[1:]) for key in keys}
    layer = {key: node for key, node in graph.items() if key not in tasks}
    for key, node in tasks.items():
        needs = list(node.dependencies)
        inputs = [TaskRef(twins.get(need, need)) for need in needs]
        if not any(need in tasks for need in needs):
            inputs.append(TaskRef(signal.key))
        layer[twins[key]] = Task(twins[key], partial(_run, node, needs), *inputs)
    merged = HighLevelGraph.from_collections(name, layer, [signal, x])
    return da.Array(merged, name, x.chunks, meta=x._meta)


def _run(node: Any, needs: list[Any], *inputs: Any) -> Any:
    return node(dict(zip(needs, inputs, strict=False)))  # The signal, if it is last, is left over.
