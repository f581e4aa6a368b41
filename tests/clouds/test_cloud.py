import pickle

import numpy as np
import pytest

import sparsebn as sb
from tests.support import ROOT, assert_same

XYZ = {"x": [0.0, np.nan, 2, 3], "y": [0, 1, 2, 3], "z": [5, 6, 7, 8]}


@pytest.fixture
def cloud():
    return sb.PointCloud(XYZ | {"note": list("abcd")}, crs="EPSG:25832")


@pytest.mark.parametrize("key", [[False, True, True], slice(1, None), [1, -1], np.uint8([1, 2])])
def test_a_selection_remembers_the_sources_rows(cloud, key):
    part = cloud[key]
    assert (part["note"].tolist(), part.xyz[:, 2].tolist()) == (["c", "d"], [7, 8])
    assert (part.kept.tolist(), part.crs) == ([False, False, True, True], "EPSG:25832")
    assert part[part["z"] > 7].kept.tolist() == [False, False, False, True]
    assert (cloud.kept.tolist(), cloud.dropped) == ([True, False, True, True], 1)


def test_with_fields_leaves_the_cloud_alone(cloud):
    other = cloud.with_fields(z=[1, np.nan, 3], **{"self": 4, "a b": [7, 8, 9]})
    assert other.xyz.tolist() == [[0, 0, 1], [3, 3, 3]]
    assert (other["self"].tolist(), other["a b"].tolist()) == ([4, 4], [7, 9])
    assert (other.kept.tolist(), other.dropped) == ([True, False, False, True], 2)
    assert (cloud["z"].tolist(), "self" in cloud, cloud.dropped) == ([5, 7, 8], False, 1)


def test_copies(cloud):
    pytest.importorskip("pandas")
    frame = cloud.to_pandas()
    assert_same(sb.read_points(frame).xyz, cloud.xyz)
    frame.loc[0, "z"] = 0
    assert (cloud["z"][0], frame["note"].tolist()) == (5, ["a", "c", "d"])
    assert_same(pickle.loads(pickle.dumps(cloud)).kept, cloud.kept)


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda c: c["w"], KeyError, "no 'w' among the fields"),
        (lambda c: c[["x", "y"]], TypeError, "cloud.features"),
        (lambda c: c[0], TypeError, "a mask, a slice or row numbers"),
        (lambda c: c[[True] * 4], ValueError, "mask has 4 values, but there are 3"),
        (lambda c: c[[3]], IndexError, "beyond the cloud's 3 points"),
        (lambda c: c.with_fields(a=[1, 2, 3, 4]), ValueError, r"'a' has shape \(4,\)"),
        (lambda c: c.voxelize(1, ["note"]), ValueError, "features has 'note'"),
        (lambda c: c.features(7), ValueError, r"names is \[7\]"),
        (lambda c: sb.PointCloud(c.fields, crs=4326), TypeError, "crs must be"),
        (np.asarray, TypeError, "cloud.features"),
    ],
)
def test_misuse_names_its_cause(cloud, misuse, error, message):
    with pytest.raises(error, match=message):
        misuse(cloud)


def test_a_mask_means_missing():
    mask = [False, False, True, False]
    fields = XYZ | {"y": np.ma.array(XYZ["y"], mask=[1, 0, 0, 0])}
    cloud = sb.PointCloud(fields | {"height": np.ma.array([1, 2, -9999, 4], mask=mask)})
    np.testing.assert_array_equal(cloud["height"], [np.nan, 4])
    assert cloud.voxelize(10).values.tolist() == [[2.5, 2.5, 7.5, 4]]


WHOLE, FRACTIONS = [1, 2], [0.5, 2]
FEATURES = "intensity scalar_Intensity red R nir scan_angle_rank HeightAboveGround Deviation"
LABELS = "treeID gt cls FID OBJECTID scalar_Classification ring user_data column_3 height_class"
LABELS += " tile_x red_flag return_number pred"
TIMES = "gps_time GpsTime gpstime Time t timestamp scalar_Gps_Time offset_time time(s) nsec"


@pytest.mark.parametrize(
    ("names", "values", "is_feature"),
    [
        (FEATURES, WHOLE, True),
        (FEATURES + " column_3 vegetation_index centimetres", FRACTIONS, True),
        ("height anything", [0.5, np.nan], True),
        (LABELS, WHOLE, False),
        (LABELS, [1.0, np.nan], False),
        ("label class_probability", FRACTIONS, False),
        (TIMES, FRACTIONS, False),
        ("intensity", [np.nan, np.nan], False),
        ("intensity", [1, np.inf], False),
        ("intensity", [True, False], False),
        ("intensity", ["a", "b"], False),
    ],
)
def test_default_features(names, values, is_feature):
    names = names.split()
    cloud = sb.PointCloud(dict.fromkeys("xyz", WHOLE) | dict.fromkeys(names, values))
    assert cloud.measurements() == ["x", "y", "z", *(names if is_feature else [])]
    assert list(cloud.left_out()) == ([] if is_feature else names)


def test_the_aerial_scan_is_like_a_las_tile():
    cloud = sb.simulate_scan(aerial=True)
    assert "UTM zone 32N" in repr(cloud)
    assert cloud.measurements() == ["x", "y", "z", "intensity", "red", "green", "blue"]
    ground, tree = (cloud[cloud["classification"] == kind]["z"].mean() for kind in (2, 5))
    assert 5 < tree - ground < 15
    assert_same(sb.simulate_scan(aerial=True).xyz, cloud.xyz)


@pytest.mark.parametrize("name", ["t_ns", "TIMEOFFSET", "adjustedtime", "TOW", "JulianDay", "Zeit"])
def test_other_names_of_time(name):
    cloud = sb.PointCloud({"x": [0], "y": [0], "z": [0], name: [0.5], "centimetres": [0.5]})
    assert cloud.left_out() == {name: "time"}


@pytest.mark.parametrize("part", [lambda cloud: cloud.xyz[:, 2], lambda cloud: cloud["z"]])
def test_coordinates_edited_in_place_are_never_half_used(tmp_path, part):
    cloud = sb.read_points(np.ones((20_000, 3)))
    part(cloud)[-1] = 0
    for use in (cloud.voxelize, lambda: sb.write_points(tmp_path / "a.ply", cloud)):
        with pytest.raises(ValueError, match=r"edited in place.*with_fields\(z="):
            use()


def test_a_cloud_pickled_by_version_0_1():
    cloud = pickle.loads((ROOT / "tests" / "formats" / "point_cloud.pickle").read_bytes())
    assert (cloud.crs, cloud[1:].kept.tolist()) == (None, [False, True, True])
    assert cloud.voxelize(10).values.tolist() == [[1, 0, 6, 3]]
