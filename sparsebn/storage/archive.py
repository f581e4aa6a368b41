"""The `.npz` file itself: a JSON header and arrays, written whole and checked as they are read."""

import json
import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from sparsebn.clouds.npy_header import claimed_bytes
from sparsebn.clouds.suffixes import READERS
from sparsebn.files import PathLike, as_path, replacing

FORMAT_VERSION = 2

_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, TokenError, EOFError, SyntaxError, RuntimeError, OSError),
    *(ArithmeticError, AttributeError, LookupError, TypeError, ValueError),
)


class Section(NamedTuple):
    header: dict[str, Any]
    arrays: dict[str, Any]


class Archive:
    def __init__(self, entries: zipfile.ZipFile) -> None:
        self._entries = entries
        if "sparsebn.npy" not in entries.namelist():
            raise ValueError("it was not written by sparsebn.save")
        self.header: dict[str, Any] = json.loads(self["sparsebn"].item())
        if self.header["version"] not in range(1, FORMAT_VERSION + 1):
            raise ValueError(f"its format {self.header['version']!r} needs a newer sparsebn")

    def __getitem__(self, name: str) -> NDArray[Any]:
        entry = self._entries.getinfo(f"{name}.npy")
        with self._entries.open(entry) as file:
            # The zip's checksum is tested only by a read that reaches the entry's last byte.
            if claimed_bytes(file) not in (entry.file_size, None):
                raise ValueError(f"it is damaged: {name} has another size than its header says")
            return npy.read_array(file, allow_pickle=False)


def check_name(path: PathLike) -> None:
    for suffix in (as_path(path).suffix, Path(os.path.realpath(path)).suffix):
        if suffix.lower() in READERS:
            raise ValueError(
                f"the path {os.fspath(path)} is that of a point cloud ({suffix}), but would hold "
                "an .npz: end it in .npz. write_points writes point clouds"
            )


def write(path: PathLike, sections: Mapping[str, Section], overwrite: bool) -> None:
    check_name(path)
    # The lowest version that can make use of the file, so that older installations open it too.
    version = 1 if "layer" in sections or "scaler" not in sections else 2
    header = {"version": version} | {name: section.header for name, section in sections.items()}
    arrays = {key: array for section in sections.values() for key, array in section.arrays.items()}
    with replacing(path, overwrite=overwrite) as file:
        np.savez(file, sparsebn=json.dumps(header, default=np.generic.item), **arrays)


@contextmanager
def opened(path: PathLike) -> Iterator[Archive]:
    """Whatever goes wrong inside, but for a lack of memory, is blamed on the file."""
    with as_path(path).open("rb") as file:
        try:
            if file.read(2) != b"PK":
                raise ValueError("it is not an .npz file")
            with zipfile.ZipFile(file) as entries:
                yield Archive(entries)
        except _DAMAGE as error:
            cause = error if type(error) is ValueError else f"it is damaged ({error!r})"
            if Path(path).suffix.lower() in READERS:
                cause = f"{cause}. If it is a point cloud, read_points opens it"
            raise ValueError(f"cannot load {path}: {cause}") from error
