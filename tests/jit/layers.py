"""Numba's three threading layers, for tests that start a process on each."""

import os
import sys
from pathlib import Path

import pytest

LAYERS = "omp", "tbb", "workqueue"


def environment_for(layer, threads):
    libraries = Path(sys.prefix) / "lib"  # Where pip puts TBB, which the loader does not search.
    if layer == "tbb" and not list(libraries.glob("libtbb.so*")):
        pytest.skip("needs the tbb package")
    if layer == "omp" and sys.platform == "darwin":
        pytest.skip("Numba's wheels for macOS have no OpenMP")
    search_path = os.pathsep.join([str(libraries), os.environ.get("LD_LIBRARY_PATH", "")])
    return {
        "NUMBA_THREADING_LAYER": layer,
        "NUMBA_NUM_THREADS": str(threads),
        "LD_LIBRARY_PATH": search_path,
    }
