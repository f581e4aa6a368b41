"""Instance and group norm, forward and backward, beside four ways to write them in PyTorch."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from benchmarks.harness import Contender, Race, Trial, summarize, wanted
from benchmarks.peers import threads
from benchmarks.report import print_row

SIZES = [(126_000, 16, 4), (62_929, 64, 8), (25_000, 96, 2), (6000, 128, 16), (60_000, 32, 2000)]
GROUPS = 8
PEERS = ["eager", "compile", "PyG", "loop"]


class Cell(NamedTuple):
    rows: int
    channels: int
    clouds: int
    groups: int
    shuffled: bool


def by_operators(x: Any, batch: Any, weight: Any, bias: Any, cell: Cell) -> Any:
    def mean(values: Any) -> Any:
        sums = values.new_zeros(cell.clouds, values.shape[1]).index_add(0, batch, values)
        means = (sums / counts[:, None]).view(cell.clouds, cell.groups, -1).mean(2, keepdim=True)
        return means.expand(-1, -1, cell.channels // cell.groups).flatten(1)

    counts = x.new_zeros(cell.clouds).index_add(0, batch, x.new_ones(len(x)))
    deviations = x - mean(x).index_select(0, batch)
    gain = (mean(deviations * deviations) + 1e-5).rsqrt() * weight
    return deviations * gain.index_select(0, batch) + bias


def by_loop(x: Any, batch: Any, weight: Any, bias: Any, cell: Cell) -> Any:
    import torch
    from torch.nn import functional

    def alone(rows: Any) -> Any:
        if cell.groups == cell.channels:
            return functional.batch_norm(rows, None, None, weight, bias, True)
        return functional.group_norm(rows.T[None], cell.groups, weight, bias)[0].T

    order = batch.argsort() if cell.shuffled else None
    rows = x if order is None else x.index_select(0, order)
    y = torch.cat([alone(part) for part in rows.split(batch.bincount().tolist())])
    return y if order is None else torch.empty_like(y).index_copy_(0, order, y)


def trial(name: str, cell: Cell) -> Trial | None:
    import torch

    import sparsebn.torch

    torch.set_num_threads(threads())
    torch.manual_seed(0)
    x, y_grad = torch.randn(2, cell.rows, cell.channels)
    batch = torch.randint(cell.clouds, (cell.rows,))
    x, batch = x.requires_grad_(), batch if cell.shuffled else batch.sort().values
    layer: Any = sparsebn.torch.GroupNorm(cell.groups, cell.channels)
    forward: Callable[..., Any] = layer
    if name == "PyG":
        from torch_geometric.nn import InstanceNorm

        if cell.groups < cell.channels:  # It has no group norm.
            return None
        layer = InstanceNorm(cell.channels, affine=True)
        forward = partial(layer, batch_size=cell.clouds)
    elif name != "sparsebn":
        torch.compiler.reset()
        function = by_loop if name == "loop" else by_operators
        function = torch.compile(function, dynamic=False) if name == "compile" else function
        forward = partial(function, weight=layer.weight, bias=layer.bias, cell=cell)

    def run() -> Any:
        y = forward(x, batch)
        return y, torch.autograd.grad(y, (x, layer.weight, layer.bias), y_grad)

    def error(result: Any) -> float:
        return (result[0] - by_operators(x.double(), batch, 1, 0, cell)).abs().max().item()

    return Trial(run, error)


def main(peers: dict[str, Contender], seed: int, quick: bool) -> None:
    sizes = [*SIZES, (2000 + seed * 11 % 90_000, GROUPS * (2 + seed % 20), 2 + seed % 50)]
    ratios: dict[str, dict[str, float]] = defaultdict(dict)
    with Race({name: partial(trial, name) for name in ("sparsebn", *PEERS)}) as race:
        for rows, channels, clouds in sizes[:1] if quick else sizes:
            for norm, groups in (("instance", channels), ("group", GROUPS)):
                for order in ("grouped", "shuffled"):
                    label, mode = f"({rows}, {channels}), {clouds} clouds", f"{norm}, {order}"
                    if wanted(f"{label} {mode}"):
                        scores = race.run(Cell(rows, channels, clouds, groups, order == "shuffled"))
                        ratios[mode][label] = print_row(label, mode, scores, PEERS)
    print()
    for mode, found in ratios.items():
        summarize(mode, found, 3)
