"""What long jobs, shared layers and failing machines do to the library."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numba.core.event import install_recorder

import sparsebn as sb
from tests.support import assert_same, draw


def test_100_000_steps_with_changing_row_counts_neither_recompile_nor_leak():
    layer, x = sb.BatchNorm(4, activation="relu"), draw((17_000, 4)).astype(np.float32)
    rng = np.random.default_rng(0)

    def train(steps):
        for rows in np.geomspace(1, len(x), 999).astype(int)[rng.integers(0, 999, steps)].tolist():
            layer.backward(layer(x[:rows]))
        layer.backward(layer(x))
        return tracemalloc.get_traced_memory()[0]

    train(5000)
    with install_recorder("numba:run_pass") as compilations:
        train(85_000)
        tracemalloc.start()  # It sees the kernels' scratch too, but slows each step.
        early, late = train(1000), train(9000)
        tracemalloc.stop()
    assert not compilations.buffer
    assert late < early + 5000
    np.testing.assert_allclose(layer.running_mean, x.mean(0), atol=1)


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_eight_threads_share_an_inference_layer(library):
    inputs = [draw((rows, 5), rows).astype(np.float32) for rows in range(1, 40_000, 997)]
    layer = sb.BatchNorm(5).fit(inputs)
    if library == "torch":
        torch = pytest.importorskip("torch")
        from sparsebn.torch import BatchNorm

        inputs, layer = list(map(torch.from_numpy, inputs)), BatchNorm(5)
        layer(inputs[-1])
        layer.eval()
    expected = [layer(x) for x in inputs]
    with ThreadPoolExecutor(8) as pool:
        for y, alone in zip(pool.map(layer, inputs * 8), expected * 8, strict=True):
            assert_same(y, alone)
