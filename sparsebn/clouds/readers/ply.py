"""PLY in ascii and either byte order, through trimesh."""

import warnings
from pathlib import Path

import numpy as np

from sparsebn.clouds.readers.columns import Columns, columns_of, named
from sparsebn.extras import require


def read_ply(path: Path) -> Columns:
    ply = require("trimesh.exchange.ply", "io")
    try:
        # trimesh casts ascii values to their declared types, and only warns if they do not fit.
        with (
            path.open("rb") as file,
            warnings.catch_warnings(action="error", category=RuntimeWarning),
        ):
            loaded = ply.load_ply(file, fix_texture=False, skip_materials=True)
        vertices = loaded["metadata"]["_ply_raw"]["vertex"]
    except (
        ValueError,
        LookupError,
        TypeError,
        ArithmeticError,
        NameError,
        RuntimeWarning,
    ) as error:
        raise ValueError(f"it is truncated, damaged or not PLY ({error!r})") from error

    if vertices["length"] == 0:
        return named((name, np.empty(0)) for name in vertices["properties"])
    fields = columns_of(vertices["data"])
    if any(len(c) != vertices["length"] or c.dtype == object for c in fields.values()):
        raise ValueError(f"it is truncated: it does not hold {vertices['length']:,} whole points")
    return fields
