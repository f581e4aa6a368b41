import mmap
import os
import tracemalloc
import warnings

import numpy as np
import pytest

import sparsebn as sb
from tests.support import WINDOWS, assert_same, check_exact, draw

X = draw((50, 6)).astype(np.float32)


def test_read_only_memory_map(tmp_path):
    np.save(tmp_path / "x.npy", X)
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    assert_same(sb.batch_norm(mapped).y, sb.batch_norm(X).y)
    with pytest.raises(ValueError, match="read-only"):
        sb.batch_norm(X, out=mapped)


def test_either_byte_order():
    swapped = X.astype(X.dtype.newbyteorder())
    assert check_exact(swapped, scale=swapped[0], y_grad=swapped).y.dtype == np.float32
    assert_same(sb.batch_norm(swapped, out=swapped).y, sb.batch_norm(X).y)


def test_unaligned_reversed_and_broadcast():
    unaligned = np.ndarray(X.shape, X.dtype, bytearray(X.nbytes + 1), 1)
    unaligned[...] = X
    for x in (unaligned, X[::-1, ::-1], np.broadcast_to(X[:, :1], X.shape)):
        check_exact(x, y_grad=np.broadcast_to(X[0], X.shape))


def test_an_out_that_overlaps_itself_is_refused():
    out = np.lib.stride_tricks.as_strided(np.zeros(6, np.float32), X.shape, (0, 4))
    with pytest.raises(ValueError, match="broadcast"):
        sb.batch_norm(X, out=out)


def test_a_mask_is_not_silently_dropped():
    with pytest.raises(TypeError, match="masked"):
        sb.batch_norm(np.ma.masked_less(X, 0))


def test_a_negative_variance_is_refused():
    with pytest.raises(ValueError, match="negative in channel 2"):
        sb.batch_norm(X, np.zeros(6), [1, 1, -1, 1, 1, 1], is_test=True)


def test_the_warning_points_at_the_caller_and_comes_before_any_write():
    x, layer = X.copy(), sb.BatchNorm(6)
    x[0, 0] = np.nan
    with pytest.warns(RuntimeWarning) as caught:
        sb.batch_norm(x)
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"), pytest.raises(RuntimeWarning):
        layer(x)
    assert_same(layer.running_mean, 0)


@pytest.mark.parametrize("shape", [(200_000, 16), (2000, 2048), (4000, 1001), (40, 64, 1000)])
def test_scratch_memory_is_small(shape):
    x = np.ones(shape, np.float16)
    out = x.copy()
    sb.batch_norm(x, data_layout="NCL", out=out)
    tracemalloc.start()
    sb.batch_norm(x, data_layout="NCL", out=out)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < x.nbytes / 100 + 1e6


def test_a_large_output_is_reused_only_once_no_view_of_it_is_left():
    x = np.tile(X, (20_000, 1))
    view = sb.batch_norm(x).y[:3].T
    expected, address = view.copy(), view.ctypes.data
    other = sb.batch_norm(x, bias=np.ones(6)).y
    assert_same(view, expected)
    del view
    again = sb.batch_norm(x).y
    assert again.ctypes.data == address != other.ctypes.data
    assert_same(again[:3].T, expected)


@pytest.mark.skipif(WINDOWS, reason="needs pages that take no memory")
@pytest.mark.slow
def test_more_than_2_to_the_31_elements():
    # Untouched private pages read as zeros and take no memory.
    rows = 2**29 + 8
    memory = mmap.mmap(-1, rows * 8, mmap.MAP_PRIVATE)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        memory.madvise(mmap.MADV_HUGEPAGE)
    x = np.ndarray((rows, 4), np.float16, memory)
    x[-1] = 1, 2, 3, 4
    moments = sb.Moments.of(x)
    assert moments.count == rows
    np.testing.assert_allclose(moments.mean * rows, [1, 2, 3, 4], rtol=1e-12)

    if os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE < 2 * x.nbytes:
        pytest.skip("an output needs 4 GB")
    result = sb.batch_norm(x, [0] * 4, [4] * 4, bias=[1] * 4, is_test=True, epsilon=0)
    assert result.y[[0, -2, -1]].tolist() == [[1] * 4, [1] * 4, [1.5, 2, 2.5, 3]]
    x_grad, scale_grad, _, _ = sb.batch_norm_grad(x, x, result := result._replace(y=None))
    assert (x_grad[-1].tolist(), scale_grad.tolist()) == ([0.5, 1, 1.5, 2], [0.5, 2, 4.5, 8])
