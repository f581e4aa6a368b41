"""What a LAS file declares, on the way in and on the way out."""

import struct

import numpy as np
import pytest

import sparsebn as sb
from tests.support import assert_same

laspy = pytest.importorskip("laspy")

STEPS = np.arange(6)


def entry(name, kind, no_data=None, scale=None):
    """An Extra Bytes entry, laid out as the specification has it."""
    options = (no_data is not None) | (scale is not None) << 3
    missing = struct.pack("<d" if kind > 8 else "<q", no_data or 0)
    return struct.pack("<2xBB32s4x8s64xd72x", kind, options, name, missing, scale or 0)


def tile(path, columns=(), records=(), point_format=6, version="1.4", **fields):
    """Six points, with `columns` as extra bytes that only the given records describe."""
    las = laspy.create(point_format=point_format, file_version=version)
    las.add_extra_dims([laspy.ExtraBytesParams(f"e{n}", c.dtype) for n, c in enumerate(columns)])
    las.x, las.y, las.z = STEPS, STEPS, STEPS
    for name, values in (fields | {f"e{n}": c for n, c in enumerate(columns)}).items():
        las[name] = values
    las.vlrs[:] = [laspy.VLR("LASF_Spec", 4, "", record) for record in records]
    las.write(path)
    return path


@pytest.fixture(params=["las", "laz"])
def paths(request, tmp_path):
    return tmp_path / f"in.{request.param}", tmp_path / f"out.{request.param}"


@pytest.mark.parametrize(
    ("dtype", "kind", "no_data", "scale"),
    [("i2", 4, -9999, None), ("i4", 6, -9999, 0.5), ("f4", 9, -3.4e38, None), ("u1", 1, 255, None)],
)
def test_a_no_data_value_is_missing(paths, dtype, kind, no_data, scale):
    stored = np.array([1, 2, 3, 4, 5, no_data], dtype)
    cloud = sb.read_points(tile(paths[0], [stored], [entry(b"height", kind, no_data, scale)]))
    expected = np.array([1, 2, 3, 4, 5, np.nan]) * (scale or 1)
    np.testing.assert_array_equal(cloud["height"], expected)
    assert cloud.voxelize(10, ["height"]).values[0, 0] == 3 * (scale or 1)
    sb.write_points(paths[1], cloud.with_fields(height=expected[::-1]))
    assert_same(laspy.read(paths[1]).points.array["height"], stored[::-1])


@pytest.mark.parametrize("point_format", [1, 6])
def test_withheld_points_are_dropped_and_counted(paths, point_format):
    tile(paths[0], point_format=point_format, withheld=STEPS == 2)
    for source in (paths[0], laspy.read(paths[0])):
        cloud = sb.read_points(source)
        assert (cloud["z"].tolist(), cloud.dropped) == ([0, 1, 3, 4, 5], 1)
        assert_same(cloud.kept, STEPS != 2)


@pytest.mark.parametrize(
    ("records", "names"),
    [
        ([entry(b"a", 3), entry(b"b", 3)], ["a", "b"]),
        ([entry(b"a", 3) + entry(b"a", 3)], ["a", "a_2"]),
        ([entry(b"intensity", 3) + entry(b"z", 3)], ["intensity_2", "z_2"]),
        ([entry(b"a", 13)] * 2, ["a_0", "a_1"]),
        ([entry(b"a", 3)], ["a"]),
        ([], []),
    ],
)
def test_extra_bytes_are_fields_only_where_they_are_described(paths, records, names):
    columns = [STEPS.astype("u2"), STEPS.astype("u2") * 1000]
    cloud = sb.read_points(tile(paths[0], columns, records))
    sb.write_points(paths[1], cloud.with_fields(new=STEPS / 2))
    back = sb.read_points(paths[1])
    for read, added in ((cloud, []), (back, ["new"])):
        assert list(read.fields)[18:] == names + added
        assert [read[name].tolist() for name in names] == [
            c.tolist() for c in columns[: len(names)]
        ]
    assert_same(laspy.read(paths[1])["new"], STEPS / 2)
    assert_same(bytes_of(laspy.read(paths[1]))[:, 30:34].view("u2").T, columns)


def bytes_of(las):
    return las.points.array.view("u1").reshape(len(las.points), -1)


def projection_in(path):
    """The CRS records, without laspy, which changes some as it parses them."""
    records = path.read_bytes().split(b"LASF_Projection\0")[1:]
    return [record[36 : 36 + int.from_bytes(record[2:4], "little")] for record in records]


def test_padding_among_the_geotiff_keys_does_not_become_a_key(paths):
    las, keys = laspy.read(tile(paths[0], [], [], 3, "1.2")), (3072, 0, 1, 25832)
    padded = struct.pack("<12H", 1, 1, 0, 1, *keys, 0, 0, 0, 0)
    las.vlrs.append(laspy.VLR("LASF_Projection", 34735, "", padded))
    las.write(paths[0])
    for source, written in ((paths[0], padded), (laspy.read(paths[0]), padded[:16])):
        sb.write_points(paths[1], cloud := sb.read_points(source), overwrite=True)
        assert (cloud.crs, projection_in(paths[1])) == ("EPSG:25832", [written])


@pytest.mark.parametrize("point_format", range(11))
def test_every_standard_field_agrees_with_laspy_and_can_be_changed(tmp_path, point_format):
    las = laspy.read(tile(tmp_path / "in.las", point_format=point_format))
    bytes_of(las)[:] = np.random.default_rng(0).integers(256, size=bytes_of(las).shape)
    las.withheld[:] = 0
    cloud = sb.read_points(las)
    for name, column in cloud.fields.items():
        np.testing.assert_array_equal(column, las[name], strict=False)
    backwards = cloud.with_fields(**{name: column[::-1] for name, column in cloud.fields.items()})
    sb.write_points(tmp_path / "out.las", backwards)
    assert_same(bytes_of(laspy.read(tmp_path / "out.las")), bytes_of(las)[::-1])


@pytest.mark.parametrize(
    "name", ["autzen_trim.laz", "aerial_pf8_extrabytes.laz", "extrabytes.las", "sample_c.las"]
)
def test_real_tiles_come_back_bit_for_bit(clouds, paths, name):
    cloud, source = sb.read_points(clouds / name), laspy.read(clouds / name)
    part = cloud[cloud["z"] > np.median(cloud["z"])]
    predicted, scaled = part["classification"] == 2, np.float32(part["z"] / 7)
    sb.write_points(paths[1], part.with_fields(predicted=predicted, scaled=scaled))
    las = laspy.read(paths[1])
    assert_same(bytes_of(las)[:, :-5], bytes_of(source)[part.kept])
    assert_same(las["predicted"], predicted)
    assert_same(las["scaled"], scaled)
    assert_same([las.header.mins, las.header.maxs], [part.xyz.min(axis=0), part.xyz.max(axis=0)])
    for key in ("scales", "offsets", "version", "uuid", "system_identifier", "generating_software"):
        assert np.all(getattr(las.header, key) == getattr(source.header, key))
    assert sb.read_points(paths[1]).crs == cloud.crs
    assert projection_in(paths[1]) == projection_in(clouds / name)
    assert las.header.parse_crs() == source.header.parse_crs()


@pytest.mark.parametrize(("version", "point_format"), [("1.2", 3), ("1.4", 6)])
@pytest.mark.parametrize("code", [4326, 25832])
def test_a_crs_can_be_given(paths, version, point_format, code):
    pyproj = pytest.importorskip("pyproj")
    cloud = sb.read_points(tile(paths[0], version=version, point_format=point_format))
    assert cloud.crs is None
    cloud.crs = f"EPSG:{code}"
    sb.write_points(paths[1], cloud)
    back = sb.read_points(paths[1])
    assert (
        pyproj.CRS(back.crs).to_epsg() == laspy.read(paths[1]).header.parse_crs().to_epsg() == code
    )
    assert (len(set(back.default_voxel_size())) > 1) == (code == 4326)


def test_extended_records_are_read_and_kept(paths):
    las, wkt = laspy.read(tile(paths[0])), sb.simulate_scan(aerial=True).crs
    las.evlrs += [laspy.VLR("LASF_Projection", 2112, "", wkt.encode()), laspy.VLR("a", 1, "", b"b")]
    las.write(paths[0])
    sb.write_points(paths[1], sb.read_points(paths[0]))
    assert sb.read_points(paths[1]).crs == wkt
    assert laspy.read(paths[1]).evlrs[1].record_data == b"b"
    paths[0].write_bytes(paths[0].read_bytes()[:-1])
    with pytest.raises(ValueError, match="truncated"):
        sb.read_points(paths[0])


def test_a_field_edited_in_place_is_written(paths):
    cloud = sb.read_points(tile(paths[0], point_format=3))
    cloud["classification"][1], cloud["intensity"][2] = 6, 7
    cloud["z"][3] = cloud.xyz[3, 2] = 0.07
    sb.write_points(paths[1], cloud)
    las = laspy.read(paths[1])
    assert (las.classification[1], las.intensity[2], las.Z[3]) == (6, 7, 7)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"classification": 32}, "'classification' does not fit.* from 0 to 31"),
        ({"intensity": 0.5}, "'intensity' does not fit"),
        ({"intensity": -1}, "'intensity' does not fit"),
        ({"red": np.nan}, "'red' does not fit"),
        ({"z": 0.001}, "'z' does not fit.*steps of 0.01"),
        ({"x": 1e9}, "'x' does not fit"),
        ({"a" * 33: 1}, "1 to 32 bytes"),
        ({"X": 1}, "the format's own"),
        ({"note": "a"}, "'note' does not hold numbers"),
    ],
)
def test_what_las_cannot_hold_is_refused(paths, fields, cause):
    cloud = sb.read_points(tile(paths[0], point_format=3))
    with pytest.raises(ValueError, match=cause):
        sb.write_points(paths[1], cloud.with_fields(**fields))
    assert list(paths[0].parent.iterdir()) == [paths[0]]


def old_file(path, place, byte):
    """LAS 1.1 with 50 points, and one byte of its header changed."""
    las = laspy.create(point_format=1, file_version="1.1")
    las.x = las.y = las.z = np.arange(50)
    las.write(path)
    content = bytearray(path.read_bytes())
    content[place] = byte
    path.write_bytes(content)
    return path


@pytest.mark.parametrize("count", [0, 10])
def test_points_beyond_the_headers_count_are_not_lost(tmp_path, count):
    with pytest.raises(ValueError, match=f"holds 50 points, but its header says {count}"):
        sb.read_points(old_file(tmp_path / "a.las", 107, count))


def test_zeros_after_the_points_are_padding(tmp_path):
    path = old_file(tmp_path / "a.las", 107, 50)
    path.write_bytes(path.read_bytes() + bytes(3 * 28))
    assert len(sb.read_points(path)) == 50


def test_version_1_0_is_written_as_it_came(tmp_path):
    source = old_file(tmp_path / "a.las", 25, 0)
    sb.write_points(tmp_path / "b.las", sb.read_points(source))
    assert (tmp_path / "b.las").read_bytes() == source.read_bytes()


def test_a_chunk_of_points_needs_its_header(tmp_path):
    with laspy.open(old_file(tmp_path / "a.las", 107, 50)) as reader:
        points = reader.read_points(20)
    with pytest.raises(TypeError, match=r"source .* laspy.LasData\(reader.header, points\)"):
        sb.read_points(points)
    assert sb.read_points(laspy.LasData(reader.header, points))["x"].tolist() == [*range(20)]
