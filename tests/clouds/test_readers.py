import struct

import numpy as np
import pytest

import sparsebn as sb
from tests.support import assert_same

# Their published means are of float32 values, and the digits in the files differ slightly.
ASCII = {"bun_zipper_res3.ply", "lamppost.pcd", "ascii_packed_rgb.pcd"}
SAMPLES = {
    "autzen_trim.laz": (110_000, 636546.404951, 849145.785739, 430.337524818),
    "sample_c.las": (14_408, 674567.045584, 1206774.55741, 651.085638681),
    "extrabytes.las": (1065, 637296.735183, 851249.538488, 434.097840376),
    "aerial_pf8_extrabytes.laz": (37_805, 698094.206389, 6259935.11661, 99.113463034),
    "kitti_000000.bin": (125_635, 0.0857585056971, 0.124093580468, -1.03260765693),
    "nuscenes_lidar_top.pcd.bin": (34_688, 0.983292818082, -0.982176233375, -0.503400829164),
    "lidar_source.ply": (69_792, 0.273276174151, -1.08598854697, -0.620300222768),
    "lidar_target_big_endian.ply": (69_088, 0.323084260137, -0.978000290168, -0.628721925627),
    "bun_zipper_res3.ply": (1889, -0.0260236936438, 0.0939279341387, 0.00866204807914),
    "office1.pcd": (254_456, -0.182060137016, -0.12016792983, 4.01020457374),
    "fragment.pcd": (113_662, 2.27219892233, 1.73894217085, 1.31530002392),
    "lamppost.pcd": (1771, -10.1041607849, 0.0740047995483, -2.14474920039),
    "ascii_packed_rgb.pcd": (213, 0.00906073838115, 0.15169854059, 0),
    "car_cloud400.csv": (24_989, 0.527500165373, 0.332355039328, 3.90443886493),
    "points_agisoft.xyz": (100, 665183.806181, 5648350.38101, 242.46723207),
    "test.pts": (19, -18.5627465789, -21.7096131579, -1.19121278947),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_real_files(clouds, name):
    count, *means = SAMPLES[name]
    cloud = sb.read_points(clouds / name)
    assert (len(cloud), cloud.xyz.dtype) == (count, np.float64)
    np.testing.assert_allclose(cloud.xyz.mean(axis=0), means, rtol=1e-7 if name in ASCII else 1e-11)
    assert cloud.voxelize().channel_names[:3] == ("x", "y", "z")


def test_las_fields_keep_their_names_and_types(clouds):
    cloud = sb.read_points(clouds / "extrabytes.las")
    assert {"intensity", "Intensity", "Colors_2", "classification"} <= cloud.fields.keys()
    assert (cloud.fields["gps_time"].dtype, cloud.fields["red"].dtype) == (np.float64, np.uint16)
    assert not {"classification", "return_number", "point_source_id"} & set(cloud.measurements())


def test_the_samples_other_fields(clouds):
    assert {path.name for path in clouds.iterdir()} == {*SAMPLES, "SOURCES.md"}
    colours = ["red", "green", "blue"]
    office = sb.read_points(clouds / "office1.pcd")
    assert (office.dropped, list(office.fields)[3:]) == (307_200 - 254_456, colours)
    assert list(sb.read_points(clouds / "test.pts").fields)[3:] == ["intensity", *colours]
    assert list(sb.read_points(clouds / "points_agisoft.xyz").fields)[3:] == colours
    assert list(sb.read_points(clouds / "car_cloud400.csv").fields)[3:] == ["nx", "ny", "nz"]


def write_las(path, rows=500):
    las = pytest.importorskip("laspy").create(point_format=3)
    las.x, las.y, las.z = np.random.default_rng(0).uniform(0, 100, (3, rows))
    with path.open("wb") as file:
        las.write(file, do_compress=path.suffix.lower() == ".laz")
    return las


@pytest.mark.parametrize("name", ["SCAN.LAS", "scan.laz"])
@pytest.mark.parametrize("rows", [0, 500])
def test_las_round_trip(tmp_path, name, rows):
    las = write_las(tmp_path / name, rows)
    assert_same(sb.read_points(tmp_path / name).xyz, las.xyz)


@pytest.mark.parametrize("name", ["scan.las", "scan.laz"])
@pytest.mark.parametrize("damage", ["empty", "half header", "half", "last row", "huge count"])
def test_damaged_las_is_refused(tmp_path, name, damage):
    write_las(path := tmp_path / name)
    whole = path.read_bytes()
    path.write_bytes(
        {
            "empty": b"",
            "half header": whole[:120],
            "half": whole[: len(whole) // 2],
            "last row": whole[:-34],
            "huge count": whole[:107] + struct.pack("<I", 4 * 10**9) + whole[111:],
        }[damage]
    )
    with pytest.raises(ValueError, match=f"cannot read .*{name}: it is truncated"):
        sb.read_points(path)


@pytest.mark.parametrize("sample", ["kitti_000000.bin", "nuscenes_lidar_top.pcd.bin"])
def test_a_bare_bin_is_recognized_by_its_contents(clouds, tmp_path, sample):
    (path := tmp_path / "scan.bin").write_bytes((clouds / sample).read_bytes())
    assert len(sb.read_points(path)) == SAMPLES[sample][0]
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(ValueError, match="truncated"):
        sb.read_points(path)


@pytest.mark.parametrize("columns", [3, 6])
@pytest.mark.parametrize("span", [(-50, 50), (0, 1), (0, 90)])
def test_an_unclear_bin_asks_for_its_columns(tmp_path, columns, span):
    rows = np.random.default_rng(0).uniform(*span, (600, columns)).astype("<f4")
    rows.tofile(path := tmp_path / "scan.bin")
    with pytest.raises(ValueError, match="columns=N"):
        sb.read_points(path)
    assert_same(sb.read_points(path, columns=columns).xyz, rows[:, :3])


def scan(rows=600):
    rng = np.random.default_rng(0)
    return np.c_[rng.uniform((-50, -50, -2), (50, 50, 3), (rows, 3)), rng.integers(256, size=rows)]


@pytest.mark.parametrize("rows", [40, 600])
@pytest.mark.parametrize(
    "layout",
    [
        lambda rows: rows[:, :3],
        lambda rows: rows,
        lambda rows: rows.round(),
        lambda rows: rows.astype("f4").astype("f8"),
        lambda rows: rows.astype(">f4"),
        lambda rows: (rows * 1000).astype("i4"),
        lambda rows: np.c_[rows, rows[:, :3] / 50, rows[:, 3] % 9].astype("f4"),
        lambda rows: np.c_[rows, rows[:, [3, 3]]].astype("f4"),
        lambda rows: np.c_[rows, rows[:, [3, 3, 3, 3]] % (40, 40, 4, 9)].astype("f4"),
    ],
)
def test_a_bin_of_another_layout_is_never_scrambled(tmp_path, layout, rows):
    stored = layout(scan(rows))
    stored.tofile(path := tmp_path / "scan.pcd.bin")
    count = stored.shape[1]
    with pytest.raises(ValueError, match=r"columns=N.*dtype="):
        sb.read_points(path)
    if stored.dtype != "<f4":
        with pytest.raises(ValueError, match="dtype="):
            sb.read_points(path, columns=count)
    assert_same(sb.read_points(path, columns=count, dtype=stored.dtype).xyz, stored[:, :3])


def test_a_bins_content_counts_for_more_than_its_name(tmp_path):
    (rows := scan(40).astype("f4")).tofile(path := tmp_path / "scan.pcd.bin")
    assert_same(sb.read_points(path).xyz, rows[:, :3])
    assert_same(sb.read_points(path, ["y", "x", "z", "label"])["y"], rows[:, 0])
