"""Explicit vectors can run past an array's end, so these aim at the edges of every loop."""

import ctypes
import mmap

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sparsebn as sb
from sparsebn.backends.cpu.strips import CACHE_BYTES
from sparsebn.testing import reference_batch_norm
from tests.support import WINDOWS, assert_same, check_exact, draw, draw_parameters, run_python


def near(*edges):
    return st.sampled_from(sorted({max(1, edge + step) for edge in edges for step in (-1, 0, 1)}))


@st.composite
def shapes(draw):
    channels = draw(near(2, 5, 16, 32, 64, 65, 1024))
    inner = draw(st.just(1) | near(2, 16, 32, 128, 256))
    period = channels * inner
    rows = draw(near(2, 8, 16, 32, 256, 65_536 // period, 131_072 // period))
    return max(1, min(rows, 140_000 // period)), channels, inner


@pytest.mark.slow
@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    shapes(),
    st.sampled_from(["float16", "float32", "float64"]),
    st.sampled_from([0, 30, 1e4]),
    st.booleans(),
    st.sampled_from([None, "relu"]),
)
def test_shapes_around_vectors_strips_and_chunks(shape, dtype, offset, is_test, activation):
    x = (offset + draw(shape, axis=1)).astype(dtype)
    mean, variance, scale, bias = draw_parameters(shape[1])
    options = {"data_layout": "NCL", "activation": activation}
    y_grad = draw(shape, 2).astype(dtype)
    check_exact(x, mean + offset, variance, scale, bias, is_test, y_grad=y_grad, **options)


def forbid(address, size):
    pages = ctypes.c_void_p(address), ctypes.c_size_t(size)
    if WINDOWS:
        no_access, before = 1, ctypes.c_ulong()
        assert ctypes.windll.kernel32.VirtualProtect(*pages, no_access, ctypes.byref(before))
    else:
        assert ctypes.CDLL(None).mprotect(*pages, 0) == 0


def fenced(array, at_end):
    """A copy that touches an unreadable page, so that one stray byte is a crash."""
    page = mmap.PAGESIZE
    size = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    for offset in (0, page + size):
        forbid(memory.ctypes.data + offset, page)
    copy = np.ndarray(array.shape, array.dtype, memory, page + at_end * (size - array.nbytes))
    copy[...] = array
    return copy


def run_between_guard_pages(dtypes):
    shapes = [
        (1, 1, 1),
        (7, 3, 1),
        (33, 17, 1),
        (3, 1031, 1),
        (2, 3, 5),
        (3, 2, 17),
        (35, 2, 17),
        (21_847, 3, 1),
    ]
    for dtype in dtypes:
        for shape in shapes:
            for at_end in (False, True):
                x, y_grad, residual, out = (
                    fenced(draw(shape, seed).astype(dtype), at_end) for seed in range(4)
                )
                options = {"data_layout": "NCL", "activation": "relu", "residual": residual}
                result = check_exact(x, y_grad=y_grad, out=out, **options)
                sb.core.backward(x, y_grad, result.reserve_space, out=residual)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_every_length_of_a_ragged_end(dtype):
    for run in range(17, 32):
        x, out = (fenced(draw((2, 2, run), seed).astype(dtype), True) for seed in range(2))
        check_exact(x, y_grad=x, out=out, data_layout="NCL")


def test_guard_pages():
    run_between_guard_pages(["float16", "float32", "float64"])


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("shape", [(17_001, 3), (1001, 37), (2, 17_003)])
def test_copies_between_guard_pages(shape, at_end):
    x = fenced(draw(shape).astype(np.float32), at_end)
    for view in (x[:, 1:], x[:, :-1], x[:, -1:], x[::-1], x[:, ::-1], x[::-2, ::2], x.T[::-1]):
        assert_same(sb.batch_norm(view).y, sb.batch_norm(view.copy("K")).y)
    cloud = sb.SparseCOO(-np.arange(len(x))[None] % len(x), x)
    assert_same(cloud.astype(np.float16).values, x.astype(np.float16))
    assert_same(cloud.coalesce().values, x[cloud.indices[0]])


@pytest.mark.slow
def test_a_cpu_without_f16c_or_avx_under_bounds_checks(tmp_path):
    run_python(
        """
        from tests.cpu import test_boundaries
        test_boundaries.run_between_guard_pages(["float16"])
        test_boundaries.test_16_bit_conversions_round_as_numpy_does("float16")
        """,
        NUMBA_CPU_NAME="generic",
        NUMBA_BOUNDSCHECK="1",
        NUMBA_CACHE_DIR=str(tmp_path),
    )


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_16_bit_conversions_round_as_numpy_does(name):
    dtype = pytest.importorskip("ml_dtypes").bfloat16 if name == "bfloat16" else np.float16

    def convert(x, dtype):
        out = np.empty((x.size, 1), dtype)
        return sb.batch_norm(x[:, None], [0], [1], is_test=True, epsilon=0, out=out).y[:, 0]

    with np.errstate(all="ignore"):
        every = np.arange(2**16, dtype=np.uint16).view(dtype)
        wide = every.astype(np.float32)
        assert_same(convert(every, dtype).astype(np.float32), wide)
        ties = wide[:-1] + (wide[1:] - wide[:-1]) / 2
        ties = np.append(ties, np.float32([65520, 1e5, -3e38, np.inf, 1e-30]))
        x = np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
        assert_same(convert(x, dtype).astype(np.float32), x.astype(dtype).astype(np.float32))


@pytest.mark.parametrize("shape", [(3, 48), (3, 251), (3, 5, 4096), (3, 5, 4099)])
@pytest.mark.parametrize("misalignment", [0, 4, 16])
def test_outputs_too_large_for_the_cache_get_the_same_bits(shape, misalignment):
    small = draw(shape, axis=1).astype(np.float32)
    frozen = *draw_parameters(shape[1]), True
    options = {"data_layout": "NCL", "activation": "relu"}
    result = sb.batch_norm(small, *frozen, residual=small, **options)
    expected = result.y, *sb.batch_norm_grad(small, small, result)[::3]

    copies = CACHE_BYTES // (2 * small.nbytes) + 1
    x = np.concatenate([small] * copies)
    out = np.ndarray(x.shape, x.dtype, mmap.mmap(-1, x.nbytes + 16), misalignment)
    result = sb.batch_norm(x, *frozen, residual=x, out=out, **options)
    for large, part in zip((out, *sb.batch_norm_grad(x, x, result)[::3]), expected, strict=True):
        assert (large.reshape(copies, *shape) == part).all()


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_training_on_inputs_too_large_for_the_cache(dtype):
    small = [draw((50, 48), seed).astype(dtype) for seed in range(2)]
    copies = CACHE_BYTES // (2 * small[0].nbytes) + 1
    x, y_grad = (np.concatenate([part] * copies) for part in small)
    result = sb.batch_norm(x)
    x_grad, *sums, _ = sb.batch_norm_grad(x, y_grad, result)
    exact = reference_batch_norm(small[0])
    assert exact.error(result.y[:50]) <= 1
    assert exact.gradient_error(small[1], x_grad[:50], *(total / copies for total in sums)) <= 1
    for large in (result.y, x_grad):
        assert (large.reshape(copies, 50, 48) == large[:50]).all()
