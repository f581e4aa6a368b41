import numpy as np
import pytest

import sparsebn as sb
from tests.support import assert_same, draw

SUFFIXES = ["las", "LAZ", "ply"]


def round_trip(path, cloud):
    sb.write_points(path, cloud)
    return sb.read_points(path)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("rows", [0, 40_000])
def test_every_field_and_the_crs_come_back(tmp_path, suffix, rows):
    cloud = sb.simulate_scan(aerial=True)[:rows]
    numbers = np.arange(rows) % 100
    added = {code: numbers.astype(code) for code in ("bool", "i1", ">u2", "i8", "u8", "f2", "f4")}
    cloud = cloud.with_fields(gaps=np.where(numbers, 0.1, np.nan), large=numbers << 40, **added)
    back = round_trip(tmp_path / f"out.{suffix}", cloud)
    assert back.crs == cloud.crs
    np.testing.assert_allclose(back.xyz, cloud.xyz, rtol=1e-15)
    for name in list(cloud.fields)[3:]:
        np.testing.assert_array_equal(back[name], cloud[name])


@pytest.mark.parametrize(
    ("xyz", "scale"),
    [
        (np.round(draw((99, 3))), 0.01),
        (np.round(draw((99, 3)) + 5e6, 4), 1e-4),
        (np.float32(np.round(draw((99, 3)), 3)), 1e-3),
        (np.linspace(0, 1000, 3 * 99).reshape(-1, 3), 1e-6),
    ],
)
def test_a_new_las_files_scale_follows_the_decimals(tmp_path, xyz, scale):
    back = round_trip(tmp_path / "out.las", sb.read_points(xyz))
    assert (
        pytest.importorskip("laspy").read(tmp_path / "out.las").header.scales.tolist()
        == [scale] * 3
    )
    assert abs(back.xyz.astype(xyz.dtype) - xyz).max() <= (5.001e-7 if scale == 1e-6 else 1e-9)


@pytest.mark.parametrize(
    ("suffix", "fields", "cause"),
    [
        ("las", {"x": [0.001, 1e7]}, "too far for LAS to hold all its decimals"),
        ("las", {"classification": [1.5, 2]}, "'classification' does not fit"),
        ("ply", {"id": [2**60 + 1, 0]}, "PLY has no int64"),
        ("ply", {"a b": 1}, "one word"),
        ("npz", {}, "must end in one of .las, .laz, .ply"),
    ],
)
def test_nothing_is_rounded_and_a_refusal_keeps_the_old_file(tmp_path, suffix, fields, cause):
    (path := tmp_path / f"out.{suffix}").write_text("old")
    with pytest.raises(ValueError, match=cause):
        sb.write_points(path, sb.read_points(np.eye(2, 3)).with_fields(**fields), overwrite=True)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_file_is_replaced_only_when_asked(tmp_path, suffix):
    cloud = round_trip(path := tmp_path / f"out.{suffix}", sb.read_points(np.eye(3)))
    with pytest.raises(FileExistsError, match="overwrite=True"):
        sb.write_points(path, cloud[:1])
    assert len(sb.read_points(path)) == 3
    sb.write_points(path, cloud[:1], overwrite=True)
    assert len(sb.read_points(path)) == 1


def test_another_library_reads_the_ply(tmp_path):
    sb.write_points(tmp_path / "out.ply", cloud := sb.simulate_scan())
    assert_same(pytest.importorskip("trimesh").load(tmp_path / "out.ply").vertices, cloud.xyz)


def test_fields_that_were_scaled_and_restored_fit_their_places_again(tmp_path):
    cloud = round_trip(tmp_path / "a.las", sb.simulate_scan(aerial=True)[:2000])
    scaler = sb.Scaler().fit(cloud)
    restored = scaler.inverse_transform(scaler.transform(cloud))
    assert (restored["red"] != cloud["red"]).any()
    sb.write_points(tmp_path / "b.las", restored)
    assert (tmp_path / "b.las").read_bytes() == (tmp_path / "a.las").read_bytes()
