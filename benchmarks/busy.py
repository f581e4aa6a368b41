"""Training calls while other processes keep the cores busy: all threads against one.

These are means, since a median would hide the calls that stall.
"""

import os
import subprocess
import sys
import time

import numpy as np

import sparsebn as sb
from benchmarks.harness import Contender, wanted
from sparsebn.jit import single_threaded

SHAPES = (1100, 64), (6000, 64), (60_000, 64)


def mean_seconds(x: np.ndarray, duration: float) -> float:
    out = sb.batch_norm(x).y
    calls, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < duration:
        sb.batch_norm(x, out=out)
        calls += 1
    return elapsed / calls


def compare(label: str, x: np.ndarray, duration: float) -> None:
    together = alone = 0.0
    for _ in range(3):
        together += mean_seconds(x, duration) / 3
        with single_threaded():
            alone += mean_seconds(x, duration) / 3
    print(f"{label}: {together * 1e6:.0f} us, {alone / together:.2f}x of one thread's speed")


def main(peers: dict[str, Contender], seed: int, quick: bool) -> None:
    rng, cores = np.random.default_rng(seed), os.cpu_count() or 1
    for count in sorted({0, cores // 2, cores}):
        others = [
            subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)
        ]
        try:
            for shape in SHAPES:
                if wanted(label := f"{shape} beside {count} busy processes"):
                    compare(label, rng.random(shape, np.float32), 0.02 if quick else 0.2)
        finally:
            for other in others:
                other.kill()
                other.wait()
