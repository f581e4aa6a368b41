"""The first call in a fresh process, import included, with the compile cache empty and full."""

import os
import statistics
import subprocess
import sys
import tempfile
import time

from benchmarks.harness import Contender

FIRST_CALL = "import numpy, sparsebn; sparsebn.batch_norm(numpy.ones((100_000, 4), 'float32'))"
FLOOR = "import numba"
FIRST_STEP = """
import torch, sparsebn.spconv as spconv
from benchmarks.architectures import detector
x = spconv.SparseConvTensor.from_dense((torch.rand(1, 48, 48, 48, 1) < 0.1) * torch.randn(4))
detector(spconv, 4)(x).features.sum().backward()
"""


def seconds(code: str, cache: str) -> float:
    start = time.perf_counter()
    environment = os.environ | {"NUMBA_CACHE_DIR": cache}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)
    return time.perf_counter() - start


def main(peers: dict[str, Contender], seed: int, quick: bool) -> None:
    rounds = []
    for _ in range(1 if quick else 3):
        with tempfile.TemporaryDirectory() as cache:
            rounds.append([seconds(code, cache) for code in (FIRST_CALL, FIRST_CALL, FLOOR)])
    cold, warm, floor = map(statistics.median, zip(*rounds, strict=True))
    print(f"nothing cached: {cold:.1f} s (target 4 s); cached: {warm:.2f} s (target 1 s)")
    print(f"cached, that is {warm / floor:.1f} times the {floor:.2f} s of importing Numba alone")
    if not quick:
        waits = [_compiling(FIRST_STEP) for _ in range(3)]
        print(f"a network's first step compiles for {statistics.median(waits):.1f} s (target 15 s)")


def _compiling(code: str) -> float:
    with tempfile.TemporaryDirectory() as cache:
        return seconds(code, cache) - seconds(code, cache)
