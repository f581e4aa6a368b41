"""The `sparsebn` command: read clouds, normalize their features, and write voxels or points."""

import argparse
import warnings
from collections.abc import Sequence
from pathlib import Path

from sparsebn import __version__
from sparsebn.cli import paths, report
from sparsebn.clouds.suffixes import WRITERS
from sparsebn.dtypes import PRECISIONS, checked_dtype
from sparsebn.grid import VoxelGrid


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        with warnings.catch_warnings(action="default", category=RuntimeWarning):
            warnings.showwarning = lambda message, *_, **__: report.note(str(message))
            _check(options)
            tiles = paths.find_tiles(options)
            outputs = paths.plan_outputs(tiles, options)
            from sparsebn.cli.job import run  # Only now, since it loads Numba.

            run(tiles, outputs, options)
    except (ValueError, TypeError, OSError, ModuleNotFoundError, MemoryError) as error:
        report.fail(str(error) or "there is not enough memory")
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="sparsebn",
        description="Give the features of point clouds mean 0 and deviation 1, by the statistics "
        "of all of them together.",
    )
    parser.add_argument("--version", action="version", version=f"sparsebn {__version__}")

    add = parser.add_argument_group("reading").add_argument
    add(
        "inputs",
        nargs="*",
        type=Path,
        metavar="FILE",
        help="a cloud or a folder of tiles; default: a simulated scan",
    )
    add(
        "--columns",
        type=_count_or_names,
        metavar="N|A,B,...",
        help="a name for every column of a file that does not say, or their number in a .bin file",
    )
    add("--raw-dtype", metavar="DTYPE", help="of the numbers in a .bin file; default: float32")

    add = parser.add_argument_group("normalizing").add_argument
    add(
        "--features",
        type=_names,
        metavar="A,B,...",
        help="default: the measurements that all tiles have, without labels, identifiers or time",
    )
    add(
        "--over",
        choices=("points", "voxels"),
        help="what the statistics count; default: voxels, but points if points are written and "
        "no voxel size is given",
    )
    add(
        "--voxel-size",
        type=_sizes,
        metavar="SIZE",
        help="one number, or X,Y,Z; default: about a thousandth of the largest tile's extent",
    )
    add("--dtype", choices=PRECISIONS, help="of the result; default: the voxels' own, or float32")
    add("--stats", type=Path, metavar="NPZ", help="use the statistics of an earlier run")

    add = parser.add_argument_group("writing").add_argument
    add(
        "-o",
        "--output",
        type=Path,
        help="an .npz for all voxels, a .laz, .las or .ply for one tile's points, or a folder",
    )
    add(
        "--format",
        choices=[suffix[1:] for suffix in (".npz", *WRITERS)],
        help="of the file that each tile gets in that folder; default: npz",
    )
    add("--save-stats", type=Path, metavar="NPZ", help="save the statistics alone")
    add("--plot", type=Path, metavar="PNG", help="draw the largest tile and its distributions")
    add("--overwrite", action="store_true", help="replace outputs that exist already")
    return parser


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _count_or_names(text: str) -> int | list[str]:
    return int(text) if text.strip().isdecimal() else _names(text)


def _sizes(text: str) -> float | list[float]:
    try:
        return [float(size) for size in text.split(",")] if "," in text else float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not one number or three") from None


def _check(options: argparse.Namespace) -> None:
    if options.voxel_size is not None:
        try:
            options.voxel_size = VoxelGrid(options.voxel_size).voxel_size
        except ValueError as error:
            raise ValueError(f"--voxel-size: {error}") from error
    if options.raw_dtype is not None:
        checked_dtype(options.raw_dtype, "--raw-dtype")
    if options.features and len(set(options.features)) < len(options.features):
        raise ValueError(f"--features is {options.features}, but must name each field once")
    columns = options.columns
    if columns is not None and (columns if isinstance(columns, int) else len(columns)) < 3:
        raise ValueError(f"--columns is {columns}, but must be 3 or more, or as many names")
