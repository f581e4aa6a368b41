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
            {"features": [[1], [np.inf]], "names": ["depth"]},
            r"infinite or overflow in channel 0 \('depth",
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


def plane(x, y):
    return np.stack([axis.ravel() for axis in np.meshgrid(x, y, x[:1] * 0, indexing="ij")], axis=1)


@pytest.mark.parametrize(
    ("steps", "size"),
    [
        (lambda n: np.arange(n) * 0.1, 0.1),
        (lambda n: np.arange(n) / 10, 0.1),
        (lambda n: np.linspace(-60, -60 + (n - 1) / 10, n), 0.1),
        (lambda n: np.arange(n) * 10 * 0.01 + 5_849_000, 0.1),
        (lambda n: (np.arange(n) * 3 + 63_600_000) * 0.01, 0.03),
        (lambda n: np.float32(np.arange(n) / 10 - 60), 0.1),
        (lambda n: np.arange(n, dtype="f4") * np.float32(0.05), 0.05),
        (lambda n: np.float32(np.arange(n) / 10).astype(float), 0.1),
        (lambda n: np.arange(n) / 10, np.float32(0.1)),
        (lambda n: np.float32(np.arange(n) / 10 - 60), np.float32([0.1, 0.1, 0.1])),
        (lambda n: np.arange(n) * 0.01 + 5_849_000.37 - 5_849_000.37, 0.01),
    ],
)
def test_a_point_on_a_boundary_starts_its_voxel(steps, size):
    xyz = plane(steps(1200), steps(50))
    x, rows = sb.voxelize(xyz, xyz, size, return_inverse=True)
    assert x.shape == (1, 1200, 50, 1, 3)
    assert_same(rows, np.arange(60_000))
    assert (
        sb.voxelize(
            xyz, xyz, size, origin=np.subtract(x.grid.origin, 7 * np.array(x.grid.voxel_size))
        ).nnz
        == 60_000
    )


@pytest.mark.parametrize(
    ("below", "size", "cell"),
    [
        (0.3 - 1e-9, 0.1, 2),
        (5_849_000.099, 0.1, 58_490_000),
        (np.float32(0.299999), 0.1, 2),
        (np.float32(4_999_999.5), 20, 249_999),
    ],
)
def test_a_point_short_of_a_boundary_stays_below(below, size, cell):
    xyz = np.full((1, 3), below)
    assert sb.voxelize(xyz, xyz, size).grid.origin[0] == cell * size


def test_whole_map_coordinates_are_exact_beside_an_origin_at_a_half():
    xyz = [[0, 5_400_000, 0], [0, 5_400_001, 0]]
    assert sb.voxelize(xyz, xyz, 20, origin=(0, 5_399_980.5, 0)).indices[2].tolist() == [0, 1]


@pytest.mark.parametrize("name", ["FID", "treeid", "return_number", "user_data", "ring"])
def test_a_code_in_a_matrix_takes_the_majority(name):
    assert sb.voxelize(np.zeros((3, 3)), [[1], [9], [9]], 1, names=[name]).values.item() == 9


@pytest.mark.parametrize("count", [20, 3000, 50_000])
@pytest.mark.parametrize("strays", [[[0, 0, 0]], [[5e5, 4e6, 9e3], [500_700, 4e6, 0]]])
def test_strays_do_not_move_the_default_size(count, strays):
    xyz = np.random.default_rng(0).uniform(0, 1, (count, 3)) * (300, 300, 20) + (5e5, 4e6, 0)
    for points in (xyz, np.vstack([strays, xyz]), np.vstack([xyz, strays])):
        assert sb.read_points(points).default_voxel_size() == (0.2, 0.2, 0.2)
        assert sb.voxelize(points, points).grid.voxel_size == (0.2, 0.2, 0.2)


def test_a_stray_in_a_real_tile(clouds):
    xyz = np.vstack([sb.read_points(clouds / "autzen_trim.laz").xyz, [0, 0, 0]])
    x = sb.voxelize(xyz, xyz)
    assert x.grid.voxel_size == (1, 1, 1)
    assert x.nnz == len(np.unique(np.round(xyz * 100).astype(int) // 100, axis=0))


DEGREES = np.random.default_rng(0).uniform((10, 60, 100), (10.01, 60.01, 160), (500, 3))


@pytest.mark.parametrize("crs", ["EPSG:4326", "EPSG:4979", 'COMPD_CS["a",GEOGCS["b"],VERT_CS[]]'])
def test_declared_degrees_get_a_size_for_each_axis(crs):
    x = sb.PointCloud(dict(zip("xyz", DEGREES.T, strict=True)), crs=crs).voxelize()
    assert (x.grid.voxel_size, x.nnz) == ((1e-5, 5e-6, 1), 500)


@pytest.mark.parametrize("xyz", [DEGREES, np.vstack([POINTS, POINTS + 1e6])])
def test_a_cloud_that_would_collapse_asks_for_a_size(xyz):
    with pytest.raises(ValueError, match=r"degrees.*give voxel_size"):
        sb.read_points(xyz).voxelize()


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_missing_values_are_skipped_and_stay_missing(dtype):
    xyz = [[0, 0, 0]] * 3 + [[1, 0, 0]]
    features = np.array([[1, 1], [np.nan, 2], [4, 6], [np.nan, 5]], dtype)
    for given in (features, np.ma.array(np.nan_to_num(features), mask=np.isnan(features))):
        x = sb.voxelize(xyz, given, 1)
        np.testing.assert_array_equal(
            x.values, np.array([[2.5, 3], [np.nan, 5]], dtype), strict=True
        )


@pytest.mark.parametrize("kinds", [[1, 9, 4], [-1, 2**40, 2**40 + 1], [2.0, 6.0, np.nan]])
def test_labels_take_the_majority(kinds):
    labels = np.random.default_rng(0).choice(kinds, len(POINTS))
    cloud = sb.read_points(POINTS).with_fields(treeID=labels, stand=labels, height=labels)
    x, rows = cloud.voxelize(1.5, ["treeID", "stand", "height"], return_inverse=True)
    for row, (tree, stand, height) in enumerate(x.values):
        votes = labels[(rows == row) & ~np.isnan(labels)]
        values, counts = np.unique(votes, return_counts=True)
        winner, mean = (values[counts.argmax()], votes.mean()) if len(votes) else (np.nan, np.nan)
        np.testing.assert_array_equal([tree, stand], winner)
        np.testing.assert_allclose(height, mean, rtol=1e-6)


def test_a_matrix_has_labels_only_where_its_names_say_so():
    x = sb.voxelize(np.zeros((3, 3)), [[1, 1], [9, 9], [9, 8]], 1, names=["label", "a"])
    assert x.values.tolist() == [[9, 6]]


def test_unstack_undoes_stack():
    parts = [
        sb.voxelize(p, p, 0.5, names=["a", "b", "c"]) for p in (POINTS, POINTS[:0], POINTS + 9)
    ]
    batch = sb.stack([*parts, parts[1]])
    back = sb.unstack(batch)
    for part, cloud in zip([*parts, parts[1]], back, strict=True):
        assert (cloud.shape[0], cloud.channel_names) == (1, part.channel_names)
        assert_same(cloud.values, part.values)
        assert_same(cloud.grid.centres(cloud.indices), part.grid.centres(part.indices))
    assert sb.stack(back).shape == batch.shape
    assert_same(sb.stack(back).indices, batch.indices)
    with pytest.raises(ValueError, match="no batch axis"):
        sb.unstack(sb.SparseCOO(batch.indices[1:], batch.values, grid=batch.grid))


@pytest.mark.parametrize("channels", [0, 1, 4, 9])
def test_many_points_on_several_threads(channels):
    xyz, features = draw((90_000, 3)), draw((90_000, channels), 1).astype(np.float32)
    x, rows = sb.voxelize(xyz, features, 0.25, return_inverse=True)
    assert_same(rows, np.unique(np.floor(xyz * 4) @ [1e6, 1e3, 1], return_inverse=True)[1])
    for means, column in zip(x.values.T, features.T, strict=True):
        assert_same(means, np.float32(np.bincount(rows, column) / np.bincount(rows)))
