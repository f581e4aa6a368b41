"""`batch_norm_coo` and its gradient on point features, beside every peer."""

from collections import defaultdict
from statistics import geometric_mean
from typing import Any

import numpy as np

import sparsebn as sb
from benchmarks.cases import (
    LAYER_SHAPES,
    RAW_SHAPES,
    SMALL_SHAPES,
    Case,
    checker,
    data_for,
    group_of,
    random_shapes,
)
from benchmarks.harness import Contender, Race, Trial, summarize, wanted
from benchmarks.peers import copy
from benchmarks.report import print_row

MODES: dict[str, dict[str, Any]] = {
    "train": {},
    "train+relu": {"activation": "relu"},
    "train+relu+backward": {"activation": "relu", "backward": True},
    "infer": {"training": False},
    "infer+relu": {"training": False, "activation": "relu"},
}
_TARGETS = {"train+relu": 3, "train+relu+backward": 4, "infer+relu": 2.5}
_RARER_DTYPES = [(120_000, 4), (62_929, 64), (1500, 256)]
_MIN_BANDWIDTH_BYTES = 4e6
_CACHE_BYTES = 32e6


def ours(case: Case, out: Any = None) -> Trial:
    values, y_grad, mean, variance, scale, bias = data_for(case)
    x = sb.SparseCOO(np.arange(len(values))[None], values)
    is_test, activation = not case.training, case.activation

    def run() -> tuple[Any, Any]:
        result = sb.batch_norm_coo(
            x, mean, variance, scale, bias, is_test, activation=activation, out=out
        )
        y = result.y
        return y, sb.batch_norm_coo_grad(x, y_grad, result).x_grad if case.backward else y

    return Trial(run, checker(case, lambda result: (result[0].values, result[1].values)))


def ours_into_out(case: Case) -> Trial | None:
    if not _MIN_BANDWIDTH_BYTES <= case.nbytes <= _CACHE_BYTES:
        return None
    return ours(case, np.empty_like(data_for(case).x))


def main(peers: dict[str, Contender], seed: int, quick: bool) -> None:
    shapes = [*RAW_SHAPES, *LAYER_SHAPES, *SMALL_SHAPES, *random_shapes(seed, 3)]
    cells = [(shape, dtype) for dtype in ("float32", "float16") for shape in shapes]
    cells += [(shape, dtype) for dtype in ("bfloat16", "float64") for shape in _RARER_DTYPES]
    ratios: dict[tuple[str, ...], dict[str, float]] = defaultdict(dict)
    shares: dict[str, list[float]] = defaultdict(list)

    with Race({"sparsebn": ours, "out=": ours_into_out, "copy": copy, **peers}) as race:
        for shape, dtype in cells[:1] if quick else cells:
            for mode, flags in MODES.items():
                case, note = Case(shape, dtype, **flags), ""
                if not wanted(f"{case.cell} {mode}"):
                    continue
                scores = race.run(case)
                if "out=" in scores:
                    passes = 8 if case.backward else 3 if case.training else 2
                    rate = passes * case.nbytes / scores["out="].seconds
                    shares[dtype].append(rate / (2 * case.nbytes / scores["copy"].seconds))
                    note = f"{rate / 1e9:4.0f} GB/s, {shares[dtype][-1]:.0%} of copy"
                ratio = print_row(case.cell, mode, scores, peers, note)
                ratios[group_of(shape), dtype, mode][case.cell] = ratio

    print()
    for (group, dtype, mode), cell_ratios in sorted(ratios.items()):
        target = _TARGETS.get(mode, 1) if group == "network layers" else 1
        summarize(f"{group}, {dtype}, {mode}", cell_ratios, target)
    for dtype, found in shares.items():
        print(f"{dtype}, 4 to 32 MB, with out=: {geometric_mean(found):.0%} of a copy's bandwidth")
