"""The command beside a NumPy script for the same job, each as a fresh process."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.clouds import VOXEL_SIZE, points
from benchmarks.harness import Contender, Race, Trial, wanted
from benchmarks.report import print_row

SCRIPT = f"""
import sys, numpy as np
points = np.load(sys.argv[1])
cells = np.floor(points[:, :3].T / {VOXEL_SIZE}).astype(np.int64, order="C")
cells -= cells.min(axis=1, keepdims=True)
keys = np.ravel_multi_index(cells, shape := cells.max(axis=1) + 1)
keys, rows, counts = np.unique(keys, return_inverse=True, return_counts=True)
x = np.stack([np.bincount(rows, column) / counts for column in points.T], axis=1)
y = ((x - x.mean(0)) / x.std(0)).astype(np.float32)
np.savez(sys.argv[3], indices=np.unravel_index(keys, shape), values=y)
"""
OURS = "-m", "sparsebn", "--overwrite", "--voxel-size", str(VOXEL_SIZE)


def trial(program: tuple[str, ...], source: Path) -> Trial:
    command = [sys.executable, *program, source, "-o", source.with_suffix(".npz")]
    return Trial(partial(subprocess.run, command, check=True, capture_output=True))


def main(peers: dict[str, Contender], seed: int, quick: bool) -> None:
    programs = {"sparsebn": partial(trial, OURS), "NumPy": partial(trial, ("-c", SCRIPT))}
    with tempfile.TemporaryDirectory() as folder, Race(programs) as race:
        for count in [100] if quick else [100, 100_000, 10_000_000]:
            if not wanted(f"{count:,} points"):
                continue
            np.save(source := Path(folder, "points.npy"), points(count))
            print_row(f"{count:,} points", "the command", race.run(source), ["NumPy"])
