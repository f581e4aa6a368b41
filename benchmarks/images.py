"""`native_batch_norm` and its backward on images and PointNet batches, in both memory layouts."""

from collections import defaultdict
from typing import Any

from benchmarks.cases import Case, checker, data_for
from benchmarks.harness import Contender, Race, Trial, summarize, wanted
from benchmarks.report import print_row
from sparsebn.dense import native_batch_norm, native_batch_norm_backward

SHAPES = [(32, 64, 56, 56), (8, 256, 14, 14), (64, 512, 7, 7), (32, 64, 1024)]
MODES: dict[str, dict[str, bool]] = {
    "train": {},
    "train+backward": {"backward": True},
    "infer": {"training": False},
}


def ours(case: Case) -> Trial:
    x, y_grad, mean, variance, scale, bias = data_for(case)

    def run() -> tuple[Any, Any]:
        y, *saved = native_batch_norm(x, scale, bias, mean, variance, case.training, 0.1, 1e-5)
        if not case.backward:
            return y, y
        return y, native_batch_norm_backward(y_grad, x, scale, None, None, *saved, True, 1e-5)[0]

    return Trial(run, checker(case, lambda result: result))


def main(peers: dict[str, Contender], seed: int, quick: bool) -> None:
    side = 5 + seed % 40
    shapes = [*SHAPES, (4 + seed % 13, 10 + seed % 90, side, side)]
    cells = [
        Case(shape, dtype, channels_last=last)
        for dtype in ("float32", "float16")
        for shape in shapes
        for last in (False, True)
    ]
    ratios: dict[str, dict[str, float]] = defaultdict(dict)
    with Race({"sparsebn": ours, **peers}) as race:
        for cell in cells[:1] if quick else cells:
            for mode, flags in MODES.items():
                if not wanted(f"{cell.cell} {mode}"):
                    continue
                scores = race.run(cell._replace(**flags))
                ratios[mode][cell.cell] = print_row(cell.cell, mode, scores, peers)
    print()
    for mode in MODES:
        summarize(mode, ratios[mode], 2 if MODES[mode].get("training", True) else 1)
