"""A norm and a ReLU on a GPU, converted, beside PyTorch eager and `torch.compile`.

`python -m benchmarks.gpu --test` runs the GPU tests first. It needs only PyTorch and pytest.
Without a GPU, the host's time is measured instead.
"""

import argparse
import copy
import os
import re
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import nn

import sparsebn.torch
from benchmarks import gpu_host
from benchmarks.cases import LAYER_SHAPES, RAW_SHAPES, Case
from benchmarks.harness import ROUNDS, summarize
from sparsebn.testing import reference_batch_norm

TESTS = ["tests/conformance", "tests/torch", "tests/gpu/kernel_edges.py", "tests/gpu/on_device.py"]
GROUPS = {
    "raw features": RAW_SHAPES,
    "network layers": LAYER_SHAPES,
    "large": [(4_000_000, 64), (1_500_000, 200)],
    "channels first": [(32, 64, 1024), (32, 1024, 1024), (16, 128, 512, 32), (32, 512, 7, 7)],
}
DEPTH = 8
"""The pairs in a row. As in a network, they share the cost of starting a backward."""

_CHECKED_ELEMENTS, _MIN_BANDWIDTH_BYTES = 2**20, 200e6
_WAITING_CYCLES = 20_000_000

Run = Callable[[], Any]


def cases(only: str) -> Iterator[tuple[str, Case]]:
    for group, shapes in GROUPS.items():
        for shape, dtype, training in product(shapes, ("float32", "float16"), (True, False)):
            if re.search(only, (case := Case(shape, dtype, training)).cell):
                yield group, case


def pairs_for(case: Case, peers: list[str]) -> dict[str, Any]:
    norm = nn.BatchNorm2d if len(case.shape) == 4 else nn.BatchNorm1d
    stock = nn.Sequential(norm(case.shape[1]), nn.ReLU(inplace=True)).cuda().train(case.training)
    pairs = {"sparsebn": sparsebn.torch.convert(copy.deepcopy(stock)), "eager": stock}
    pairs["sparsebn"][0].on_gpus = True  # Also where they are not yet the layer's choice.
    if "compile" in peers:
        torch.compiler.reset()
        pairs["compile"] = torch.compile(copy.deepcopy(stock))
    return pairs


def chain(pair: Any, x: Any, y_grad: Any) -> Run:
    # Weights of their own, or autograd would add up their gradients.
    layers = [copy.deepcopy(pair) for _ in range(DEPTH)]
    leaves = [x, *(leaf for layer in layers for leaf in layer.parameters())]

    @torch.set_grad_enabled(pair.training)
    def run() -> None:
        y = x
        for layer in layers:
            y = layer(y)
        if y.requires_grad:
            torch.autograd.grad(y, leaves, y_grad)

    return run


def error_of(pair: Any, x: Any) -> float:
    """In the first channel, as a share of the guarantee."""
    state = (None, None) if pair.training else ([0.0], [1.0])
    x = x.detach()[: _CHECKED_ELEMENTS // x[0, 0].numel()]
    options = {"data_layout": "NCHW", "activation": "relu", "is_test": not pair.training}
    return reference_batch_norm(x[:, :1], *state, **options).error(pair(x)[:, :1])


def wall_seconds(run: Run) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(3):
        run()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / 3


def device_seconds(run: Run) -> float:
    """The launches queue up behind a long kernel, so the host's time does not count."""
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(_WAITING_CYCLES)
    start.record()
    run()
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop) / 1e3


def race(runs: dict[str, Run], clock: Callable[[Run], float]) -> dict[str, float]:
    """The seconds for each pair. The first round warms up."""
    rounds = [{name: clock(run) for name, run in runs.items()} for _ in range(1 + ROUNDS)][1:]
    return {name: statistics.median(times[name] for times in rounds) / DEPTH for name in runs}


def runs_for(case: Case, peers: list[str]) -> dict[str, Run]:
    x, y_grad = (
        torch.randn(case.shape, device="cuda", dtype=getattr(torch, case.dtype)) for _ in range(2)
    )
    pairs = pairs_for(case, peers)
    assert error_of(pairs["sparsebn"], x) <= 1, case
    x.requires_grad_(case.training)
    runs = {name: chain(pair, x, y_grad) for name, pair in pairs.items()}
    target = torch.empty_like(y_grad)
    return runs | {"copy": lambda: [target.copy_(y_grad) for _ in range(DEPTH)]}


def benchmark(only: str, peers: list[str]) -> None:
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; microseconds for each pair")
    ratios: dict[str, dict[str, float]] = defaultdict(dict)
    for group, case in cases(only):
        runs, mode = runs_for(case, peers), "training" if case.training else "inference"
        line = f"{case.cell:28} {mode:9}"
        for clock, seconds in {"wall": wall_seconds, "device": device_seconds}.items():
            times = race(runs, seconds)
            ours, copying = times["sparsebn"], times.pop("copy")
            line += f"  {clock}:" + "".join(f" {name} {t * 1e6:6.1f}" for name, t in times.items())
            for peer in peers:
                ratios[f"{group}, {mode}, {clock}, {peer}"][case.cell] = times[peer] / ours
        if case.nbytes > _MIN_BANDWIDTH_BYTES:  # A step is eight passes, and a copy is two.
            line += f"  {(4 if case.training else 1) * copying / ours:.0%} of a copy's bandwidth"
        print(line, flush=True)
    for title, cells in ratios.items():
        summarize(title, cells, 2 if "training" in title and "eager" in title else 1)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--test", action="store_true", help="run the tests on the GPU first")
    parser.add_argument("--baseline", type=Path, help="another checkout, for the host's time")
    parser.add_argument("--only", default="", metavar="REGEX", help="time the cells that match")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    options = parser.parse_args()
    if options.test and not torch.cuda.is_available():
        parser.exit(1, "--test needs a GPU, but PyTorch sees none\n")
    if not torch.cuda.is_available():
        gpu_host.report(options.baseline)
        parser.exit(0, "PyTorch sees no GPU, so no kernel was timed\n")
    status = 0
    if options.test:
        environment = os.environ | {"SPARSEBN_TEST_ARRAYS": "cuda"}
        status = subprocess.call([sys.executable, "-m", "pytest", "-q", *TESTS], env=environment)
    benchmark(options.only, ["eager"] if options.no_compile else ["eager", "compile"])
    sys.exit(status)


if __name__ == "__main__":
    main()
