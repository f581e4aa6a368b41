"""A point cloud: coordinates and named fields."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sparsebn.clouds.voxels import feature_dtype, voxelize
from sparsebn.coo import SparseCOO
from sparsebn.messages import warn

AXES = ("x", "y", "z")

# Labels, identifiers and flags: the mean of class 2 and class 6 is not class 4.
_NOT_A_MEASUREMENT = re.compile(
    r"class|label|semantic|instance|segment|categor|flag|reserved|wavepacket"
    r"|(^|[_ ])(id|index|idx|ring|tag|line|alpha)$"
    r"|^(scalar_)?(return_?number|number_?of_?returns|synthetic|key_point|withheld|overlap"
    r"|user_?data|scanner_channel|point_?source_?id|edge_?of_?flight_?line)$",
    re.IGNORECASE,
)


class PointCloud:
    """`xyz` is float64 [n, 3]. `fields` maps each name, x, y and z too, to n values as stored.

    Points without a finite position are left out, and counted in `dropped`.
    """

    def __init__(self, fields: Mapping[str, ArrayLike]) -> None:
        if not hasattr(fields, "items"):
            raise TypeError(f"fields must be a dict, not {type(fields).__name__}: see read_points")
        self.fields: dict[str, NDArray[Any]] = {
            name: np.asarray(column) for name, column in fields.items()
        }
        if missing := [axis for axis in AXES if axis not in self.fields]:
            raise ValueError(f"there is no {missing[0]} among the fields {list(self.fields)}")
        if len({column.shape for column in self.fields.values()}) > 1 or self.fields["x"].ndim != 1:
            raise ValueError("every field must have one value for each point")
        if words := [axis for axis in AXES if self.fields[axis].dtype.kind not in "iuf"]:
            raise ValueError(f"{words[0]} must hold numbers, not {self.fields[words[0]][:1]}")
        self.xyz = np.stack([self.fields[axis] for axis in AXES], axis=1, dtype=np.float64)
        self.dropped = 0
        if not (finite := np.isfinite(self.xyz)).all():
            placed = np.flatnonzero(finite[:, 0] & finite[:, 1] & finite[:, 2])
            self.dropped = len(self.xyz) - len(placed)
            self.xyz = self.xyz.take(placed, axis=0)
            self.fields = {name: column[placed] for name, column in self.fields.items()}

    def __len__(self) -> int:
        return len(self.xyz)

    def measurements(self) -> list[str]:
        """The fields that make sense as features: numbers, but not labels or flags.

        A field with missing values is left out with a warning.
        """
        names = []
        for name, column in self.fields.items():
            if column.dtype.kind not in "iuf" or _NOT_A_MEASUREMENT.search(name):
                continue
            if missing := np.count_nonzero(~np.isfinite(column)):
                warn(f"field {name!r} is left out of the features: {missing:,} values are missing")
            else:
                names.append(name)
        return names

    def features(self, names: Iterable[str]) -> NDArray[Any]:
        """The named fields as an [n, C] matrix, float32 unless that would lose digits."""
        names = _listed(names)
        if not names or any(name not in self.fields for name in names):
            raise ValueError(f"the features are {names}, but must be among {list(self.fields)}")
        columns = [self.fields[name] for name in names]
        dtype = np.result_type(np.float32, *map(feature_dtype, columns))
        return np.stack(columns, axis=1, dtype=dtype, casting="unsafe")

    def voxelize(
        self, voxel_size: ArrayLike | None = None, features: Iterable[str] | None = None
    ) -> SparseCOO:
        """`sparsebn.voxelize` on the named fields, by default the `measurements`."""
        names = self.measurements() if features is None else _listed(features)
        return voxelize(self.xyz, self.features(names), voxel_size, names=names)

    def __repr__(self) -> str:
        dropped = f", dropped={self.dropped}" if self.dropped else ""
        return f"PointCloud({len(self)} points{dropped}, fields={list(self.fields)})"


def _listed(names: Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
