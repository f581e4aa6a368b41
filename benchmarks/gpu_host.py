"""The host's time in the GPU backend, through the layer. It needs Triton, but no GPU.

Everything up to Triton's launcher is real, and the launcher does nothing. Each copy of sparsebn is
timed in a process of its own, in alternating rounds.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from itertools import cycle
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
CHANNELS, CALLS, ROUNDS = 64, 150, 7
NEW_COUNTS = 1500
"""More row counts than the backend remembers, so each is new, as a point cloud's is."""
TARGET = 3


def report(baseline: Path | None) -> None:
    copies = {"sparsebn": ROOT} | ({"baseline": baseline} if baseline else {})
    with ExitStack() as stack:
        workers = {name: stack.enter_context(_start(path)) for name, path in copies.items()}
        rounds = [{name: _ask(worker) for name, worker in workers.items()} for _ in range(ROUNDS)]

    print("The host's microseconds for BatchNorm with a ReLU, in float16, with no kernel run.")
    for cell in rounds[0]["sparsebn"]:
        times = {name: statistics.median(r[name][cell] for r in rounds) for name in copies}
        line = f"{cell:44} {times['sparsebn'] * 1e6:6.1f}"
        if baseline and not cell.startswith("BatchNorm1d"):
            ratio = times["baseline"] / times["sparsebn"]
            line += f"  baseline {times['baseline'] * 1e6:6.1f}, {ratio:.1f}x (target {TARGET}x)"
        print(line)


def _start(copy: Path) -> "subprocess.Popen[str]":
    # The copy comes first for sparsebn, but only once this package has been found here.
    code = "import sys, benchmarks.gpu_host as b; sys.path.insert(0, sys.argv[1]); b.serve()"
    return subprocess.Popen(
        [sys.executable, "-c", code, copy.resolve()],
        cwd=ROOT,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def _ask(worker: Any) -> Any:
    print(file=worker.stdin, flush=True)
    return json.loads(worker.stdout.readline())


def serve() -> None:
    """Answer each line of input with one round's times."""
    import torch

    from benchmarks import absent_gpu

    absent_gpu.install(absent_gpu.driver_for(absent_gpu.TARGETS["sm_89"]))
    from sparsebn.torch import BatchNorm

    def cells(prefix: str, layer: Any, forward: Any, inputs: list[Any]) -> dict[str, Any]:
        batches = cycle([(x.requires_grad_(), x.detach()) for x in inputs])
        leaves = list(layer.parameters())

        def step() -> None:
            x, y_grad = next(batches)
            torch.autograd.grad(forward(x), [x, *leaves], y_grad)

        return {
            f"{prefix}forward": (layer, True, lambda: forward(next(batches)[0])),
            f"{prefix}with the backward": (layer, True, step),
            f"{prefix}inference": (layer, False, lambda: forward(next(batches)[0])),
        }

    ours, stock = BatchNorm(CHANNELS), torch.nn.BatchNorm1d(CHANNELS)
    points, runs = torch.zeros(4 + NEW_COUNTS, CHANNELS, dtype=torch.float16), {}
    for prefix, counts in {"": 32, "a new row count, ": NEW_COUNTS}.items():
        clouds = [points[: 4 + rows].detach() for rows in range(counts)]
        runs |= cells(prefix, ours, lambda x: ours(x, activation="relu"), clouds)
    four_rows = [torch.randn(4, CHANNELS)]
    runs |= cells("BatchNorm1d on 4 CPU rows, ", stock, lambda x: stock(x).relu_(), four_rows)
    for _ in sys.stdin:
        times = {}
        for name, (layer, training, run) in runs.items():
            layer.train(training)
            with torch.set_grad_enabled(training):
                times[name] = statistics.median(_seconds(run) for _ in range(CALLS))
        print(json.dumps(times), flush=True)


def _seconds(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start
