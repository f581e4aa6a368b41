"""Opens a point-cloud file by its extension. Each reader gives a dict of named columns."""

import os
from pathlib import Path

from sparsebn.clouds.cloud import PointCloud
from sparsebn.clouds.readers.las import read_las
from sparsebn.clouds.readers.raw import read_raw

READERS = {".las": read_las, ".laz": read_las, ".bin": read_raw}


def read_points(source: str | os.PathLike[str], *, columns: int | None = None) -> PointCloud:
    """Read a LAS, LAZ, KITTI or nuScenes file.

    `columns` is the number of float32 values for each point of a `.bin` file, which has no header.
    It is needed only where the contents do not tell.
    """
    path = Path(source)
    reader = READERS.get(path.suffix.lower())
    if reader is None:
        raise ValueError(f"cannot read {path}: its extension must be one of {', '.join(READERS)}")
    try:
        return PointCloud(read_raw(path, columns) if reader is read_raw else reader(path))
    except ValueError as error:
        raise ValueError(f"cannot read {path}: {error}") from error
