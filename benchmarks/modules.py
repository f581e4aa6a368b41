"""The PyTorch layer, forward and backward, between real PyTorch ops, beside `nn.BatchNorm1d`."""

import time
from collections import defaultdict
from functools import partial

from benchmarks.cases import POINT_SHAPES, Case, as_tensor, checker, data_for, random_shapes
from benchmarks.harness import Contender, Race, Timed, Trial, summarize
from benchmarks.peers import threads
from benchmarks.report import print_row


def layer_trial(case: Case, ours: bool) -> Trial:
    import torch

    import sparsebn.torch

    torch.set_num_threads(threads())
    x, y_grad, _, _, scale, bias = map(as_tensor, data_for(case))
    layer = (sparsebn.torch.BatchNorm if ours else torch.nn.BatchNorm1d)(case.shape[1])
    layer.load_state_dict({"weight": scale, "bias": bias}, strict=False)
    relu = torch.nn.ReLU(inplace=True)

    def forward(x: torch.Tensor) -> torch.Tensor:
        if not case.relu:
            return layer(x)
        return layer(x, activation="relu") if ours else relu(layer(x))

    def run() -> Timed:
        # The untimed products leave the caches and PyTorch's threads as a real network would.
        hidden = (x * 1).requires_grad_()
        start = time.perf_counter()
        y = forward(hidden)
        seconds = time.perf_counter() - start
        incoming = y_grad * 1
        start = time.perf_counter()
        x_grad, *_ = torch.autograd.grad(y, (hidden, layer.weight, layer.bias), incoming)
        return Timed(seconds + time.perf_counter() - start, (y, x_grad))

    return Trial(run, checker(case, lambda timed: timed.result))


def main(peers: dict[str, Contender], seed: int, quick: bool) -> None:
    shapes = [*POINT_SHAPES, *random_shapes(seed, 3)]
    cells = [
        Case(shape, dtype, backward=True) for dtype in ("float32", "float16") for shape in shapes
    ]
    contenders = {
        "sparsebn": partial(layer_trial, ours=True),
        "eager": partial(layer_trial, ours=False),
    }
    ratios: dict[str, dict[str, float]] = defaultdict(dict)
    with Race(contenders) as race:
        for cell in cells[:1] if quick else cells:
            for mode in ("fused", "unfused"):
                scores = race.run(cell._replace(relu=mode == "fused"))
                ratios[mode][cell.cell] = print_row(cell.cell, mode, scores, ["eager"])
    print()
    summarize("fused, against BatchNorm1d and ReLU", ratios["fused"], 2.5)
    summarize("unfused, against BatchNorm1d", ratios["unfused"], 2)
