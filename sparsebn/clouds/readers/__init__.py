"""Opens a point-cloud file by its extension. Each reader gives a dict of named columns."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from sparsebn.clouds.cloud import PointCloud
from sparsebn.clouds.las_records import LasSource
from sparsebn.clouds.readers.columns import cloud_of, columns_of, renamed
from sparsebn.clouds.readers.headerless import read_headerless
from sparsebn.clouds.readers.las import adopt_las, read_las
from sparsebn.clouds.readers.npy import read_npy
from sparsebn.clouds.readers.pcd import read_pcd
from sparsebn.clouds.readers.ply import read_ply
from sparsebn.clouds.readers.text import read_text
from sparsebn.clouds.suffixes import READERS

if TYPE_CHECKING:
    from collections.abc import Mapping

    from laspy import LasData
    from pandas import DataFrame


def read_points(
    source: "str | os.PathLike[str] | LasData | DataFrame | Mapping[str, ArrayLike] | ArrayLike",
    columns: int | Sequence[str] | None = None,
    *,
    dtype: DTypeLike | None = None,
) -> PointCloud:
    """Read a point cloud from a file or a table.

    Where a file does not say what its columns are, a ValueError asks for `columns` or `dtype`.

    Parameters
    ----------
    source : path, laspy.LasData, DataFrame, dict or array
        A LAS, LAZ, PLY, PCD, `.bin`, `.npy` or text file, by its extension. A plain matrix
        starts with x, y and z.
    columns : list of str or int, optional
        A name for every column, in the source's order, such as `["id", "x", "y", "z"]`. They
        replace a header's names. For a `.bin` file, the number of columns will do.
    dtype : dtype, optional
        The type of the numbers in a `.bin` file, if they are not float32.

    Returns
    -------
    PointCloud

    Examples
    --------
    >>> read_points([[101, 0.5, 1.5, 9.0]], columns=["id", "x", "y", "z"])
    PointCloud(1 points, fields=['x', 'y', 'z', 'id'])
    """
    names = _checked_names(columns)
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    suffix = path.suffix.lower() if path else ""
    if dtype is not None and suffix != ".bin":
        raise ValueError("dtype is only for .bin files: other sources state their own types")
    if path is None:
        if hasattr(source, "point_format"):  # laspy's.
            return _from_las(adopt_las(source), names)
        return cloud_of(columns_of(source, names))
    if suffix not in READERS:
        raise ValueError(f"cannot read {path}: the source must end in one of {', '.join(READERS)}")
    try:
        if suffix == ".bin":
            count = columns if isinstance(columns, int | np.integer) else None
            return cloud_of(read_headerless(path, len(names) if names else count, names, dtype))
        if suffix in (".las", ".laz"):
            return _from_las(read_las(path), names)
        if suffix == ".ply":
            fields, crs = read_ply(path)
            return cloud_of(renamed(fields, names), crs)
        if suffix == ".pcd":
            return cloud_of(renamed(read_pcd(path), names))
        return cloud_of((read_npy if suffix == ".npy" else read_text)(path, names))
    except ValueError as error:
        raise ValueError(f"cannot read {path}: {error}") from error


def _checked_names(columns: object) -> list[str] | None:
    if columns is None or isinstance(columns, int | np.integer):
        return None
    names = list(columns) if isinstance(columns, Iterable) and not isinstance(columns, str) else []
    if len(names) < 3 or not all(isinstance(name, str) for name in names):
        raise ValueError(
            f"columns must be a count or a list of 3 names or more, not {columns!r:.80}"
        )
    return list(map(str, names))


def _from_las(source: LasSource, names: list[str] | None) -> PointCloud:
    if names is not None:
        raise ValueError("columns cannot rename the fields of LAS, which the format fixes")
    cloud = PointCloud(source.fields(), crs=source.crs())
    cloud._las = source
    if cloud["withheld"].any():  # The specification treats such points as deleted.
        cloud._drop(cloud["withheld"] != 0)
    return cloud
