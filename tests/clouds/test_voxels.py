import numpy as np
import pytest

import sparsebn as sb
from tests.support import assert_close, assert_same, draw

POINTS = draw((2000, 3))


@pytest.mark.parametrize("offset", [0, -40, (636_000, 5_849_000, 400)])
@pytest.mark.parametrize("size", [1.0, (0.7, 2, 3), 2e-5])
def test_means_agree_with_the_obvious_way(offset, size):
    xyz, features = POINTS + offset, 3e8 + draw((2000, 2), 1)
    x, inverse = sb.voxelize(xyz, features, size, return_inverse=True)
    cells, rows = np.unique(np.floor(xyz / size), axis=0, return_inverse=True)
    assert_same(inverse, rows.ravel())
    assert_same(x.indices[1:].T, cells - cells.min(axis=0))
    assert_same(x.indices[0], 0)
    for channel, column in enumerate(features.T - 3e8):
        means = np.bincount(inverse, column) / np.bincount(inverse)
        assert_close(x.values[:, channel] - 3e8, means, 1e-7)
    assert (abs(x.grid.centres(x.indices)[inverse] - xyz) <= np.divide(size, 2) + 1e-8).all()


@pytest.mark.parametrize(
    ("features", "dtype"),
    [
        (np.uint16([[65535]]), "float32"),
        (np.int64([[2**24]]), "float32"),
        (np.int32([[-(2**24) - 1]]), "float64"),
        (np.array([[True]]), "float32"),
        (np.float16([[0.1]]), "float16"),
        (np.array([[0.1]], ">f8"), "float64"),
    ],
)
def test_feature_dtypes_lose_no_digits(features, dtype):
    x = sb.voxelize(np.zeros((7, 3)), features.repeat(7, axis=0), 1)
    assert x.dtype == dtype
    assert_same(x.values, features)


def test_tiles_share_one_lattice_and_keep_their_places_in_a_batch():
    xyz = np.round(POINTS + 1000, 1)  # Every point lies on a voxel's face.
    west = xyz[:, 0] < np.median(xyz[:, 0])
    whole = sb.voxelize(xyz, xyz, 0.1)
    batch = sb.stack(sb.voxelize(part, part, 0.1) for part in (xyz[west], xyz[:0], xyz[~west]))
    assert (batch.shape, batch.grid) == ((3, *whole.shape[1:]), whole.grid)
    assert set(batch.indices[0]) == {0, 2}
    assert_same(batch.indices[1:], whole.indices[1:])
    assert_same(sb.voxelize(xyz, xyz, 0.1, origin=whole.grid.origin).indices, whole.indices)


def test_a_given_origin_is_kept():
    x = sb.voxelize([[0.2, 0.3, 5]], [[1]], 1, origin=(-0.75, -0.75, 0))
    assert (x.indices.T.tolist(), x.grid.origin) == ([[0, 0, 1, 5]], (-0.75, -0.75, 0))


@pytest.mark.parametrize(
    ("extent", "size"), [(0, 1), (0.16, 1e-4), (160, 0.1), (3000, 2), (7e3, 5)]
)
def test_the_default_size_follows_the_extent(extent, size):
    assert sb.voxelize([[0, 0, 0], [0, extent, 0]], [[1], [2]]).grid.voxel_size == (size,) * 3


def test_a_long_axis_gets_int64_indices():
    assert sb.voxelize([[0, 0, 0], [2**40, 0, 0]], [[1], [2]], 1).indices[1].tolist() == [0, 2**40]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"xyz": [[0, 0, np.nan], [np.inf, 0, 0]]}, "2 points have a NaN or infinite coordinate"),
        ({"xyz": [[0, 0], [1, 1]]}, r"must be \[n, 3\]"),
        ({"xyz": [[0, 0, 0], [1e7, 1e7, 1e7]]}, "too many to index"),
        ({"voxel_size": 1e-300}, "finer than float64"),
        ({"voxel_size": 0}, "must be one positive number"),
        ({"voxel_size": (1, 1)}, "must be one positive number or 3"),
        ({"origin": (0.5, 0, 0)}, "below the origin"),
        ({"features": [1, 2]}, r"must be \[2, C\]"),
        (
            {"features": [[1], [np.nan]], "names": ["depth"]},
            r"NaN or infinity in channel 0 \('depth",
        ),
    ],
)
def test_no_silent_answers(change, message):
    arguments = {"xyz": [[0, 0, 0], [1, 1, 1]], "features": [[1], [2]], "voxel_size": 1}
    with pytest.raises(ValueError, match=message):
        sb.voxelize(**arguments | change)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"voxel_size": 2}, "differing voxel sizes"),
        ({"names": list("abc")}, "differing channel names"),
        ({"origin": (-99.5,) * 3}, "not whole voxels apart"),
    ],
)
def test_stack_refuses_clouds_that_do_not_match(other, message):
    clouds = [sb.voxelize(POINTS, POINTS, **{"voxel_size": 1} | change) for change in ({}, other)]
    with pytest.raises(ValueError, match=message):
        sb.stack(clouds)
