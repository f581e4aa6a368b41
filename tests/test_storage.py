import json
import os
import pickle
import sys

import numpy as np
import pytest

import sparsebn as sb
from tests.support import DTYPES, ROOT, assert_close, assert_same, draw_cloud, run_python


@pytest.mark.parametrize("dtype", [*DTYPES, "int16"])
def test_a_cloud_round_trips_bit_for_bit(tmp_path, dtype):
    grid = sb.VoxelGrid((0.1, 1 / 3, 2), (636_000.1, -5, 1e-9))
    x = draw_cloud(grid=grid, channel_names=["x", "<b>", "höhe", "a,b"]).astype(dtype)
    sb.save(tmp_path / "cloud", x)
    back = sb.load(tmp_path / "cloud")
    assert repr(back) == repr(x)
    assert (back.indices.tobytes(), back.values.tobytes()) == (
        x.indices.tobytes(),
        x.values.tobytes(),
    )


def test_kernel_maps_come_back(tmp_path):
    x = draw_cloud(indices_dict={"theirs": object()})
    sb.KernelMap.of(x, 3, submanifold=True, key="same")
    sb.KernelMap.of(x, (2, 3, 1), 2, 1, 2, key=7)
    with pytest.warns(RuntimeWarning, match="1 cached maps are not saved"):
        sb.save(tmp_path / "x.npz", x)
    back = sb.load(tmp_path / "x.npz").kmaps
    assert repr(back) == repr(x.kmaps)
    for key, kmap in x.kmaps.items():
        assert_same(np.hstack(back[key].pairs), np.hstack(kmap.pairs))


def test_format_1_still_opens():
    path = ROOT / "tests" / "formats" / "version1.npz"
    x, layer = sb.load(path), sb.load_layer(path)
    assert (x.indices.tolist(), x.values.tolist()) == ([[0, 0], [0, 1], [0, 0], [0, 0]], [[1], [5]])
    assert (x.dtype, x.channel_names) == (np.float16, ("höhe",))
    assert x.grid == sb.VoxelGrid(0.5, (636_000, 0, 0))
    assert x.kmaps["k"].geometry.kernel == (3, 3, 3)
    assert (layer.momentum, layer.training, layer(x).values.tolist()) == (0.5, False, [[0], [1]])


def test_a_layer_round_trips_alone_or_beside_a_cloud(tmp_path):
    x = draw_cloud()
    layer = sb.BatchNorm(4, 0.5, 1e-3, affine=False, activation="relu", dtype=np.float32).fit(x)
    sb.save(tmp_path / "alone.npz", layer)
    sb.save(tmp_path / "both.npz", x, layer)
    for back in (sb.load(tmp_path / "alone.npz"), sb.load_layer(tmp_path / "both.npz")):
        assert (repr(back), back.dtype, back.affine) == (repr(layer), np.float32, False)
        assert_same(back(x).values, layer(x).values)


def test_a_layer_keeps_its_channel_names(tmp_path):
    x = draw_cloud(channel_names=list("abcd"))
    sb.save(path := tmp_path / "layer.npz", sb.BatchNorm(4, activation=("leaky_relu", 0.2)).fit(x))
    back = sb.load(path)
    assert (back.channel_names, back.activation) == (tuple("abcd"), ("leaky_relu", 0.2))
    with pytest.raises(ValueError, match="channel"):
        back(draw_cloud(channel_names=list("dcba")))


def test_a_scaler_round_trips_and_goes_on_learning(tmp_path):
    first, second = (draw_cloud(seed=seed, channel_names=list("abcg")) for seed in (0, 1))
    for x in (first, second):
        x.values[:, 3], x.values[::7, 0] = x.indices[0], np.nan
    scaler = sb.Scaler(["c", "a"], by="g", shared=[("a", "c")], dtype="float64").fit(first)
    sb.save(tmp_path / "alone.npz", scaler)
    sb.save(tmp_path / "both.npz", first, scaler)
    expected = pickle.loads(pickle.dumps(scaler)).partial_fit(second).transform(second).values
    for back in (sb.load(tmp_path / "alone.npz"), sb.load_scaler(tmp_path / "both.npz")):
        assert (repr(back), back._repr_html_()) == (repr(scaler), scaler._repr_html_())
        assert back.transform(first).values.tobytes() == scaler.transform(first).values.tobytes()
        assert_same(back.partial_fit(second).transform(second).values, expected)
    with pytest.raises(ValueError, match="holds no layer, only a scaler"):
        sb.load_layer(tmp_path / "alone.npz")
    with pytest.raises(ValueError, match="call fit first"):
        sb.save(tmp_path / "new.npz", sb.Scaler())


def test_the_version_rises_only_for_what_version_1_cannot_hold(tmp_path):
    for item, version in ((draw_cloud(), 1), (sb.BatchNorm(4), 1), (sb.Scaler().fit([[1]]), 2)):
        sb.save(path := tmp_path / "x.npz", item)
        with np.load(path) as arrays:
            assert json.loads(arrays["sparsebn"].item())["version"] == version


@pytest.mark.parametrize("name", ["tile.laz", "tile.PLY", "tile.pcd.bin", "tile.csv", "tile.npy"])
def test_a_scan_is_never_replaced_by_a_zip(tmp_path, name):
    (path := tmp_path / name).write_bytes(b"the scan")
    with pytest.raises(ValueError, match=r"path .* is that of a point cloud"):
        sb.save(path, draw_cloud())
    assert path.read_bytes() == b"the scan"


@pytest.mark.parametrize("index", [9, -1])
def test_indices_edited_beyond_the_shape_are_refused(tmp_path, index):
    x = draw_cloud()
    x.indices[2, 0] = index
    with pytest.raises(ValueError, match=f"indices reach {index} on axis 2"):
        sb.save(tmp_path / "x.npz", x)
    assert os.listdir(tmp_path) == []


def test_a_flipped_bit_in_an_arrays_header_is_never_read_as_other_values(tmp_path):
    sb.save(path := tmp_path / "x.npz", draw_cloud(rows=1400))  # More than zipfile reads ahead.
    whole = path.read_bytes()
    start = whole.rindex(b"\x93NUMPY")
    for position in (start + 8, start + 9, whole.index(b"1400", start)):
        for bit in range(8):
            flipped = bytearray(whole)
            flipped[position] ^= 1 << bit
            path.write_bytes(flipped)
            with pytest.raises(ValueError, match="cannot load"):
                sb.load(path)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's memory limit")
def test_under_a_memory_limit_an_intact_file_is_not_called_damaged(tmp_path):
    sb.save(path := tmp_path / "x.npz", sb.SparseCOO([[0]], np.zeros((1, 20_000_000), np.float32)))
    code = f"""
        import resource
        from sparsebn import load
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 20_000_000, -1))
        try:
            load({str(path)!r})
        except MemoryError:
            print("no memory")
    """
    assert run_python(code) == "no memory"


def test_what_the_release_pickled_opens_whole_and_works():
    with (ROOT / "tests" / "formats" / "numpy_objects.pickle").open("rb") as file:
        x, grid, layer, moments, expected = pickle.load(file)
    assert (x.channel_names, x.shape, x.dtype) == (("z", "höhe"), (1, 4, 4, 4, 2), np.float32)
    assert x.grid == grid == sb.VoxelGrid((0.5, 0.5, 0.25), (636_000, 849_000, 400))
    assert_same(x.indices, expected["indices"])
    assert x.kmaps["k"].fits(x)
    convolved = sb.sparse_conv(x, expected["weight"], submanifold=True, key="k")
    assert_close(convolved.values, expected["convolved"], 1e-5)

    assert (layer.momentum, layer.epsilon, layer.unbiased, layer.training) == (
        0.5,
        1e-3,
        True,
        True,
    )
    assert_close(layer(x).values, expected["y"])
    assert_close(layer.backward(x).values, expected["x_grad"], 1e-5)
    assert_close(layer.running_var, expected["running_var"])
    assert "BatchNorm" in layer._repr_html_()

    both = moments + sb.Moments.of(x)
    assert (moments.count, both.count, both.channel_names) == (x.nnz, 2 * x.nnz, x.channel_names)
    assert_close(both.variance, x.values.var(axis=0))


def test_a_failed_write_keeps_the_old_file(tmp_path):
    resource = pytest.importorskip("resource")
    sb.save(path := tmp_path / "x.npz", draw_cloud(rows=5))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        with pytest.raises(OSError, match=r"x\.npz"):
            sb.save(path, draw_cloud(rows=1000))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir(tmp_path) == ["x.npz"]
    assert sb.load(path).nnz == 5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sparsebn": '{"version": 99}'}, "format 99 needs a newer sparsebn"),
        ({"sparsebn": "[]"}, "damaged"),
        ({"indices": np.full((4, 50), 9)}, "outside the shape"),
        ({"values": np.ones((50, 4), np.int8)}, "header says float32"),
        ({"values": np.array([print], object)}, "allow_pickle"),
    ],
)
def test_load_validates(tmp_path, change, message):
    sb.save(path := tmp_path / "x.npz", draw_cloud())
    with np.load(path) as arrays:
        arrays = dict(arrays) | change
    np.savez(path, **arrays)
    with pytest.raises(ValueError, match=message):
        sb.load(path)


def test_a_damaged_file_is_refused_or_read_right(tmp_path):
    x = draw_cloud(rows=5)
    sb.save(path := tmp_path / "x.npz", x)
    whole = np.fromfile(path, np.uint8)
    rng = np.random.default_rng(0)
    refused = 0
    for position in range(0, len(whole), 3):
        flipped = whole.copy()
        flipped[position] ^= rng.integers(1, 256, dtype=np.uint8)
        for damaged in (flipped, whole[:position]):
            damaged.tofile(path)
            try:
                back = sb.load(path)
            except ValueError:
                refused += 1
            else:
                assert (repr(back), back.values.tobytes()) == (repr(x), x.values.tobytes())
    assert refused > len(whole) // 3
