import pickle
import platform

import numpy as np
import pytest

import sparsebn as sb
from sparsebn.conv import pairing, panels, skipping
from sparsebn.dtypes import numpy_dtype
from tests.cpu.test_boundaries import fenced
from tests.support import ROOT, assert_close, assert_same, draw, draw_cloud, f64, golden, run_python

CASES = golden("paddle_conv")


def sparse(case):
    return sb.SparseCOO(case["indices"], case["x"], case["shape"])


@pytest.mark.parametrize("name", [name for name in CASES if "chain" not in name])
def test_recorded_paddle_cases(name):
    case, tolerance = CASES[name], 1e-5 if name.startswith("f32") else 1e-12
    x = sparse(case)
    options = {"stride": case["stride"], "padding": case["padding"], "submanifold": "subm" in name}
    y = sb.sparse_conv(x, case["weight"], case["bias"], **options)
    assert (y.shape, y.dtype) == (tuple(case["out_shape"]), case["y"].dtype)
    assert_same(
        y.coalesce().indices, case["out_indices"]
    )  # Paddle sorts even a submanifold's rows.
    assert_close(y.coalesce().values, case["y"], tolerance)
    if "dx" in case:
        x_grad, weight_grad, bias_grad = sb.sparse_conv_grad(
            x, case["dy"], case["weight"], **options
        )
        assert_close(x_grad.values, case["dx"], tolerance)
        assert_close(weight_grad, case["dweight"], tolerance)
        assert_close(bias_grad, case["dbias"], tolerance)


def test_recorded_chain_shares_one_map():
    case, shared = CASES["f64/chain"], {"submanifold": True, "key": "shared"}
    x, layer = sparse(case), sb.BatchNorm(3, np.float32(0.9), np.float32(1e-5), activation="relu")
    hidden = layer(sb.sparse_conv(x, case["weight1"], **shared))
    kmap = x.kmaps["shared"]
    y = sb.sparse_conv(hidden, case["weight2"], **shared)
    second = sb.sparse_conv_grad(hidden, case["dy"], case["weight2"], **shared)
    first = sb.sparse_conv_grad(x, layer.backward(second.x_grad), case["weight1"], **shared)
    assert y.kmaps == {"shared": kmap}
    assert y.indices is x.indices
    ours = y.values, first.x_grad.values, first.weight_grad, second.weight_grad, layer.weight_grad
    for array, key in zip(ours, ("y", "dx", "dweight1", "dweight2", "dscale"), strict=True):
        assert_close(array, case[key], 1e-11)


@pytest.mark.parametrize("seed", range(40))
def test_against_dense_conv3d(seed):
    torch = pytest.importorskip("torch")
    rng, submanifold = np.random.default_rng(seed), seed % 2 == 0
    kernel, dilation = rng.integers(1, 5, 3), rng.integers(1, 3, 3)
    stride, padding = (
        np.ones(3, int) if submanifold else rng.integers(1, 4, 3),
        rng.integers(0, 4, 3),
    )
    x = draw_cloud(rng.integers(0, 400), 3, seed, np.float64)
    weight = rng.normal(size=(*kernel, 3, 17))
    y = sb.sparse_conv(x, weight, None, stride, padding, dilation, submanifold)
    y_grad = y.with_values(draw(y.values.shape))
    gradients = sb.sparse_conv_grad(x, y_grad, weight, stride, padding, dilation, submanifold)

    def convolve(dense, weight):
        pad = kernel // 2 * dilation if submanifold else padding
        sizes = (tuple(map(int, size)) for size in (stride, pad, dilation))
        weight = weight.permute(4, 3, 0, 1, 2)
        return torch.conv3d(dense.movedim(-1, 1), weight, None, *sizes).movedim(1, -1)

    leaves = [torch.tensor(array, requires_grad=True) for array in (x.to_dense(), weight)]
    dense = convolve(*leaves)
    dense[tuple(y.indices)].backward(torch.tensor(y_grad.values))
    assert_close(y.values, dense[tuple(y.indices)], 1e-11)
    assert_close(gradients.x_grad.values, leaves[0].grad[tuple(x.indices)], 1e-11)
    assert_close(gradients.weight_grad, leaves[1].grad, 1e-10)
    if not submanifold:
        reached = convolve(*(leaf.detach().abs() for leaf in leaves))
        assert y.shape == dense.shape
        assert_same(y.indices, reached[..., 0].nonzero().T)


def test_one_axis_and_float16():
    x = sb.SparseCOO([[0, 0, 1], [3, 2, 2]], np.float16([[1], [2048], [5]]), channel_names=["a"])
    y = sb.sparse_conv(x, [[[1]], [[1]], [[1]]], [1], submanifold=True)
    assert (y.dtype, y.values.tolist(), y.channel_names) == (
        np.float16,
        [[2050], [2050], [6]],
        None,
    )


def test_new_rows_get_no_old_maps_and_keep_their_place_in_the_world():
    x = sb.voxelize([[10.5, 0.5, 0.5], [11.5, 1.5, 1.5]], [[1], [2]], 1)
    x.indices_dict["theirs"] = object()
    y = sb.sparse_conv(x, np.ones((2, 2, 2, 1, 1)), stride=2, key="down")
    assert (list(x.kmaps), y.kmaps, y.indices_dict) == (["down"], {}, {})
    assert (y.values.tolist(), y.grid.centres(y.indices).tolist()) == ([[3]], [[11, 1, 1]])


def test_a_cache_hit_is_checked():
    x, weight = draw_cloud(), np.ones((3, 3, 3, 4, 4))
    sb.sparse_conv(x, weight, submanifold=True, key="k")
    for other in ({"weight": weight[:1]}, {"dilation": 2}, {"submanifold": False}):
        with pytest.raises(ValueError, match=r"kmaps\['k'\] was built for Geometry"):
            sb.sparse_conv(x, **{"weight": weight, "submanifold": True, "key": "k"} | other)
    x.indices[:, :2] = x.indices[:, 1::-1].copy()
    for rows in (x, draw_cloud(20, kmaps=x.kmaps)):
        with pytest.raises(ValueError, match="built for other rows"):
            sb.sparse_conv(rows, weight, submanifold=True, key="k")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"weight": np.ones((3, 3, 4, 2))}, "3 kernel sizes, 4 input channels"),
        ({"weight": np.ones((2, 3, 3, 3, 4))}, "3 kernel sizes, 4 input channels"),
        ({"bias": [1, 2, 3]}, r"must be \(2,\)"),
        ({"stride": 0}, "integers of at least 1"),
        ({"padding": (1, 1)}, "1 or 3 integers"),
        ({"stride": 2, "submanifold": True}, "keeps its sites"),
        ({"dilation": (1, 1, 5)}, r"would be \(7, 7, 0\), with an empty axis"),
        ({"padding": 10**7}, "too large to index"),
        (
            {"x": sb.SparseCOO(np.zeros((4, 2), int), np.ones((2, 4))), "submanifold": True},
            "coalesce",
        ),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        sb.sparse_conv(**{"x": draw_cloud(), "weight": np.ones((3, 3, 3, 4, 2))} | arguments)


def test_an_absurd_kernel_is_refused():
    with pytest.raises(ValueError, match="too many"):
        sb.KernelMap.of(draw_cloud(), 1001)


def test_a_map_is_refused_by_the_memory_it_would_take(monkeypatch):
    monkeypatch.setattr(pairing, "MAX_BYTES", 1 << 20)
    x = draw_cloud(1400)
    assert len(sb.KernelMap.of(x, 3, submanifold=True).pairs) == 27
    for options in ({"submanifold": True}, {"padding": 4}):
        with pytest.raises(ValueError, match="too many pairs"):
            sb.KernelMap.of(x, 9, **options)


@pytest.mark.parametrize("submanifold", [False, True])
@pytest.mark.parametrize(("axis", "index"), [(0, 2), (3, 9), (1, -1), (2, 2**40)])
def test_indices_edited_beyond_the_shape_are_refused(submanifold, axis, index):
    x = draw_cloud()
    x.indices[axis, 7] = index
    with pytest.raises(ValueError, match=f"indices reach {index} on axis {axis}"):
        sb.sparse_conv(x, np.ones((3, 3, 3, 4, 2)), submanifold=submanifold)


@pytest.mark.parametrize("seed", range(24))
def test_pairs_follow_their_definition(seed):
    rng, submanifold, axes = np.random.default_rng(seed), seed % 2 == 0, 1 + seed // 2 % 4
    kernel, dilation, padding = rng.integers(1, [[4], [4], [3]], (3, axes))
    stride = np.ones(axes, int) if submanifold else rng.integers(1, 5, axes)
    shape = (2, *[[300, 20, 9, 7][axes - 1]] * axes)
    # Only a strided convolution may get a site twice.
    sites = rng.choice(np.prod(shape), 300, replace=not submanifold)
    x = sb.SparseCOO(np.array(np.unravel_index(sites, shape)), np.ones((300, 1)), (*shape, 1))
    kmap = sb.KernelMap.of(x, kernel, stride, padding, dilation, submanifold)

    padding = kernel // 2 * dilation if submanifold else padding
    same_cloud = x.indices[0, :, None] == kmap.output_indices[0]
    gaps = x.indices[1:].T[:, None] + padding - kmap.output_indices[1:].T * stride
    for tap, pairs in zip(np.ndindex(*kernel), kmap.pairs, strict=True):
        expected = np.argwhere(same_cloud & (gaps == tap * dilation).all(axis=2))
        assert sorted(np.transpose(pairs).tolist()) == expected.tolist()


def by_pairs(x, y_grad, weight, kmap):
    """The output and both gradients, in float64."""
    x, y_grad, taps = f64(x), f64(y_grad), f64(weight).reshape(-1, *weight.shape[-2:])
    y, x_grad, taps_grad = np.zeros_like(y_grad), np.zeros_like(x), np.zeros_like(taps)
    for tap, (inputs, outputs) in enumerate(kmap.pairs):
        np.add.at(y, outputs, x[inputs] @ taps[tap])
        np.add.at(x_grad, inputs, y_grad[outputs] @ taps[tap].T)
        taps_grad[tap] = x[inputs].T @ y_grad[outputs]
    return y, x_grad, taps_grad.reshape(weight.shape)


def check_whole_numbers(rows, channels, dtype, repeats=False, rectified=False, **options):
    """Small whole numbers have exact sums in any order, so every element must be equal."""
    rng, shape = np.random.default_rng(rows), (2, 40, 40)
    sites = rng.choice(20 if repeats else np.prod(shape), rows, replace=repeats)
    least = 0 if rectified else -3
    values = rng.integers(-3, 4, (rows, channels[0])).clip(least).astype(numpy_dtype(dtype))
    x = sb.SparseCOO(np.array(np.unravel_index(sites, shape)), values, (*shape, channels[0]))
    weight, bias = rng.integers(-3, 4, (3, 2, *channels)), rng.integers(9, size=channels[1])
    y = sb.sparse_conv(x, weight, bias, key="map", **options)
    y_grad = rng.integers(-3, 4, y.values.shape).clip(least)
    gradients = sb.sparse_conv_grad(x, y_grad, weight, key="map", **options)
    expected = by_pairs(values, y_grad, weight, x.kmaps["map"])
    assert y.dtype == gradients.x_grad.dtype == values.dtype
    assert_same(y.values, (expected[0] + bias).astype(values.dtype))
    assert_same(gradients.x_grad.values, expected[1].astype(values.dtype))
    assert_same(gradients.weight_grad, expected[2])


EDGES = [(1, 1), (3, 16), (16, 3), (17, 33), (48, 47), (66, 66), (129, 64), (5, 130), (272, 81)]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("channels", EDGES, ids=str)
def test_every_edge_of_a_tile_a_panel_and_a_block(channels, dtype):
    for rows in (0, 1, 7, 2100 if max(channels) < 100 else 300):
        check_whole_numbers(rows, channels, dtype, submanifold=True)
        check_whole_numbers(rows, channels, dtype, stride=2, padding=1)


@pytest.fixture
def skipped(monkeypatch):
    """Lets any processor skip zeros, and lists whether each kernel did."""
    choices = []

    def choose(*arguments):
        choices.append(skipping.skipping_panels(*arguments))
        return choices[-1]

    monkeypatch.setattr(skipping, "register_bytes", lambda: 32)
    monkeypatch.setattr(panels, "skipping_panels", choose)
    return choices


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("channels", [(64, 64), (49, 96), (65, 66), (129, 250), (400, 81)], ids=str)
def test_every_edge_while_zeros_are_skipped(channels, dtype, skipped):
    for rows in (1, 7, 2100 if max(channels) < 100 else 300):
        check_whole_numbers(rows, channels, dtype, rectified=True, submanifold=True)
        check_whole_numbers(rows, channels, dtype, rectified=True, stride=2, padding=1)
    check_whole_numbers(1500, channels, dtype, repeats=True, rectified=True, stride=2, padding=1)
    assert all(skipped[-3:])


def test_values_without_many_zeros_are_multiplied_in_tiles(skipped):
    check_whole_numbers(300, (64, 64), "float32", submanifold=True)
    assert skipped == [0, 0, 0]


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("spoilt", ["x", "weight", "y_grad"])
def test_a_skipped_zero_hides_nothing_that_is_not_finite(spoilt, bad, skipped):
    rng, x = np.random.default_rng(0), draw_cloud(200, 70, dtype=np.float32)
    x = x.with_values(np.float32(rng.random((200, 70)) < 0.3))
    weight, y_grad = np.ones((3, 1, 1, 70, 70), np.float32), x.values.copy()
    {"x": x.values, "weight": weight[1, 0, 0], "y_grad": y_grad}[spoilt][65, 69] = bad
    y = sb.sparse_conv(x, weight, submanifold=True, key="map")
    with np.errstate(invalid="ignore"):
        x_grad, weight_grad, _ = sb.sparse_conv_grad(x, y_grad, weight, submanifold=True, key="map")
        expected = by_pairs(x.values, y_grad, weight, x.kmaps["map"])
    assert all(skipped)
    for ours, exact in zip((y.values, x_grad.values, weight_grad), expected, strict=True):
        assert_same(ours, exact)


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("channels", [(1, 1), (5, 19), (67, 70), (100, 130)], ids=str)
def test_between_guard_pages(channels, at_end, skipped):
    rng, sites = np.random.default_rng(0), [[0] * 77, range(77)]
    for least in (-3, 0):
        values, y_grad, weight = (
            fenced(np.float32(rng.integers(-3, 4, shape).clip(least)), at_end)
            for shape in [(77, channels[0]), (77, channels[1]), (3, *channels)]
        )
        x, options = sb.SparseCOO(sites, values), {"submanifold": True, "key": "map"}
        y = sb.sparse_conv(x, weight, **options)
        x_grad, weight_grad, _ = sb.sparse_conv_grad(x, y_grad, weight, **options)
        expected = by_pairs(values, y_grad, weight, x.kmaps["map"])
        for ours, exact in zip((y.values, x_grad.values, weight_grad), expected, strict=True):
            assert_same(ours, exact)


def test_a_weight_gradient_over_several_blocks():
    x = sb.SparseCOO([[0] * 9000, range(9000)], np.float32(np.arange(9000 * 5).reshape(-1, 5) % 7))
    weight = np.ones((3, 5, 5))
    weight_grad = sb.sparse_conv_grad(x, x, weight, submanifold=True, key="map").weight_grad
    assert_same(weight_grad, by_pairs(x.values, x.values, weight, x.kmaps["map"])[2])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_values_are_summed_in_float32_and_rounded_once(dtype):
    check_whole_numbers(2100, (66, 20), dtype, submanifold=True)


def test_a_site_repeated_more_often_than_a_block_has_rows():
    check_whole_numbers(3000, (4, 5), "float32", repeats=True, stride=2, padding=1)


def test_a_value_that_is_not_finite_reaches_only_its_neighbours():
    x = sb.SparseCOO(
        [[0] * 4, [0, 1, 5, 9]], np.float32([[1, 1], [np.nan, 1], [1, 1], [np.inf, 1]])
    )
    y = sb.sparse_conv(x, np.ones((3, 2, 1)), submanifold=True)
    assert_same(y.values[:, 0], [np.nan, np.nan, 2, np.inf])


@pytest.mark.slow
def test_any_number_of_threads_gives_the_same_bits():
    code = """
        import numba, numpy as np, sparsebn as sb
        rng, x, results = np.random.default_rng(0), sb.simulate_scan().voxelize(0.6), set()
        x = x.with_values(rng.standard_normal((x.nnz, 50), "f4"))
        weight = rng.standard_normal((3, 3, 3, 50, 70), "f4")
        rectified = x.with_values(x.values.clip(0))
        for threads in (1, 2, 5):
            numba.set_num_threads(threads)
            for each, taps, options in [
                (x, weight, {"submanifold": True}),
                (x, weight, {"stride": 2}),
                (rectified, weight, {"submanifold": True}),
                (rectified, weight[:1, :1, :1], {"stride": 4}),
            ]:
                y = sb.sparse_conv(each, taps, **options)
                x_grad, *others = sb.sparse_conv_grad(each, y, taps, **options)
                results.add(b"".join(a.tobytes() for a in (y.values, x_grad.values, *others)))
        print(len(results))
    """
    assert run_python(code, NUMBA_NUM_THREADS="5") == "4"


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="the targets are x86's")
@pytest.mark.parametrize("features", ["", "+avx,+avx2,+fma"], ids=["SSE2", "AVX2"])
def test_the_tiles_of_narrower_registers(features):
    code = """
        from tests.conv.test_convolution import EDGES, check_whole_numbers
        for channels in EDGES:
            check_whole_numbers(200, channels, "float32", submanifold=True)
            check_whole_numbers(200, channels, "float32", rectified=True, submanifold=True)
    """
    run_python(code, NUMBA_CPU_NAME="x86-64", NUMBA_CPU_FEATURES=features)


def test_maps_pickled_by_the_first_release_still_work():
    stored = (ROOT / "tests" / "formats" / "kernel_maps.pickle").read_bytes()
    x, outputs, pairs = pickle.loads(stored)
    weight = np.arange(9).reshape(3, 3, 1, 1)
    for each in (x, pickle.loads(pickle.dumps(x))):
        for key, kmap in each.kmaps.items():
            assert [sorted(zip(*tap, strict=True)) for tap in kmap.pairs] == pairs[key]
        same = sb.sparse_conv(each, weight, submanifold=True, key="same")
        down = sb.sparse_conv(each, weight, stride=2, padding=1, key="down")
        assert {"same": same.values.tolist(), "down": down.values.tolist()} == outputs
