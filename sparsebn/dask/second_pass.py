"""Computes an array's blocks a second time, so that they need not wait in memory between passes.

`dask.graph_manipulation.bind` is meant for this, but loses the dependencies of delayed blocks.
"""

from collections import Counter
from collections.abc import Iterable
from functools import partial
from typing import Any

import dask
from dask._task_spec import convert_legacy_graph
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import DataNode, Task, TaskRef

from sparsebn.dask.graphs import Blocks

Annotations = dict[str, Any]


def again_after(blocks: Blocks, signal: Any) -> Blocks:
    """Twins of the blocks, whose tasks start once the Delayed `signal` is done.

    They are the blocks themselves if those share work, as after a shuffle, or are in memory
    already, or if the steps of one are annotated to run in different ways.
    """
    graph = convert_legacy_graph(dict(blocks.graph.cull(set(blocks.keys))))
    tasks = {key: node for key, node in graph.items() if not isinstance(node, DataNode)}
    uses = Counter(key for node in tasks.values() for key in node.dependencies if key in tasks)
    if max(uses.values(), default=0) > 1 or not all(key in tasks for key in blocks.keys):
        return blocks

    # The scheduler holds back tasks that wait only for one task of a kind, until a worker is free.
    # With a task for each step, workers would load far ahead of what they can write.
    name = f"reload-{dask.base.tokenize(blocks.keys[0], signal.key)}"
    annotated = _annotations_by_key(blocks.graph)
    twins, layers = [(name, *key[1:]) for key in blocks.keys], dict[str, Any]()
    for key, twin in zip(blocks.keys, twins, strict=True):
        steps = _steps_to(key, tasks)
        annotations = _combined(annotated.get(step, {}) for step in steps)
        if annotations is None:
            return blocks
        shared = list({need for step in steps.values() for need in step.dependencies} - set(steps))
        inputs = map(TaskRef, [signal.key, *shared])
        layer = f"{name}-{dask.base.tokenize(annotations)}" if annotations else name
        if layer not in layers:
            layers[layer] = MaterializedLayer({}, annotations or None)
        layers[layer].mapping[twin] = Task(twin, partial(_compute, steps, key, shared), *inputs)

    earlier = HighLevelGraph.merge(blocks.graph, signal.dask)
    needs = dict.fromkeys(layers, frozenset({*blocks.layers, *signal.__dask_layers__()}))
    merged = HighLevelGraph({**earlier.layers, **layers}, {**earlier.dependencies, **needs})
    return Blocks(twins, merged, list(layers))


def _annotations_by_key(graph: Any) -> dict[Any, Annotations]:
    return {
        key: {kind: how(key) if callable(how) else how for kind, how in layer.annotations.items()}
        for layer in graph.layers.values()
        if layer.annotations
        for key in layer
    }


def _combined(parts: Iterable[Annotations]) -> Annotations | None:
    """None if they contradict each other."""
    combined: Annotations = {}
    for annotations in parts:
        if any(combined.setdefault(kind, how) != how for kind, how in annotations.items()):
            return None
    return combined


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
