import subprocess
import sys

import numpy as np
import pytest

import sparsebn as sb
from sparsebn.cli import main
from tests.support import ROOT, assert_close, assert_same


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


def test_several_files_features_and_dtype(clouds, tmp_path):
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
        (["scan.docx"], "its extension must be one of"),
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
