"""`sparsebn.dask` beside Dask's own expression, from disk to disk on worker processes."""

import os
import resource
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import dask
import dask.array as da
import numpy as np
from distributed import Client

import sparsebn.dask
from benchmarks.harness import Contender
from benchmarks.peers import threads

TILE = (1_000_000, 6)
EXPRESSIONS = {
    "sparsebn": lambda x: sparsebn.dask.batch_norm(x).y,
    "Dask": lambda x: (x - x.mean(0)) / x.std(0),
}


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def seconds_for(expression: Any, folder: Path, tiles: int) -> float:
    """Four files stand for all the tiles, and results go to the null device, to spare the disk."""
    loads = [dask.delayed(np.load)(folder / f"{n % 4}.npy") for n in range(tiles)]
    x = da.concatenate([da.from_delayed(load, TILE, np.float32) for load in loads])
    start = time.perf_counter()
    blocks = expression(x).to_delayed().ravel()
    dask.compute([dask.delayed(np.ndarray.tofile)(block, os.devnull) for block in blocks])
    return time.perf_counter() - start


def main(peers: dict[str, Contender], seed: int, quick: bool) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, rng = Path(name), np.random.default_rng(seed)
        for n in range(4):
            np.save(folder / f"{n}.npy", rng.standard_normal(TILE, np.float32))
        for tiles in [16] if quick else [16, 160]:
            times = {}
            for label, expression in EXPRESSIONS.items():
                options = {"dashboard_address": None, "local_directory": folder}
                with Client(n_workers=threads(), threads_per_worker=1, **options) as client:
                    seconds_for(expression, folder, 4)
                    times[label] = statistics.median(
                        seconds_for(expression, folder, tiles) for _ in range(3)
                    )
                    peak = max(client.run(peak_megabytes).values())
                print(f"{tiles:4} tiles, {label:8} {times[label]:6.2f} s, peak {peak:5.0f} MB")
            print(f"{tiles:4} tiles: {times['Dask'] / times['sparsebn']:.2f}x (target 3x)")
