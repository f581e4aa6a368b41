"""Which files the command reads, and where each one's result goes."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from sparsebn.cli.report import note
from sparsebn.clouds.readers import READERS


def find_tiles(inputs: Sequence[Path]) -> list[Path]:
    """The files named, and the point clouds under the folders named, each once."""
    tiles: dict[Path, Path] = {}
    for path in inputs:
        for tile in _clouds_under(path) if path.is_dir() else [path]:
            tiles.setdefault(tile.resolve(), tile)
    return list(tiles.values())


def _clouds_under(folder: Path) -> list[Path]:
    def fail(error: OSError) -> None:
        raise error

    files = []
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(".")]
        files += [Path(parent, name) for name in names if not name.startswith(".")]
    others = Counter(path.suffix for path in files if path.suffix.lower() not in READERS)
    if others:
        note(f"{folder} also holds files that are not read as clouds: {dict(others)}")
    if len(files) == others.total():
        raise ValueError(f"{folder} holds no point clouds")
    return sorted(path for path in files if path.suffix.lower() in READERS)


def name_outputs(tiles: Sequence[Path], folder: Path, overwrite: bool) -> list[Path]:
    """One .npz for each tile, in subfolders as the tiles are, and never the same one twice."""
    absolute = [Path(os.path.abspath(tile)) for tile in tiles]
    root = os.path.commonpath([tile.parent for tile in absolute])
    relative = [tile.relative_to(root) for tile in absolute]
    stems = [str(path.with_suffix("")) for path in relative]
    sharing = Counter(map(str.casefold, stems))
    outputs = [
        folder / f"{path if sharing[stem.casefold()] > 1 else stem}.npz"
        for path, stem in zip(relative, stems, strict=True)
    ]
    name, uses = Counter(str(output).casefold() for output in outputs).most_common(1)[0]
    if uses > 1:
        raise ValueError(f"{uses} tiles would be saved as {name}: rename one")
    if not overwrite and (taken := [output for output in outputs if output.exists()]):
        raise ValueError(f"{taken[0]} exists: choose another folder, or pass --overwrite")
    return outputs


def check_distinct(reads: Sequence[Path], writes: Sequence[Path]) -> None:
    seen = {path.resolve() for path in reads}
    for path in writes:
        if path.resolve() in seen:
            raise ValueError(f"{path} is an input or another output, and would be overwritten")
        seen.add(path.resolve())
