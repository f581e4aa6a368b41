import os
import re
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import sparsebn as sb
from sparsebn.cli import main
from tests.support import ROOT, assert_close, assert_same, draw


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
    assert_close(y.values.std(axis=0), 1, 1e-5)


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
        (["missing.bin"], "No such file"),
        ([__file__], "must end in one of"),
        (["--features", "colour"], "must be among ['x', 'y', 'z', 'intensity', 'ring']"),
        (["--voxel-size", "-1"], "must be one positive number"),
        (["-o", "no/such/folder.npz"], "no/such/folder.npz"),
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
    layer = sb.BatchNorm(4).fit(voxels.values())
    for name, x in voxels.items():
        y = sb.load(Path("out", name))
        assert y.grid == x.grid
        assert_close(y.values, layer(x).values, 1e-12)

    assert main(["tiles/east", "-o", "out/east"]) == 1
    assert "pass --overwrite" in capsys.readouterr().err
    assert main(["tiles/east", "-o", "out/east", "--overwrite"]) == 0


def test_saved_statistics_apply_to_new_tiles(survey, capsys):
    assert main(["tiles", "-o", "out", "--save-stats", "stats.npz"]) == 0
    for saved in ("stats.npz", "out/t.npy.npz"):
        assert main(["tiles/east", "--stats", saved, "-o", "new.npz", "--overwrite"]) == 0
        assert_same(sb.load("new.npz").values, sb.load("out/east/t.npz").values)
    assert main(["tiles", "--stats", "stats.npz", "--voxel-size", "7"]) == 1
    assert "is for the features" in capsys.readouterr().err


def test_unreadable_tiles_are_all_named_and_nothing_is_written(survey, capsys):
    Path("tiles/bad.npy").write_text("?")
    np.save("tiles/narrow.npy", np.ones((5, 3)))
    assert main(["tiles", "-o", "out", "--save-stats", "stats.npz"]) == 1
    assert re.search("2 of 5 tiles failed:\n.*bad.npy.*\n.*narrow.npy", capsys.readouterr().err)
    assert [path.name for path in Path().iterdir()] == ["tiles"]


def test_an_input_is_never_an_output(survey, capsys):
    assert main(["tiles", "--save-stats", "tiles/t.npy"]) == 1
    assert_same(np.load("tiles/t.npy"), survey["t.npy.npz"])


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


def test_plot(tmp_path):
    image = pytest.importorskip("matplotlib.image")
    assert main(["--plot", str(tmp_path / "scan.png")]) == 0
    assert image.imread(tmp_path / "scan.png").std() > 0.05
