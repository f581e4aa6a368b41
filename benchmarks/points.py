"""`batch_norm_coo` and its gradient on point features, beside every peer."""

from collections import defaultdict
from statistics import geometric_mean
from typing import Any, NamedTuple

import numpy as np

import sparsebn as sb
from benchmarks.cases import POINT_SHAPES, Case, checker, data_for, random_shapes
from benchmarks.harness import Contender, Race, Trial, summarize
from benchmarks.peers import copy
from benchmarks.report import print_row

MODES: dict[str, dict[str, bool]] = {
    "train": {},
    "train+relu": {"relu": True},
    "train+relu+backward": {"relu": True, "backward": True},
    "infer": {"training": False},
    "infer+relu": {"training": False, "relu": True},
}
_RARER_DTYPES = [(120_000, 4), (62_929, 64), (1500, 256)]
_MIN_BANDWIDTH_BYTES = 4e6
_CACHE_BYTES = 32e6


class Bandwidth(NamedTuple):
    nbytes: int
    share: float
    ceiling: float
    """The ratio to the fastest peer if our passes ran at the copy's bandwidth."""


def ours(case: Case, out: Any = None) -> Trial:
    values, y_grad, mean, variance, scale, bias = data_for(case)
    x = sb.SparseCOO(np.arange(len(values))[None], values)
    is_test, activation = not case.training, "relu" if case.relu else None

    def run() -> tuple[Any, Any]:
        result = sb.batch_norm_coo(
            x, mean, variance, scale, bias, is_test, activation=activation, out=out
        )
        y = result.y
        return y, sb.batch_norm_coo_grad(x, y_grad, result).x_grad if case.backward else y

    return Trial(run, checker(case, lambda result: (result[0].values, result[1].values)))


def ours_into_out(case: Case) -> Trial | None:
    if case.nbytes < _MIN_BANDWIDTH_BYTES:
        return None
    return ours(case, np.empty_like(data_for(case).x))


def main(peers: dict[str, Contender], seed: int, quick: bool) -> None:
    shapes = [*POINT_SHAPES, *random_shapes(seed, 3)]
    cells = [(shape, dtype) for dtype in ("float32", "float16") for shape in shapes]
    cells += [(shape, dtype) for dtype in ("bfloat16", "float64") for shape in _RARER_DTYPES]
    ratios: dict[str, dict[str, float]] = defaultdict(dict)
    bandwidths: dict[str, list[Bandwidth]] = defaultdict(list)

    with Race({"sparsebn": ours, "out=": ours_into_out, "copy": copy, **peers}) as race:
        for shape, dtype in cells[:1] if quick else cells:
            for mode, flags in MODES.items():
                case = Case(shape, dtype, **flags)
                scores = race.run(case)
                note, share = "", None
                if "out=" in scores:
                    passes = 8 if case.backward else 3 if case.training else 2
                    rate = passes * case.nbytes / scores["out="].seconds
                    share = rate / (2 * case.nbytes / scores["copy"].seconds)
                    note = f"{rate / 1e9:4.0f} GB/s, {share:.0%} of copy"
                ratio = print_row(case.cell, mode, scores, peers, note)
                if share is not None:
                    ceiling = ratio * scores["sparsebn"].seconds / scores["out="].seconds / share
                    bandwidths[mode].append(Bandwidth(case.nbytes, share, ceiling))
                groups = [mode, f"{mode}, {dtype}"]
                for group in groups + [f"{mode}, 16+ channels"] * (shape[1] >= 16):
                    ratios[group][case.cell] = ratio

    for mode, flags in MODES.items():
        target = 3 if flags.get("training", True) else 2
        print()
        summarize(mode, ratios[mode], target)
        summarize(f"{mode}, 16+ channels", ratios[f"{mode}, 16+ channels"], 2)
        for dtype in ("float32", "float16"):
            summarize(f"{mode}, {dtype}", ratios[f"{mode}, {dtype}"], target)
        for least in (_MIN_BANDWIDTH_BYTES, _CACHE_BYTES):
            if large := [cell for cell in bandwidths[mode] if cell.nbytes >= least]:
                _, shares, ceilings = zip(*large, strict=True)
                print(
                    f"{mode}, over {least / 1e6:.0f} MB: {geometric_mean(shares):.0%} of the copy's"
                    f" bandwidth (target 80%), worst {min(shares):.0%};"
                    f" all of it would be {geometric_mean(ceilings):.1f}x"
                )
