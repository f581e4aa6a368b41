"""Voxelizing beside its rivals, reading and writing beside the library underneath, and plots."""

import io
import os
import tempfile
import timeit
import tracemalloc
from functools import lru_cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

import sparsebn as sb
from benchmarks import scans
from benchmarks.harness import Contender, Race, Trial, summarize, wanted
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
        names = points.point_format.dimension_names
        return points.xyz, [np.asarray(points[name]) for name in names]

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


@lru_cache(maxsize=1)
def survey(count: int) -> sb.PointCloud:
    """The simulated aerial tile, repeated eastwards."""
    tile = sb.simulate_scan(aerial=True)
    repeat, row = np.divmod(np.arange(count), len(tile))
    return tile[row].with_fields(x=np.round(tile["x"][row] + 200 * repeat, 2))


def library_write(case: tuple[Path, str]) -> Trial:
    """A tile and one new field. Like `write_points`, it waits until they are on the disk."""
    import laspy
    import trimesh

    source, suffix = case
    las, cloud = laspy.read(source), sb.read_points(source)

    def run() -> None:
        with source.with_name(f"library{suffix}").open("wb") as file:
            if suffix == ".ply":
                fields = dict(list(cloud.fields.items())[3:], scaled=cloud["z"])
                mesh = trimesh.Trimesh(cloud.xyz, vertex_attributes=fields, process=False)
                file.write(trimesh.exchange.ply.export_ply(mesh))
            else:
                out = laspy.LasData(las.header.copy(), las.points)
                out.add_extra_dim(laspy.ExtraBytesParams("scaled", "f8"))
                out["scaled"] = cloud["z"]
                out.write(file, do_compress=suffix == ".laz")
            file.flush()
            os.fsync(file.fileno())

    return Trial(run)


def our_write(case: tuple[Path, str]) -> Trial:
    source, suffix = case
    cloud, target = sb.read_points(source), source.with_name(f"ours{suffix}")
    return Trial(lambda: sb.write_points(target, cloud.with_fields(scaled=cloud["z"]), True))


def time_growth(folder: Path, count: int) -> None:
    def cost(job: Any) -> tuple[float, int]:
        seconds = min(timeit.repeat(job, number=1, repeat=3))
        tracemalloc.start()
        job()
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return seconds, peak

    costs = []
    for cloud in map(survey, (count, 10 * count)):
        jobs = {"voxelize": partial(cloud.voxelize, 1, ["z", "intensity", "classification"])}
        for suffix in ("las", "ply"):
            jobs[f"write {suffix}"] = partial(sb.write_points, folder / f"a.{suffix}", cloud, True)
            jobs[f"read {suffix}"] = partial(sb.read_points, folder / f"a.{suffix}")
        costs.append({name: cost(job) for name, job in jobs.items()})
    for name in costs[0]:
        time, memory = np.divide(costs[1][name], costs[0][name])
        print(f"{name}, ten times {count:,} points: {time:.1f}x the time, {memory:.1f}x the memory")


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


def compare(
    mode: str, contenders: dict[str, Contender], cases: dict[str, Any], target: float
) -> None:
    cases = {label: case for label, case in cases.items() if wanted(f"{mode} {label}")}
    if cases:
        peers = list(contenders)[1:]
        with Race(contenders) as race:
            ratios = {cell: print_row(cell, mode, race.run(c), peers) for cell, c in cases.items()}
        summarize(mode, ratios, target)


def main(peers: dict[str, Contender], seed: int, quick: bool) -> None:
    rivals = {"unique": numpy_unique, "spconv": spconv_voxels, "Open3D": open3d_voxels}
    counts = [100_000] if quick else [100_000, 1_000_000, 10_000_000]
    compare("voxelize", {"sparsebn": ours, **rivals}, {f"{n:,} points": n for n in counts}, 2)

    names = "autzen_trim.laz sample_c.las lidar_source.ply bun_zipper_res3.ply fragment.pcd"
    names += " office1.pcd kitti_000000.bin car_cloud400.csv"
    files = {name: scans.CLOUDS / name for name in scans.available(*names.split())}
    files.pop(scans.SIMULATED, None)
    with tempfile.TemporaryDirectory() as name:
        folder, sizes = Path(name), [100_000] if quick else [100_000, 1_000_000]
        tiles = {f"{count:,} points": folder / f"{count}.las" for count in sizes}
        for count, tile in zip(sizes, tiles.values(), strict=True):
            sb.write_points(tile, survey(count))
        files |= {f"{label}, .las": tile for label, tile in tiles.items()}
        compare("read", {"sparsebn": our_read, "library": library_read}, files, 0.83)
        suffixes = ".las", ".laz", ".ply"
        cases = {f"{label}, {s}": (tile, s) for label, tile in tiles.items() for s in suffixes}
        compare("write", {"sparsebn": our_write, "library": library_write}, cases, 0.83)
        if wanted("growth") and not quick:
            time_growth(folder, 500_000)
    if wanted("plots"):
        time_plots()
