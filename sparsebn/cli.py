"""The `sparsebn` command: read clouds, voxelize them and normalize their features."""

import argparse
import sys
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import sparsebn as sb
from sparsebn.clouds.voxels import default_voxel_size
from sparsebn.dtypes import PRECISIONS, dtype_name, numpy_dtype


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: print(f"note: {message}", file=sys.stderr)
            _run(options)
    except (ValueError, TypeError, OSError, ModuleNotFoundError) as error:
        print(f"sparsebn: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="sparsebn", description="Voxelize point clouds and normalize their features."
    )
    add = parser.add_argument
    add("files", nargs="*", type=Path, metavar="FILE", help="default: a simulated scan")
    add("-o", "--output", type=_npz_path, help="save the result and its statistics to this .npz")
    add("--voxel-size", type=float, help="default: about a thousandth of the extent")
    add("--features", type=_names, metavar="A,B,...", help="default: all but labels and flags")
    add("--dtype", choices=PRECISIONS, help="of the result; default: the features' own")
    add("--columns", type=int, help="float32 values for each point of a .bin file")
    add("--version", action="version", version=f"sparsebn {sb.__version__}")
    return parser


def _npz_path(text: str) -> Path:
    if not text.lower().endswith(".npz"):
        raise argparse.ArgumentTypeError(f"{text} must end in .npz")
    return Path(text)


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _run(options: argparse.Namespace) -> None:
    seconds: dict[str, float] = {}
    with _timed(seconds, "read"):
        clouds = [
            (str(path), sb.read_points(path, columns=options.columns)) for path in options.files
        ] or [("simulated LiDAR scan", sb.simulate_scan())]
    with _timed(seconds, "voxelize"):
        x = _voxelize(clouds, options.voxel_size, options.features)
    with _timed(seconds, "normalize"):
        layer = sb.BatchNorm(x.shape[-1]).fit(x)
        y = layer(x, out=np.empty(x.values.shape, numpy_dtype(options.dtype or x.dtype)))
    if options.output:
        with _timed(seconds, "save"):
            sb.save(options.output, y, layer)

    _print_channels(layer, y)
    print(f"\nfeatures {x.dtype}, statistics {layer.dtype}, result {dtype_name(y.dtype)}")
    steps = ", ".join(f"{step} {1000 * elapsed:.1f} ms" for step, elapsed in seconds.items())
    print(f"{steps} (with loading or compiling the kernels)")
    if options.output:
        print(f"saved {options.output}")


def _voxelize(
    clouds: list[tuple[str, sb.PointCloud]], voxel_size: float | None, features: list[str] | None
) -> sb.SparseCOO:
    if voxel_size is None:
        extents = [np.ptp(cloud.xyz, axis=0).max() for _, cloud in clouds if len(cloud)]
        voxel_size = default_voxel_size(max(extents, default=0.0))
    if features is None:
        offers = [cloud.measurements() for _, cloud in clouds]
        features = [name for name in offers[0] if all(name in offer for offer in offers)]
        if partial := sorted({name for offer in offers for name in offer} - set(features)):
            print(f"note: not every file has {partial}, so they are left out", file=sys.stderr)
    tiles = []
    for label, cloud in clouds:
        try:
            tiles.append(cloud.voxelize(voxel_size, features))
        except ValueError as error:
            raise ValueError(f"{label}: {error}") from error
        dropped = f" ({cloud.dropped:,} more have no position)" if cloud.dropped else ""
        print(
            f"{label}: {len(cloud):,} points{dropped}, {tiles[-1].nnz:,} voxels of {voxel_size:g}"
        )
    return sb.stack(tiles)


def _print_channels(layer: sb.BatchNorm, y: sb.SparseCOO) -> None:
    after = sb.Moments.of(y)
    names = y.channel_names or ()
    width = max(map(len, ("channel", *names)))
    print(f"\n{'':{width}}{'before':>34}{'after':>26}")
    print(f"{'channel':{width}}{'mean':>20}{'deviation':>14}{'mean':>14}{'deviation':>12}")
    columns = layer.running_mean, np.sqrt(layer.running_var), after.mean, np.sqrt(after.variance)
    for name, *row in zip(names, *columns, strict=True):
        print("{:{}}{:20.10g}{:14.6g}{:14.1e}{:12.6f}".format(name, width, *row))


@contextmanager
def _timed(seconds: dict[str, float], step: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    seconds[step] = time.perf_counter() - start
