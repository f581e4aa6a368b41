"""The `sparsebn` command: read clouds, voxelize them and normalize their features."""

import argparse
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

from sparsebn import __version__
from sparsebn.dtypes import PRECISIONS


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    from sparsebn.cli.job import run
    from sparsebn.cli.report import note

    try:
        with warnings.catch_warnings(action="default", category=RuntimeWarning):
            warnings.showwarning = lambda message, *_, **__: note(str(message))
            run(options)
    except (ValueError, TypeError, OSError, ModuleNotFoundError) as error:
        print(f"sparsebn: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="sparsebn",
        description="Voxelize point clouds, and normalize their features by the statistics of all.",
    )
    add = parser.add_argument
    add(
        "inputs",
        nargs="*",
        type=Path,
        metavar="FILE",
        help="or a folder; default: a simulated scan",
    )
    add("-o", "--output", type=Path, help="an .npz for one batch, or a folder for one .npz a tile")
    add("--overwrite", action="store_true", help="replace tiles that are in that folder already")
    add("--voxel-size", type=float, help="default: about a thousandth of the largest tile's extent")
    add("--features", type=_names, metavar="A,B,...", help="default: all but labels and flags")
    add("--dtype", choices=PRECISIONS, help="of the result; default: the features' own")
    add("--columns", type=int, help="float32 values for each point of a .bin file")
    add("--save-stats", type=Path, metavar="NPZ", help="save the statistics alone")
    add(
        "--stats", type=Path, metavar="NPZ", help="use those of an earlier output, and its settings"
    )
    add("--plot", type=Path, metavar="PNG", help="draw the largest tile and its distributions")
    add("--version", action="version", version=f"sparsebn {__version__}")
    return parser


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]
