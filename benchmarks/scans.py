"""Real scans if they are at hand, and a simulated one otherwise."""

import os
from functools import cache
from pathlib import Path

import sparsebn as sb

CLOUDS = Path(os.environ.get("SPARSEBN_CLOUDS", Path(__file__).parents[2] / "shared" / "clouds"))
SIMULATED = "simulated"


def available(*names: str) -> list[str]:
    return [name for name in names if (CLOUDS / name).exists()] or [SIMULATED]


@cache
def read(name: str) -> sb.PointCloud:
    return sb.simulate_scan() if name == SIMULATED else sb.read_points(CLOUDS / name)
