import os
import re
import shutil
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest

import sparsebn as sb
from sparsebn.cli import main, paths
from tests.support import ROOT, WINDOWS, assert_close, assert_same, draw, run_python


def test_with_no_file_it_runs_on_a_simulated_scan():
    command = [sys.executable, "-m", "sparsebn"]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert report.startswith("simulated LiDAR scan")
    rows = [line.split() for line in report.splitlines() if line.startswith(("z ", "intensity "))]
    assert_close([[float(cell) for cell in row[3:]] for row in rows], [[0, 1]] * 2, 1e-5)
    assert "features float32, statistics float64, result float32" in report


def test_the_output_holds_the_result_and_its_statistics(clouds, tmp_path):
    source, output = clouds / "autzen_trim.laz", tmp_path / "out.npz"
    assert main([str(source), "-o", str(output)]) == 0
    x, y = sb.read_points(source).voxelize(), sb.load(output)
    assert repr(y) == repr(x)
    assert_same(sb.load_layer(output)(x).values, y.values)
    assert_close(y.values.std(axis=0), 1, 1e-12)
    assert_close(sb.load_scaler(output).inverse_transform(y).values, x.values, 1e-12)
    with np.load(output) as arrays:
        assert arrays["sources"].tolist() == [str(source)]


def test_several_files_as_one_batch(clouds, tmp_path):
    sources = [str(clouds / name) for name in ("autzen_trim.laz", "extrabytes.las")]
    options = ["--features", "z, gps_time", "--dtype", "float16", "--voxel-size", "3"]
    assert main([*sources, *options, "-o", str(tmp_path / "out.npz")]) == 0
    y = sb.load(tmp_path / "out.npz")
    assert (y.shape[0], y.channel_names, y.dtype) == (2, ("z", "gps_time"), np.float16)
    assert y.grid.voxel_size == (3, 3, 3)
    assert_close(sb.Moments.of(y).variance, 1, 1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.bin"], "[WinError 2]" if WINDOWS else "No such file"),
        ([__file__], "must end in one of"),
        (["--features", "colour"], "must be among ['x', 'y', 'z', 'intensity', 'ring']"),
        (["--voxel-size", "-1"], "must be one positive number"),
        (["-o", "no/such/folder.npz"], repr(str(Path("no/such/folder.npz")))),
        (["-o", "out.csv"], "must be a folder, or end in .npz, .las"),
        (["-o", "out.laz", "--format", "ply"], "--format is for the files in a folder"),
        (["--save-stats", "stats.laz"], "must end in .npz"),
        (["--raw-dtype", "float64"], "only for .bin files"),
    ],
)
def test_errors_are_one_line_and_a_status(capsys, monkeypatch, tmp_path, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert main(arguments) == 1
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.fixture
def survey(tmp_path, monkeypatch):
    """A folder of tiles, three of which share a stem."""
    pytest.importorskip("tqdm")
    pytest.importorskip("pandas")
    monkeypatch.chdir(tmp_path)
    Path("tiles/east").mkdir(parents=True)
    tiles = [draw((300 + 50 * n, 4), n) + np.array([40 * n, 0, 0, 0]) for n in range(3)]
    np.save("tiles/t.npy", tiles[0])
    np.savetxt("tiles/t.xyz", tiles[1])
    np.save("tiles/east/t.npy", tiles[2])
    return dict(zip(("t.npy.npz", "t.xyz.npz", "east/t.npz"), tiles, strict=True))


def test_each_tile_gets_the_statistics_of_all(survey, capsys):
    assert main(["tiles", "tiles/t.npy", "-o", "out", "--voxel-size", "2"]) == 0
    assert "3/3" in capsys.readouterr().err
    voxels = {name: sb.voxelize(tile[:, :3], tile, 2) for name, tile in survey.items()}
    layer = sb.BatchNorm(4, epsilon=0).fit(voxels.values())
    for name, x in voxels.items():
        y = sb.load(Path("out", name))
        assert y.grid == x.grid
        assert_close(y.values, layer(x).values, 1e-12)

    assert main(["tiles/east", "-o", "out/east"]) == 1
    assert "pass --overwrite" in capsys.readouterr().err
    assert main(["tiles/east", "-o", "out/east", "--overwrite"]) == 0


def test_only_on_windows_the_command_expands_wildcards(survey, capsys):
    Path("tiles").rename("[2024]")
    Path("[2024]/.t.npy").touch()
    assert main(["[2024]/*.?py", "[2024]/*/t.npy", "-o", "out"]) == (0 if WINDOWS else 1)
    assert (
        sorted(Path("out").rglob("*.npz")) == [Path("out/east/t.npz"), Path("out/t.npz")] * WINDOWS
    )
    assert main(["*.laz"]) == 1
    assert re.search(r"No such file.*\*\.laz", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("tiles", "outputs"),
    [
        (["C:/a/t.laz", "c:/A/b/u.laz"], ["t.laz", "b/u.laz"]),
        (["C:/a/t.laz", "D:/a/t.laz", "D:/a/b/u.laz"], ["C/t.laz", "D/t.laz", "D/b/u.laz"]),
        (["C:/a/t.laz", "//host/share/t.laz"], ["C/t.laz", "host/share/t.laz"]),
    ],
)
def test_tiles_on_several_drives_get_a_folder_for_each(tiles, outputs):
    relative = paths.below_common_folder(list(map(PureWindowsPath, tiles)))
    assert [path.as_posix() for path in relative] == outputs


def test_saved_statistics_apply_to_new_tiles(survey, capsys):
    assert main(["tiles", "-o", "out", "--save-stats", "stats.npz"]) == 0
    for saved in ("stats.npz", "out/t.npy.npz"):
        assert main(["tiles/east", "--stats", saved, "-o", "new.npz", "--overwrite"]) == 0
        assert_same(sb.load("new.npz").values, sb.load("out/east/t.npz").values)
    assert main(["tiles", "--stats", "stats.npz", "--voxel-size", "7"]) == 1
    assert "is for the features" in capsys.readouterr().err


def test_unreadable_tiles_are_all_named_and_nothing_is_written(survey, capsys):
    Path("tiles/bad.npy").write_text("?")
    Path("tiles/ragged.txt").write_text("1 2 3 4\n1 2 3 4 5 6\n1 2 3 4\n")
    assert main(["tiles", "-o", "out", "--save-stats", "stats.npz"]) == 1
    assert re.search("2 of 5 tiles failed:\n.*bad.npy.*\n.*ragged.txt", capsys.readouterr().err)
    assert [path.name for path in Path().iterdir()] == ["tiles"]


def test_an_input_is_never_an_output(survey, capsys):
    sb.write_points("tile.ply", sb.read_points("tiles/t.npy"))
    whole = Path("tile.ply").read_bytes()
    for outputs in (["-o", "tile.ply"], ["-o", ".", "--format", "ply"]):
        assert main(["tile.ply", *outputs, "--overwrite"]) == 1
        assert "is an input or another output" in capsys.readouterr().err
    assert Path("tile.ply").read_bytes() == whole


@pytest.mark.parametrize(
    "output", ["-o out.npz", "-o out.ply", "--save-stats stats.npz", "--plot scan.png"]
)
def test_no_output_replaces_a_file_unasked(survey, capsys, output):
    (path := Path(output.split()[1])).write_text("mine")
    assert main(["tiles/t.npy", *output.split()]) == 1
    assert (path.read_text(), "pass --overwrite" in capsys.readouterr().err) == ("mine", True)
    assert main(["tiles/t.npy", *output.split(), "--overwrite"]) == 0
    assert path.stat().st_size > 1000


def test_ctrl_c_while_writing_leaves_nothing_behind(survey, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: signal.raise_signal(signal.SIGINT))
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job has none.
    try:
        assert main(["tiles", "-o", "out.npz"]) == 130
    finally:
        signal.signal(signal.SIGINT, handler)
    assert os.listdir() == ["tiles"]


def test_a_full_disk_is_one_line_and_leaves_the_old_output(survey, capsys):
    resource = pytest.importorskip("resource")
    assert main(["tiles", "-o", "out.npz"]) == 0
    whole, limits = Path("out.npz").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(whole) // 2, limits[1]))
    try:
        status = main(["tiles", "-o", "out.npz", "--overwrite"])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (status, sorted(os.listdir())) == (1, ["out.npz", "tiles"])
    assert Path("out.npz").read_bytes() == whole
    assert "out.npz" in capsys.readouterr().err.splitlines()[-1]


def test_memory_stays_that_of_one_tile(survey):
    peaks = []
    for tiles in (3, 3, 30):  # The first run loads the kernels.
        for n in range(tiles):
            np.save(f"tiles/{n}.npy", draw((20_000, 4), n))
        tracemalloc.start()
        assert main(["tiles", "-o", "out", "--overwrite"]) == 0
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.2 * peaks[1]


@pytest.mark.parametrize("over", ["points", "voxels"])
def test_plot(tmp_path, over):
    image = pytest.importorskip("matplotlib.image")
    assert main(["--plot", str(tmp_path / "scan.png"), "--over", over]) == 0
    assert image.imread(tmp_path / "scan.png").std() > 0.05


def test_help_and_wrong_arguments_need_no_numba(tmp_path):
    (tmp_path / "taken.npz").touch()
    code = f"""
        import contextlib, os, sys
        from sparsebn.cli import main
        os.chdir({str(tmp_path)!r})
        for line in ("--help", "--dtype x", "no.laz", "taken.npz", "--columns 2", "-o taken.npz"):
            with contextlib.suppress(SystemExit):
                assert main(line.split()) == 1
        assert "numba" not in sys.modules
    """
    assert "--voxel-size" in run_python(code)


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a tile of 500 points into the folder "tiles", with these fields, and returns it."""
    pytest.importorskip("tqdm")
    monkeypatch.chdir(tmp_path)
    Path("tiles").mkdir()

    def write(name, crs=None, **fields):
        xyz = (10 * draw((500, 3), len(os.listdir("tiles")))).round(2)
        cloud = sb.PointCloud(dict(zip("xyz", xyz.T, strict=True)) | fields, crs=crs)
        sb.write_points(Path("tiles", name), cloud)
        return cloud

    return write


RAMP = np.linspace(0, 1, 500)


def test_small_values_get_deviation_1_and_missing_ones_stay_missing(write, capsys):
    small = np.where(RAMP < 0.1, np.nan, 1e-5 * RAMP)
    write("a.ply", curvature=small, treeID=np.arange(500, dtype=np.int32), gps_time=RAMP)
    assert main(["tiles", "-o", "out.npz", "--voxel-size", "0.001"]) == 0
    y, report = sb.load("out.npz"), capsys.readouterr().out
    assert y.channel_names == ("x", "y", "z", "curvature")
    assert_close(np.nanstd(y.values, axis=0), 1, 1e-12)
    assert np.isnan(y.values).sum(axis=0).tolist() == [0, 0, 0, 50]
    assert "statistics over voxels of 0.001\n" in report
    assert re.search(r"left out \(.*identifier\): treeID\nleft out \(time\): gps_time", report)
    assert "50 in curvature" in report


def test_points_are_written_with_their_normalized_features(clouds, tmp_path, capsys):
    laspy = pytest.importorskip("laspy")
    source, output = clouds / "aerial_pf8_extrabytes.laz", tmp_path / "out.laz"
    assert main([str(source), "-o", str(output)]) == 0
    assert "statistics over points\n" in capsys.readouterr().out
    before, after = laspy.read(source), laspy.read(output)
    old, new = (las.points.array[:, None].view(np.uint8) for las in (before, after))
    assert_same(new[:, : old.shape[1]], old)
    z = np.asarray(before.z)
    assert_close(after["z_normalized"], (z - z.mean()) / z.std())

    assert main([str(source), "-o", str(output), "--over", "voxels", "--overwrite"]) == 0
    assert ", applied to points" in capsys.readouterr().out
    heights = sb.read_points(source).voxelize(features=["z"]).values
    assert_close(laspy.read(output)["z_normalized"], (z - heights.mean()) / heights.std())
    assert main([str(output), "-o", str(tmp_path / "again.laz")]) == 1
    assert "'z_normalized'" in capsys.readouterr().err


def test_a_folder_of_points_can_lie_among_its_tiles(write, capsys):
    tiles = {"a": write("a.laz"), "b": write("b.ply")}
    assert main(["tiles", "-o", "out.laz"]) == 1
    assert "-o FOLDER --format laz" in capsys.readouterr().err
    for _ in range(2):
        assert main(["tiles", "-o", "tiles/out", "--format", "laz", "--overwrite"]) == 0
    assert sorted(os.listdir("tiles/out")) == ["a.laz", "b.laz"]
    z = np.concatenate([cloud["z"] for cloud in tiles.values()])
    for name, cloud in tiles.items():
        written = sb.read_points(f"tiles/out/{name}.laz")
        assert_close(written["z_normalized"], (cloud["z"] - z.mean()) / z.std())


def test_the_features_are_those_that_all_tiles_have(write, capsys):
    write("a.ply", intensity=RAMP, curvature=RAMP, width=RAMP)
    write("b.ply", scalar_Intensity=RAMP, range=RAMP)
    write("c.ply", reflectance=RAMP, width=RAMP)
    assert main(["tiles", "-o", "out.npz"]) == 0
    assert sb.load("out.npz").channel_names == ("x", "y", "z", "intensity")
    report = capsys.readouterr().out
    assert re.search(r"left out \(not in tiles.b.ply\): curvature, width", report)
    assert "left out (not in every tile): range\n" in report
    with np.load("out.npz") as arrays:
        assert [Path(source).name for source in arrays["sources"]] == ["a.ply", "b.ply", "c.ply"]
    assert main(["tiles", "--features", "z,width"]) == 1
    assert re.search(r"b.ply: it lacks \['width'\]", capsys.readouterr().err)

    write("d.ply", reflectance=-20 * RAMP)  # Decibels.
    assert main(["tiles"]) == 0
    assert re.search(r"left out \(not in tiles.d.ply\): intensity", capsys.readouterr().out)


def test_a_largest_tile_without_intensity_is_named_for_it(write, capsys):
    write("a.ply", intensity=RAMP)
    np.save("tiles/large.npy", draw((5000, 3)))
    assert main(["tiles"]) == 0
    assert "left out (not in every tile): intensity" in capsys.readouterr().out


def test_a_field_that_las_only_has_room_for_is_not_pooled(write, capsys):
    write("a.las", intensity=np.arange(500))
    write("b.las")
    assert main(["tiles"]) == 0
    assert re.search(r"left out \(all zero in tiles.b.las\): intensity", capsys.readouterr().out)


def test_tiles_in_other_reference_systems(write, capsys):
    pyproj = pytest.importorskip("pyproj")
    write("a.ply", "EPSG:25832")
    write("b.ply", pyproj.CRS("EPSG:25832").to_wkt("WKT1_ESRI"))
    write("c.ply", "EPSG:32632+5783")  # Another datum, and a vertical one.
    write("d.ply")
    assert main(["tiles", "--save-stats", "stats.npz"]) == 0
    write("zone.ply", "EPSG:25833")
    for arguments in (["tiles"], ["tiles/zone.ply", "--stats", "stats.npz"]):
        assert main(arguments) == 1
        assert re.search(r"zone.ply: its CRS is EPSG:25833.*x and y", capsys.readouterr().err)
    assert main(["tiles", "--features", "z"]) == 0
    write("feet.ply", "EPSG:25832+6360")
    assert main(["tiles", "--features", "z"]) == 1
    assert re.search(r"feet.ply: .* units differ", capsys.readouterr().err)


def test_a_readme_that_lists_numbers_is_no_tile(write, capsys):
    write("a.ply")
    Path("tiles/ReadMe.txt").write_text("Bounds\n412000 5300000 101\n413000 5301000 120\n")
    assert main(["tiles"]) == 0
    assert "a.ply: 500 points" in capsys.readouterr().out


def test_scan_angles_are_brought_to_one_unit(write):
    degrees = (np.arange(500) % 11 * 3 - 15).astype(np.int8)
    write("old.ply", scan_angle_rank=degrees)
    write("new.ply", scan_angle=(degrees / 0.006).round().astype(np.int16))
    assert main(["tiles", "-o", "out", "--format", "ply", "--save-stats", "stats.npz"]) == 0
    assert main(["tiles/old.ply", "-o", "out/later.ply", "--stats", "stats.npz"]) == 0
    for name in ("old", "new", "later"):
        angles = sb.read_points(f"out/{name}.ply")["scan_angle_normalized"]
        assert_close(angles, (degrees - degrees.mean()) / degrees.std())


@pytest.mark.parametrize(
    ("name", "low", "high"), [("red", 255, 65535), ("red", 1, 255), ("intensity", 1, 255)]
)
def test_values_on_different_scales_are_not_pooled(write, capsys, name, low, high):
    write("a.ply", **{name: low * RAMP})
    write("b.ply", **{name: high * RAMP})
    assert main(["tiles", "--save-stats", "stats.npz"]) == (0 if name == "intensity" else 1)
    assert re.search("on different scales.*a.ply.*b.ply", "".join(capsys.readouterr()))
    assert name != "intensity" or sb.load("stats.npz").features_ == ("x", "y", "z")
    assert main(["tiles", "--features", name]) == (0 if name == "intensity" else 1)
    for fitted, new in ("ab", "ba"):
        assert main([f"tiles/{fitted}.ply", "--save-stats", f"{fitted}.npz"]) == 0
        assert main([f"tiles/{new}.ply", "--stats", f"{fitted}.npz", "-o", "out"]) == 1
    assert not Path("out").exists()


def test_a_readme_among_the_tiles_is_skipped(write, capsys):
    write("a.ply")
    Path("tiles/README.txt").write_text("Flown in May.\nBounds: 1 2 3\nAsk the survey office.\n")
    np.savetxt("tiles/b.txt", draw((20, 3)), header="A long\npreamble\n" * 20)
    assert main(["tiles", "-o", "out"]) == 0
    assert "README.txt" in capsys.readouterr().err
    assert sorted(os.listdir("out")) == ["a.npz", "b.npz"]
    assert main(["tiles/README.txt"]) == 1


@pytest.mark.skipif(os.name != "posix", reason="needs symbolic links")
def test_links_in_a_circle_are_followed_once(write, capsys):
    write("a.ply")
    for name in ("here", "again"):
        Path("tiles", name).symlink_to(".")
    Path("tiles/up").symlink_to("..")
    assert main(["tiles"]) == 0
    assert "a.ply: 500 points" in capsys.readouterr().out


def test_columns_and_raw_dtype_go_to_the_files_that_need_them(write):
    cloud = write("a.laz")
    table = np.column_stack([np.arange(500), cloud.xyz])
    table.tofile("tiles/b.bin")
    np.savetxt("tiles/c.txt", table)
    options = ["--columns", "id,x,y,z", "--raw-dtype", "float64", "--dtype", "float16"]
    assert main(["tiles", *options, "-o", "out"]) == 0
    first, *others = (sb.load(f"out/{name}.npz") for name in "abc")
    assert first.dtype == np.float16
    for other in others:
        assert_close(other.values, first.values, 1e-3)
    cloud.xyz.astype(np.float32).tofile("three.bin")
    assert main(["three.bin", "--columns", "3", "--over", "points", "--save-stats", "s.npz"]) == 0
    assert_close(sb.load("s.npz").mean_, cloud.xyz.mean(axis=0))


def test_statistics_from_version_0_1_give_what_that_version_gave(write):
    np.save("t.npy", [[0, 0, 0, 0.001], [1, 0, 2, 0.002], [2, 3, 4, 0.006]])
    statistics = str(ROOT / "tests" / "formats" / "version1_statistics.npz")
    z = [-1.2247425750014138, 0, 1.2247425750014138]
    small = [-0.5222329678670935, -0.26111648393354675, 0.7833494518006403]
    for source, output in ((statistics, "first.npz"), ("first.npz", "second.npz")):
        assert main(["t.npy", "--stats", source, "-o", output]) == 0
        assert sb.load(output).grid.voxel_size == (0.5, 0.5, 0.5)
        assert_close(sb.load(output).values.T, [z, small], 1e-14)


def test_a_programs_scaler_serves_as_statistics(write):
    cloud = write("a.ply")
    sb.save("scaler.npz", scaler := sb.Scaler(["z", "x"], shared=[("z", "x")]).fit(cloud[:99]))
    assert main(["tiles", "--stats", "scaler.npz", "-o", "out.ply"]) == 0
    assert_close(sb.read_points("out.ply")["x_normalized"], scaler.transform(cloud)["x"])


@pytest.mark.skipif(sys.platform != "linux", reason="needs file names that are not text")
def test_names_reach_the_terminal_and_the_plot_as_plain_text(write, capsys):
    pytest.importorskip("matplotlib")
    name = os.fsdecode(b"h\xf6he\x1b[2J.csv")
    np.savetxt(name, draw((50, 4)), delimiter=",", header="x,y,z,\x1b[31mred\x07", comments="")
    assert main([name, "-o", "out.npz", "--plot", "out.png"]) == 0
    assert main([name, "--features", "\x1b[0m"]) == 1
    printed = "".join(capsys.readouterr())
    assert r"\x1b[31mred\x07" in printed
    assert printed.replace("\n", "").isprintable()
    with np.load("out.npz") as arrays:
        assert arrays["sources"].tolist() == [name]


def test_the_manuals_commands(write):
    pytest.importorskip("matplotlib")
    write("tile.laz", intensity=np.arange(500, dtype=np.uint16))
    shutil.copy("tiles/tile.laz", ".")
    for folder in ("survey", "new_flight"):
        shutil.copytree("tiles", folder)
    page = (ROOT / "docs" / "command.md").read_text(encoding="utf-8")
    commands = re.findall(r"^    sparsebn (.*)", page, re.MULTILINE)
    assert [main(command.split()) for command in commands] == [0] * 6
    assert_same(sb.load("normalized_new/tile.npz").values, sb.load("normalized/tile.npz").values)
