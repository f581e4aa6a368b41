"""How each public call's time and peak memory change with ten times the rows. Linux only."""

import ctypes
import re
import timeit
from functools import partial
from pathlib import Path

from benchmarks.harness import Contender
from benchmarks.interfaces import INTERFACES, NORMS
from benchmarks.operands import Cell, Operands
from sparsebn.backends.cpu import memory

ROWS, CHANNELS = 1_000_000, 12  # Beyond the cache.


def resident(field: str) -> int:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) << 10


def cost(name: str, rows: int) -> tuple[float, int]:
    """Seconds, and the most bytes held at once beyond the inputs."""
    run = partial(INTERFACES[name][1], Operands(Cell(rows, CHANNELS)))
    seconds = min(timeit.repeat(run, number=1, repeat=3))
    memory._spares.clear()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = resident("VmRSS")
    run()
    return seconds, resident("VmHWM") - before


def main(peers: dict[str, Contender], seed: int, quick: bool) -> None:
    for name, (cells, *_) in list(INTERFACES.items())[: 1 if quick else None]:
        if max(cells).rows == max(NORMS).rows:
            (short, little), (long, much) = cost(name, ROWS), cost(name, 10 * ROWS)
            print(
                f"{name:32} {long / short:5.1f} times as long;"
                f" {little / 1e6:5.0f} MB, then {much / 1e6:5.0f} MB",
                flush=True,
            )
