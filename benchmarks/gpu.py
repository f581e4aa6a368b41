"""Norm and ReLU, forward and backward, on a GPU, beside PyTorch eager and `torch.compile`.

`python -m benchmarks.gpu --test` runs the GPU tests first. It needs only PyTorch and pytest.
Without a GPU, only the host's time is measured.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import sparsebn.torch
from benchmarks import gpu_host
from benchmarks.cases import LAYER_SHAPES, RAW_SHAPES
from benchmarks.harness import ROUNDS, summarize
from sparsebn.testing import reference_batch_norm

TESTS = ["tests/conformance", "tests/torch", "tests/gpu/kernel_edges.py", "tests/gpu/on_device.py"]
CALLS = 10
_MIN_BANDWIDTH_BYTES = 200e6


def stock(x: Any, *state: Any) -> Any:
    return torch.nn.functional.batch_norm(x, *state, True).relu_()


def fused(x: Any, *state: Any) -> Any:
    return sparsebn.torch.batch_norm(x, *state, True, activation="relu")


def step(forward: Callable[..., Any], x: Any, y_grad: Any, state: list[Any]) -> Any:
    y = forward(x, *state)
    torch.autograd.grad(y, [x, *state[2:]], y_grad)
    return y.detach()


def wall_seconds(run: Callable[[], Any]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        run()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / CALLS


def device_seconds(run: Callable[[], Any]) -> float:
    """The launches queue up behind a long kernel, so the host's time does not count."""
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(20_000_000)
    start.record()
    for _ in range(CALLS):
        run()
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop) / 1e3 / CALLS


def race(runs: dict[str, Any], clock: Callable[[Any], float]) -> dict[str, float]:
    rounds = [{name: clock(run) for name, run in runs.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(times[name] for times in rounds) for name in runs}


def benchmark() -> None:
    print(torch.cuda.get_device_name(), f"torch {torch.__version__}")
    # One compile for each channel count and dtype, as a network with changing row counts has.
    torch._dynamo.config.recompile_limit = 64
    forwards = {"sparsebn": fused, "eager": stock, "compile": torch.compile(stock)}
    ratios: dict[str, dict[str, float]] = defaultdict(dict)
    for dtype in (torch.float32, torch.float16):
        for shape in [*RAW_SHAPES, *LAYER_SHAPES, (4_000_000, 64)]:
            x, y_grad = (torch.randn(shape, device="cuda", dtype=dtype) for _ in range(2))
            torch._dynamo.mark_dynamic(x.requires_grad_(), 0)
            state = [torch.full(shape[1:], v, device="cuda") for v in (0.0, 1.0, 1.0, 0.0)]
            state[2:] = [vector.requires_grad_() for vector in state[2:]]
            runs = {name: partial(step, f, x, y_grad, state) for name, f in forwards.items()}
            exact = reference_batch_norm(x[:, :1], activation="relu")
            errors = {name: exact.error(run()[:, :1]) for name, run in runs.items()}
            runs["copy"] = partial(torch.empty_like(y_grad).copy_, y_grad)

            cell = f"{shape} {str(dtype).removeprefix('torch.')}"
            for clock, times in {
                "device": race(runs, device_seconds),
                "wall": race(runs, wall_seconds),
            }.items():
                ours = times["sparsebn"]
                ratios[f"{clock} time, against eager"][cell] = times["eager"] / ours
                ratios[f"{clock} time, against the faster peer"][cell] = (
                    min(times["eager"], times["compile"]) / ours
                )
                cells = ", ".join(
                    f"{n} {times[n] * 1e6:.0f} us (error {errors[n]:.2f})" for n in errors
                )
                share = 4 * times["copy"] / ours  # Eight passes against two.
                note = f"; {share:.0%} of copy" * (x.nbytes > _MIN_BANDWIDTH_BYTES)
                print(f"{cell:24} {clock:6} {cells}{note}", flush=True)
    print("\nErrors are shares of sparsebn's guarantee. The bandwidth target is 85% of copy.")
    for title, cells in ratios.items():
        summarize(title, cells, 2 if "eager" in title else 1)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--test", action="store_true", help="run the tests on the GPU first")
    parser.add_argument("--baseline", type=Path, help="another checkout, for the host's time")
    options = parser.parse_args()
    if options.test and not torch.cuda.is_available():
        parser.exit(1, "--test needs a GPU, but PyTorch sees none\n")
    gpu_host.report(options.baseline)
    if not torch.cuda.is_available():
        parser.exit(0, "PyTorch sees no GPU, so no kernel was timed\n")
    status = 0
    if options.test:
        environment = os.environ | {"SPARSEBN_TEST_ARRAYS": "cuda"}
        status = subprocess.call([sys.executable, "-m", "pytest", "-q", *TESTS], env=environment)
    benchmark()
    sys.exit(status)


if __name__ == "__main__":
    main()
