"""Dask arrays as tasks and back, in the same way with `array.query-planning` on or off."""

from typing import Any, NamedTuple, Self

import dask
import dask.array as da
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph


class Blocks(NamedTuple):
    """An array's blocks, in row-major order."""

    keys: list[Any]
    graph: Any
    """A HighLevelGraph."""
    layers: list[str]
    """Those of the graph that hold the keys."""

    @classmethod
    def of(cls, x: Any) -> Self:
        keys, graph = list(dask.core.flatten(x.__dask_keys__())), x.__dask_graph__()
        layers = getattr(graph, "layers", {}).values()
        if any(layer.annotations for layer in layers):  # Fusing tasks would drop them.
            return cls(keys, graph, list(x.__dask_layers__()))
        name = f"blocks-{keys[0][0]}"
        tasks = dict(x.__dask_optimize__(graph, keys))
        return cls(keys, HighLevelGraph({name: tasks}, {name: set()}), [name])

    def as_collections(self) -> list[Any]:
        """For the dependencies of a new layer."""
        return [Delayed(self.keys[0], self.graph, layer=layer) for layer in self.layers]


def array_from(name: str, tasks: dict[Any, Any], needs: list[Any], chunks: Any, meta: Any) -> Any:
    """The array whose blocks are `tasks`, which depend on the collections `needs`."""
    graph = HighLevelGraph.from_collections(name, tasks, needs)
    if not da.array_expr_enabled():
        return da.Array(graph, name, chunks, meta=meta)
    # With query planning, Dask has no public way from tasks or from a Delayed to an array.
    from dask.array._array_expr._collection import from_graph

    return from_graph(dict(graph), meta, chunks, list(tasks), name)
