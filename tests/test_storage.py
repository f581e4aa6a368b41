import os

import numpy as np
import pytest

import sparsebn as sb
from tests.support import DTYPES, ROOT, assert_same, draw_cloud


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
