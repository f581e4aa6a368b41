"""Voxelizing beside its rivals, reading beside the library underneath, and plotting."""

import io
import timeit
from functools import lru_cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

import sparsebn as sb
from benchmarks import scans
from benchmarks.harness import Contender, Race, Trial, summarize
from benchmarks.report import print_row

VOXEL_SIZE = 0.2


@lru_cache(maxsize=1)
def points(count: int) -> Any:
    """x, y, z and a fourth feature: a scan, or many of it as if from a moving car."""
    scan = scans.read(scans.available("kitti_000000.bin")[0])
    rows = scan.features(list(scan.fields)[:4])
    steps = np.arange(-(-count // len(rows)), dtype=np.float32)[:, None, None]
    return (rows + steps * np.float32([1.37, 0.11, 0, 0])).reshape(-1, 4)[:count]


def ours(count: int) -> Trial:
    return Trial(partial(sb.voxelize, points(count)[:, :3].copy(), points(count), VOXEL_SIZE))


def numpy_unique(count: int) -> Trial:
    xyz, features = points(count)[:, :3].copy(), points(count)

    def run() -> Any:
        cells = np.floor(xyz.T / VOXEL_SIZE).astype(np.int64, order="C")
        cells -= cells.min(axis=1, keepdims=True)
        keys = np.ravel_multi_index(cells, cells.max(axis=1) + 1)
        _, rows, counts = np.unique(keys, return_inverse=True, return_counts=True)
        return [np.bincount(rows, column) / counts for column in features.T]

    return Trial(run)


def spconv_voxels(count: int) -> Trial:
    """With its grid allocated beforehand, and only the first five points of each voxel."""
    import torch
    from spconv.pytorch.utils import PointToVoxel

    rows = points(count)
    bounds = [*(rows[:, :3].min(axis=0) - 1), *(rows[:, :3].max(axis=0) + 1)]
    capacity = 2 * ours(count).run().nnz
    generator = PointToVoxel([VOXEL_SIZE] * 3, bounds, 4, capacity, 5)
    tensor = torch.from_numpy(rows)

    def run() -> Any:
        voxels, _, counts = generator(tensor)
        return voxels.sum(dim=1) / counts[:, None]

    return Trial(run)


def open3d_voxels(count: int) -> Trial | None:
    """Coordinates only."""
    if not find_spec("open3d"):
        return None
    import open3d

    xyz = open3d.utility.Vector3dVector(points(count)[:, :3].astype(np.float64))
    return Trial(partial(open3d.geometry.PointCloud(xyz).voxel_down_sample, VOXEL_SIZE))


def library_read(path: Path) -> Trial:
    """The same fields, and float64 coordinates, straight from the library."""
    import laspy
    import pandas
    import pypcd4
    from trimesh.exchange.ply import load_ply

    def las() -> Any:
        points = laspy.read(path)
        return points.xyz, [
            np.asarray(points[name]) for name in points.point_format.dimension_names
        ]

    def ply() -> Any:
        with path.open("rb") as file:
            return load_ply(file)["vertices"].astype(np.float64)

    readers = {
        ".las": las,
        ".laz": las,
        ".ply": ply,
        ".pcd": lambda: pypcd4.PointCloud.from_path(path).numpy("xyz").astype(np.float64),
        ".bin": lambda: np.fromfile(path, "<f4").reshape(-1, 4)[:, :3].astype(np.float64),
        ".csv": lambda: pandas.read_csv(path).iloc[:, :3].to_numpy(),
    }
    return Trial(readers[path.suffix])


def our_read(path: Path) -> Trial:
    return Trial(partial(sb.read_points, path))


def time_plots() -> None:
    from matplotlib.figure import Figure

    rng = np.random.default_rng(0)
    x = sb.voxelize(rng.uniform(0, 1000, (1_000_000, 3)), rng.normal(size=(1_000_000, 6)), 0.5)
    y = sb.batch_norm_coo(x).y
    for plot, arguments in ((sb.plot_cloud, (x, 0)), (sb.plot_distributions, (x, y))):
        draw = lambda: plot(*arguments, Figure().subplots()).figure.savefig(io.BytesIO())  # noqa: B023, E731
        print(
            f"{plot.__name__}, a million rows: {min(timeit.repeat(draw, number=1, repeat=3)):.2f} s"
        )


def main(peers: dict[str, Contender], seed: int, quick: bool) -> None:
    rivals = {"unique": numpy_unique, "spconv": spconv_voxels, "Open3D": open3d_voxels}
    with Race({"sparsebn": ours, **rivals}) as race:
        counts = [100_000] if quick else [100_000, 10_000_000]
        ratios = {
            f"{n:,}": print_row(f"{n:,} points", "voxelize", race.run(n), rivals) for n in counts
        }
    summarize("voxelize", ratios, 2)

    names = "autzen_trim.laz sample_c.las lidar_source.ply bun_zipper_res3.ply fragment.pcd"
    names += " office1.pcd kitti_000000.bin car_cloud400.csv"
    files = [
        scans.CLOUDS / name for name in scans.available(*names.split()) if name != scans.SIMULATED
    ]
    with Race({"sparsebn": our_read, "library": library_read}) as race:
        ratios = {f.name: print_row(f.name, "read", race.run(f), ["library"]) for f in files}
    summarize("reading", ratios, 0.83)
    time_plots()
