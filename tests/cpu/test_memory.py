"""Outputs that are kept for reuse must never cost the user memory that they need."""

import sys

import numpy as np
import pytest

from sparsebn.backends.cpu import memory
from tests.support import run_python


def test_spare_memory_is_capped():
    blocks = [memory.placed_beside(np.empty(150 << 20, np.uint8), np.dtype("u1")) for _ in range(4)]
    del blocks
    assert 150 << 20 < sum(map(len, memory._spares)) <= memory.MAX_SPARE_BYTES


def test_an_output_that_outlives_numpy_prints_nothing():
    code = """
        import os, numpy as np, sparsebn as sb
        os.dup2(1, 2)  # Python puts sys.stderr back before it clears its modules.
        y = np.kept = sb.batch_norm(np.ones((1 << 20, 16), np.float32)).y
        z = sb.batch_norm(y).y
    """
    assert run_python(code) == ""


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
def test_spares_are_given_back_before_a_memory_error():
    code = """
        import resource, numpy as np, sparsebn as sb
        x = np.ones((1 << 22, 16), np.float32)  # 256 MB
        results = [sb.batch_norm(x[: 1 << 20]).y for _ in range(4)]
        del results
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (100 << 20), -1))
        print(sb.batch_norm(x).y.max())
    """
    assert run_python(code) == "0.0"
