"""Writes a point cloud in the format that a file's extension names."""

import numpy as np

from sparsebn.clouds.cloud import PointCloud
from sparsebn.clouds.fields import holds_numbers
from sparsebn.clouds.suffixes import WRITERS
from sparsebn.clouds.writers.las import write_las
from sparsebn.clouds.writers.ply import write_ply
from sparsebn.files import PathLike, as_path, replacing


def write_points(path: PathLike, cloud: PointCloud, overwrite: bool = False) -> None:
    """Write a cloud as LAS, LAZ or binary PLY. The file appears whole or not at all.

    A cloud that was read from LAS keeps its header, CRS, scales and unchanged fields bit for
    bit, and its new fields become extra bytes. Any other becomes LAS 1.4, whose coordinates are
    integers times a scale: the scale follows their decimals, and is a millionth or finer if
    these do not end. A value that the format cannot hold is a ValueError.

    Parameters
    ----------
    path : str or Path
        It ends in `.las`, `.laz` or `.ply`.
    cloud : PointCloud
    overwrite : bool
        Unless it is set, an existing file is a FileExistsError.

    Returns
    -------
    None

    Examples
    --------
    >>> import tempfile, sparsebn as sb
    >>> cloud = sb.PointCloud({"x": [0.25], "y": [1.5], "z": [3], "predicted": [6]})
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     write_points(f"{folder}/out.ply", cloud)
    ...     sb.read_points(f"{folder}/out.ply")["predicted"].tolist()
    [6]
    """
    suffix = as_path(path).suffix.lower()
    if suffix not in WRITERS:
        raise ValueError(f"cannot write {path}: the path must end in one of {', '.join(WRITERS)}")
    if not isinstance(cloud, PointCloud):
        raise TypeError(f"cloud must be a PointCloud, not {type(cloud).__name__}: see read_points")
    if not isinstance(overwrite, bool | np.bool_):
        raise TypeError(f"overwrite must be True or False, not {overwrite!r:.60}")
    try:
        cloud._check_unedited()
        for name, column in cloud.fields.items():
            if not holds_numbers(column):
                raise ValueError(f"the cloud's field {name!r} does not hold numbers: give it codes")
        with replacing(path, overwrite=overwrite) as file:
            if suffix == ".ply":
                write_ply(file, cloud)
            else:
                write_las(file, cloud, compress=suffix == ".laz")
    except ValueError as error:
        raise ValueError(f"cannot write {path}: {error}") from error
