"""Which files the command reads, and where each result goes. What can fail early does so here."""

import errno
import glob
import os
import re
from argparse import Namespace
from collections import Counter
from collections.abc import Sequence
from itertools import chain
from pathlib import Path, PurePath
from typing import NamedTuple

import sparsebn as sb
from sparsebn.cli.report import note
from sparsebn.clouds.suffixes import READERS, TEXT, WRITERS
from sparsebn.extras import require
from sparsebn.files import check_writable

SIMULATED = Path("simulated LiDAR scan")

_THREE_NUMBERS = re.compile(rb"\d[\s,;|\"]+[-+]?[\d.]+(e[-+]?\d+)?[\s,;|\"]+[-+.]*\d", re.I)
_PROSE_NAME = re.compile(r"read[ _-]?me|licen[cs]e|changelog", re.I)
_PEEKED_BYTES = 1 << 13


class Outputs(NamedTuple):
    batch: Path | None
    """The one file for the voxels of all tiles."""
    tiles: dict[Path, Path]
    """Or each tile's own."""
    are_points: bool


def find_tiles(options: Namespace) -> list[Path]:
    """The files named, and the point clouds under the folders named, each once."""
    tiles: dict[str, Path] = {}
    for path in chain.from_iterable(map(_expanded, options.inputs)):
        if not path.is_dir():
            path.stat()
            if path.suffix.lower() not in READERS:
                raise ValueError(f"cannot read {path}: it must end in one of {', '.join(READERS)}")
        for tile in _clouds_under(path, options.output) if path.is_dir() else [path]:
            tiles.setdefault(os.path.realpath(tile), tile)
    if options.raw_dtype and not any(tile.suffix.lower() == ".bin" for tile in tiles.values()):
        raise ValueError("--raw-dtype is only for .bin files; the result's is set by --dtype")
    return list(tiles.values()) or [SIMULATED]


def plan_outputs(tiles: list[Path], options: Namespace) -> Outputs:
    output, suffix = options.output, options.output and options.output.suffix.lower()
    is_file = suffix in (".npz", *WRITERS)
    if options.format and (not output or (is_file and suffix != f".{options.format}")):
        raise ValueError("--format is for the files in a folder: name that folder with -o")
    if suffix in WRITERS and len(tiles) > 1:
        raise ValueError(
            f"-o {output} holds one tile, but there are {len(tiles)}: "
            f"pass -o FOLDER --format {suffix[1:]}"
        )
    if output and not is_file and (suffix in READERS or output.is_file()):
        raise ValueError(f"-o {output} must be a folder, or end in .npz, {', '.join(WRITERS)}")
    if options.save_stats and options.save_stats.suffix.lower() in READERS:
        raise ValueError(f"--save-stats {options.save_stats} must end in .npz")
    if options.stats:
        options.stats.stat()
    if options.plot:
        _check_picture(options.plot)

    if suffix == ".npz" or not output:
        outputs = Outputs(output, {}, are_points=False)
    elif is_file:
        outputs = Outputs(None, {tiles[0]: output}, are_points=True)
    else:
        files = _named_like(tiles, output, f".{options.format or 'npz'}")
        outputs = Outputs(None, files, are_points=options.format not in (None, "npz"))

    named = [path for path in (is_file and output, options.save_stats, options.plot) if path]
    in_folder = [] if is_file else list(outputs.tiles.values())
    _check_distinct([*tiles, *filter(None, [options.stats])], named + in_folder)
    for path in named + [path for path in in_folder if path.exists()]:
        if path.is_file() and not options.overwrite:
            raise ValueError(f"{path} exists: choose another name, or pass --overwrite")
        check_writable(path, overwrite=True)
    return outputs


def below_common_folder(files: Sequence[PurePath]) -> list[PurePath]:
    """Absolute paths, from the folder that they share. Windows's drives share none."""
    roots: dict[PurePath, PurePath] = {}
    for file in files:
        root = roots.get(drive := file.parents[-1], file.parent)
        roots[drive] = next(folder for folder in (root, *root.parents) if folder in file.parents)
    relative = [file.relative_to(roots[file.parents[-1]]) for file in files]
    if len(roots) == 1:
        return relative
    drives = (re.findall(r"\w[^\\:]*", file.drive) for file in files)
    return [PurePath(*drive, *path.parts) for drive, path in zip(drives, relative, strict=True)]


def _expanded(path: Path) -> list[Path]:
    """Windows's shells leave * and ? to the program, and no file's name holds them there."""
    if os.name != "nt" or not {"*", "?"} & set(str(path.relative_to(path.anchor))):
        return [path]
    if matches := glob.glob(str(path).replace("[", "[[]")):
        return sorted(map(Path, matches))
    raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))


def _clouds_under(folder: Path, output: Path | None) -> list[Path]:
    def fail(error: OSError) -> None:
        raise error

    # Links may lead in a circle, and an earlier run's outputs are no tiles.
    files, visited = [], {os.path.realpath(path) for path in (folder, output) if path}
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        places = {os.path.realpath(Path(parent, name)): name for name in sorted(folders)[::-1]}
        fresh = {place for place, name in places.items() if not name.startswith(".")} - visited
        folders[:] = sorted(places[place] for place in fresh)
        visited |= fresh
        files += [Path(parent, name) for name in names if not name.startswith(".")]
    if others := Counter(path.suffix for path in files if path.suffix.lower() not in READERS):
        note(f"{folder} also holds files that are not read as clouds: {dict(others)}")
    tiles = [path for path in sorted(files) if path.suffix.lower() in READERS]
    if prose := [path for path in tiles if _is_prose(path)]:
        note(f"skipped, since they hold no rows of points: {', '.join(map(str, prose))}")
    if len(tiles) == len(prose):
        raise ValueError(f"{folder} holds no point clouds")
    return [path for path in tiles if path not in prose]


def _is_prose(path: Path) -> bool:
    """Such as a README.txt. Rows of numbers that cannot be read are a damaged tile instead."""
    if path.suffix.lower() not in TEXT or not path.is_file():
        return False
    if _PROSE_NAME.search(path.stem):
        return True
    with path.open("rb") as file:
        lines = file.read(_PEEKED_BYTES).replace(b"\0", b"").splitlines()
    rows = [_THREE_NUMBERS.search(line) is not None for line in lines if line.strip()]
    if rows and 2 * sum(rows) >= len(rows):
        return False
    try:
        sb.read_points(path)
    except ValueError:
        return True
    return False


def _named_like(tiles: Sequence[Path], folder: Path, suffix: str) -> dict[Path, Path]:
    """One file for each tile, in subfolders as the tiles are, and never the same one twice."""
    relative = below_common_folder([Path(os.path.abspath(tile)) for tile in tiles])
    stems = [str(path.with_suffix("")) for path in relative]
    sharing = Counter(map(str.casefold, stems))
    outputs = [
        folder / f"{path if sharing[stem.casefold()] > 1 else stem}{suffix}"
        for path, stem in zip(relative, stems, strict=True)
    ]
    name, uses = Counter(str(output).casefold() for output in outputs).most_common(1)[0]
    if uses > 1:
        raise ValueError(f"{uses} tiles would be saved as {name}: rename one")
    return dict(zip(tiles, outputs, strict=True))


def _check_picture(path: Path) -> None:
    canvas = require("matplotlib.backend_bases", "plot").FigureCanvasBase
    if path.suffix and path.suffix[1:].lower() not in canvas.get_supported_filetypes():
        raise ValueError(f"--plot {path} must end in .png, .pdf, .svg or another picture's suffix")


def _check_distinct(reads: Sequence[Path], writes: Sequence[Path]) -> None:
    seen = set(map(_identity, reads))
    for path in writes:
        if (identity := _identity(path)) in seen:
            raise ValueError(f"{path} is an input or another output, and would be overwritten")
        seen.add(identity)


def _identity(path: Path) -> object:
    """Two names may be one file through a link, or where upper and lower case are the same."""
    status = path.stat() if path.exists() else None
    return (status.st_dev, status.st_ino) if status and status.st_ino else os.path.realpath(path)
