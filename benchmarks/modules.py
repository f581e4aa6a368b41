"""The PyTorch layer between real PyTorch operators, beside `nn.BatchNorm1d`."""

import time
from collections import defaultdict
from functools import partial
from itertools import product
from typing import Any

from benchmarks.cases import Case, as_tensor, checker, data_for
from benchmarks.harness import Contender, Race, Timed, Trial, summarize, wanted
from benchmarks.peers import activation_function, threads
from benchmarks.report import print_row

SHAPES = [(100, 16), (100, 256), (400, 256), (1500, 64), (1500, 256), (6000, 128)]
SHAPES += [(25_000, 96), (60_000, 32)]
MODES: dict[str, dict[str, Any]] = {
    "training": {"backward": True},
    "inference": {"training": False},
    "training+relu": {"backward": True, "activation": "relu"},
    "inference+relu": {"training": False, "activation": "relu"},
}


def layer_trial(cell: tuple[Case, bool], ours: bool) -> Trial:
    """The cell says whether the layer is cast to the input's dtype, as by `model.half()`."""
    import torch

    import sparsebn.torch

    case, cast = cell
    torch.set_num_threads(threads())
    x, y_grad, mean, variance, scale, bias = map(as_tensor, data_for(case))
    layer = (sparsebn.torch.BatchNorm if ours else torch.nn.BatchNorm1d)(case.shape[1])
    state = {"weight": scale, "bias": bias, "running_mean": mean, "running_var": variance}
    layer.train(case.training).load_state_dict(state, strict=False)
    layer.to(x.dtype if cast else torch.float32)
    torch.set_grad_enabled(case.backward)
    activate = activation_function(case.activation)

    def forward(x: torch.Tensor) -> torch.Tensor:
        return (
            layer(x, activation=case.activation) if ours and case.activation else activate(layer(x))
        )

    def run() -> Timed:
        # The untimed products leave the caches and PyTorch's threads as a real network would.
        hidden = (x * 1).requires_grad_(case.backward)
        start = time.perf_counter()
        y = forward(hidden)
        seconds = time.perf_counter() - start
        if not case.backward:
            return Timed(seconds, (y, y))
        incoming = y_grad * 1
        start = time.perf_counter()
        x_grad, *_ = torch.autograd.grad(y, (hidden, layer.weight, layer.bias), incoming)
        return Timed(seconds + time.perf_counter() - start, (y, x_grad))

    return Trial(run, checker(case, lambda timed: timed.result))


def main(peers: dict[str, Contender], seed: int, quick: bool) -> None:
    shapes = [*SHAPES, (100 + seed * 7 % 9000, 16 + seed % 200)]
    groups = {
        "float32": ("float32", False),
        "float16": ("float16", False),
        "float16, half()": ("float16", True),
    }
    cells = list(product(groups, shapes))
    contenders = {
        "sparsebn": partial(layer_trial, ours=True),
        "eager": partial(layer_trial, ours=False),
    }
    ratios: dict[str, dict[str, float]] = defaultdict(dict)
    with Race(contenders) as race:
        for (group, shape), (mode, flags) in product(cells[:1] if quick else cells, MODES.items()):
            (dtype, cast), cell = groups[group], f"{shape} {group}"
            if wanted(label := f"{cell} {mode}"):
                ratio = print_row(
                    cell, mode, race.run((Case(shape, dtype, **flags), cast)), ["eager"]
                )
                ratios[f"{group}, {mode}"][label] = ratio
                if "activation" not in flags:
                    ratios[f"{group}, no activation, both"][label] = ratio
    print()
    for title, found in sorted(ratios.items()):
        summarize(title, found, 1.7 if "both" in title else 1)
