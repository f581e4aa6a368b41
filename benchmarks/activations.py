"""Fused GELU and SiLU, forward and backward, beside PyTorch eager and `torch.compile`."""

from collections import defaultdict

from benchmarks.cases import LAYER_SHAPES, Case, random_shapes
from benchmarks.harness import Contender, Race, summarize, wanted
from benchmarks.points import ours
from benchmarks.report import print_row


def main(peers: dict[str, Contender], seed: int, quick: bool) -> None:
    peers = {name: peer for name, peer in peers.items() if name in ("eager", "compile")}
    shapes = [*LAYER_SHAPES[:-1:2], LAYER_SHAPES[-2], *random_shapes(seed, 1)]
    ratios: dict[str, dict[str, float]] = defaultdict(dict)
    with Race({"sparsebn": ours, **peers}) as race:
        for shape in shapes[:1] if quick else shapes:
            for name in ("gelu", "silu"):
                case = Case(shape, "float32", activation=name, backward=True)
                if shape[1] >= 16 and wanted(f"{case.cell} {name}"):
                    ratios[name][case.cell] = print_row(case.cell, name, race.run(case), peers)
    print()
    for name, found in ratios.items():
        summarize(f"{name}, forward and backward", found, 2.5)
