"""A point cloud: coordinates and named fields."""

import copy
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, NoReturn, Self, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sparsebn.backends import NUMPY
from sparsebn.clouds import sizing
from sparsebn.clouds.crs import checked_crs, is_geographic, name_of
from sparsebn.clouds.fields import AXES, Column, as_column, holds_numbers, is_label, reason_left_out
from sparsebn.clouds.voxels import feature_dtype, pool
from sparsebn.coo import SparseCOO
from sparsebn.extras import require
from sparsebn.summaries import card, describe

if TYPE_CHECKING:
    import pandas

_BLOCK_ROWS = 1 << 14


class PointCloud:
    """Points with named fields. `read_points` makes one from a file or a table.

    `cloud["z"]` is a field, and `cloud[mask]` is a cloud of some of the points; a slice or an
    array of row numbers selects points too.

    Parameters
    ----------
    fields : mapping of str to array_like
        One value for each point under each name, with "x", "y" and "z" among them. Masked
        values become NaN. Points without a finite position are left out.
    crs : str or pyproj.CRS, optional
        The coordinate reference system, as WKT or a code such as "EPSG:25832".

    Attributes
    ----------
    fields : dict of str to ndarray
        Every field, x, y and z too, in the type that it was stored in.
    xyz : ndarray of float64, shape (n, 3)
        To move points, call `with_fields`, which changes this and the fields alike.
    crs : str or None
    dropped : int
        How many of the source's points were left out: those without a position, and those that a
        LAS file marks as withheld.

    Examples
    --------
    >>> cloud = PointCloud({"x": [0, 1, 2], "y": [0, 0, 0], "z": [5, np.nan, 7]})
    >>> cloud
    PointCloud(2 points, dropped=1, fields=['x', 'y', 'z'])
    >>> cloud[cloud["z"] > 6].xyz.tolist()
    [[2.0, 0.0, 7.0]]
    """

    # What a reader knows beyond the fields: that they were called longitude and latitude, and
    # the header and records of a LAS file.
    _in_degrees: bool = False
    _las: Any = None

    def __init__(self, fields: Mapping[str, ArrayLike], *, crs: str | None = None) -> None:
        if not hasattr(fields, "items"):
            raise TypeError(f"fields must be a dict, not {type(fields).__name__}: see read_points")
        self.fields = {name: _checked_field(name, values) for name, values in fields.items()}
        if missing := [axis for axis in AXES if axis not in self.fields]:
            raise ValueError(f"there is no {missing[0]} among the fields {list(self.fields)}")
        self.crs, self.dropped = checked_crs(crs), 0
        self._source_length = self.fields["x"].size
        self._rows: NDArray[np.intp] | None = None
        self._check_lengths(self._source_length)
        self._place()

    @property
    def kept(self) -> NDArray[np.bool_]:
        """A mask over the source's rows: True for those that this cloud holds.

        Returns
        -------
        ndarray of bool
            `labels[cloud.kept]` lines up with the cloud, unless its points have been reordered.

        Examples
        --------
        >>> PointCloud({"x": [0, 1], "y": [0, 0], "z": [np.nan, 7]}).kept.tolist()
        [False, True]
        """
        mask = np.zeros(self._source_length, bool)
        mask[slice(None) if self._rows is None else self._rows] = True
        return mask

    def with_fields(self, /, **fields: ArrayLike) -> Self:
        """A cloud with fields added or replaced. This one is unchanged, and shares the others.

        Parameters
        ----------
        **fields : array_like
            One value for each point, or one for all.

        Returns
        -------
        PointCloud

        Examples
        --------
        >>> cloud = PointCloud({"x": [0, 1], "y": [0, 0], "z": [5, 7]})
        >>> cloud.with_fields(height=cloud["z"] - 5)["height"].tolist()
        [0, 2]
        """
        other = copy.copy(self)
        other.fields = dict(self.fields)
        for name, values in fields.items():
            column = _checked_field(name, values)
            alike = column.ndim == 0 and np.isscalar(values)
            other.fields[name] = np.full(len(self), column) if alike else column
        other._check_lengths(len(self))
        if fields.keys() & AXES:
            other._place()
        return other

    def to_pandas(self) -> "pandas.DataFrame":
        """A copy of the fields as a table.

        Returns
        -------
        pandas.DataFrame
            With a row for each point, numbered from 0.

        Examples
        --------
        >>> PointCloud({"x": [0, 1], "y": [0, 0], "z": [5, 7]}).to_pandas()
           x  y  z
        0  0  0  5
        1  1  0  7
        """
        return require("pandas", "io").DataFrame(self.fields, copy=True)

    def measurements(self) -> list[str]:
        """The default features: the fields that are numbers, but not labels, identifiers or time.

        A field of whole numbers counts only if its name marks it as a measurement, as
        "intensity" and "red" do.

        Returns
        -------
        list of str

        Examples
        --------
        >>> PointCloud({"x": [0], "y": [0], "z": [5], "red": [9], "treeID": [4]}).measurements()
        ['x', 'y', 'z', 'red']
        """
        left_out = self.left_out()
        return [name for name in self.fields if name not in left_out]

    def left_out(self) -> dict[str, str]:
        """The fields that are no default features, and why.

        Returns
        -------
        dict of str to str

        Examples
        --------
        >>> PointCloud({"x": [0], "y": [0], "z": [5], "gps_time": [0.5], "cls": [4]}).left_out()
        {'gps_time': 'time', 'cls': 'a label or identifier'}
        """
        reasons = {name: reason_left_out(name, column) for name, column in self.fields.items()}
        return {name: reason for name, reason in reasons.items() if reason}

    def features(self, names: Iterable[str]) -> NDArray[np.floating[Any]]:
        """Some fields as a matrix.

        Parameters
        ----------
        names : iterable of str
            The fields, in the order of the matrix's columns.

        Returns
        -------
        ndarray, shape (n, C)
            In float32, or in float64 if that would lose digits.

        Examples
        --------
        >>> PointCloud({"x": [0, 1], "y": [0, 0], "z": [5, 7]}).features(["z", "x"]).tolist()
        [[5.0, 0.0], [7.0, 1.0]]
        """
        columns = [self.fields[name] for name in self._numeric(names, "names")]
        dtype = np.result_type(np.float32, *map(feature_dtype, columns))
        return side_by_side(columns, dtype)

    def default_voxel_size(self) -> tuple[float, float, float]:
        """The size that `voxelize` takes if it is given none.

        It is 1, 2 or 5 times a power of ten, about a thousandth of the cloud's extent without
        its strays. If the CRS or the columns' names declare degrees, each axis has its own. A
        cloud that would collapse to a few cells in plan is a ValueError.

        Returns
        -------
        tuple of three floats

        Examples
        --------
        >>> PointCloud({"x": [0, 160], "y": [0, 0], "z": [5, 7]}).default_voxel_size()
        (0.1, 0.1, 0.1)
        """
        could_be_degrees = len(self) > 0 and np.abs(self.xyz[len(self) // 2, :2]).max() <= 360
        degrees = could_be_degrees and (is_geographic(self.crs) if self.crs else self._in_degrees)
        return sizing.default_voxel_size(self.xyz, bool(degrees))

    @overload
    def voxelize(
        self,
        voxel_size: ArrayLike | None = None,
        features: Iterable[str] | None = None,
        *,
        origin: ArrayLike | None = None,
        return_inverse: Literal[False] = False,
    ) -> SparseCOO: ...

    @overload
    def voxelize(
        self,
        voxel_size: ArrayLike | None = None,
        features: Iterable[str] | None = None,
        *,
        origin: ArrayLike | None = None,
        return_inverse: Literal[True],
    ) -> tuple[SparseCOO, NDArray[np.int64]]: ...

    def voxelize(
        self,
        voxel_size: ArrayLike | None = None,
        features: Iterable[str] | None = None,
        *,
        origin: ArrayLike | None = None,
        return_inverse: bool = False,
    ) -> SparseCOO | tuple[SparseCOO, NDArray[np.int64]]:
        """Pool fields in each occupied voxel: measurements by mean, and labels by majority.

        A label is a field of whole numbers whose name marks it as neither a measurement nor
        time. The lowest label wins a tie. Missing values are skipped, and a voxel that has no
        value for a channel is NaN there.

        Parameters
        ----------
        voxel_size : float or three floats, optional
            Left out, it is `default_voxel_size()`.
        features : iterable of str, optional
            The fields that become channels. Left out, they are `measurements()`.
        origin : three floats, optional
            The grid's lowest corner. Left out, it is a multiple of the size.
        return_inverse : bool
            Whether to return each point's row too.

        Returns
        -------
        x : SparseCOO
            With sorted indices (batch, x, y, z), named channels and a `grid`.
        rows : ndarray of int64, shape (n,)
            Only with `return_inverse`. `x.values[rows]` goes back to the points.

        Examples
        --------
        >>> cloud = PointCloud({"x": [0] * 3, "y": [0] * 3, "z": [0, 1, 5], "gt": [1, 9, 9]})
        >>> x, rows = cloud.voxelize(10, ["z", "gt"], return_inverse=True)
        >>> x.values.tolist(), rows.tolist()
        ([[2.0, 9.0]], [0, 0, 0])
        """
        names = self.measurements() if features is None else self._numeric(features, "features")
        self._check_unedited()
        size = self.default_voxel_size() if voxel_size is None else voxel_size
        return pool(self.xyz, self.features(names), size, origin, names, return_inverse, is_label)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Version 0.1's pickles lack these."""
        vars(self).update({"crs": None, "_rows": None, "_source_length": len(state["xyz"])} | state)

    def __len__(self) -> int:
        return len(self.xyz)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self.fields

    @overload
    def __getitem__(self, key: str) -> Column: ...  # type: ignore[overload-overlap]

    @overload
    def __getitem__(self, key: slice | ArrayLike) -> Self: ...

    def __getitem__(self, key: slice | ArrayLike) -> Column | Self:
        if isinstance(key, str):
            if key not in self.fields:
                raise KeyError(f"there is no {key!r} among the fields {list(self.fields)}")
            return self.fields[key]
        other = copy.copy(self)
        other._keep(_selected_rows(key, len(self)))
        return other

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(
            "a PointCloud is not an array: pass cloud.features(names) or cloud.voxelize()"
        )

    def __repr__(self) -> str:
        dropped = f", dropped={self.dropped}" if self.dropped else ""
        crs = f", crs={name_of(self.crs)!r}" if self.crs else ""
        return f"PointCloud({len(self)} points{dropped}, fields={list(self.fields)}{crs})"

    def _repr_html_(self) -> str:
        facts = {
            "points": f"{len(self):,}",
            "dropped": f"{self.dropped:,}" if self.dropped else None,
            "CRS": self.crs and name_of(self.crs),
        }
        types = np.array([column.dtype.name for column in self.fields.values()])
        columns = {"type": types} | describe(self.fields.values())
        return card("PointCloud", facts, list(self.fields), columns, heading="field")

    def _check_lengths(self, length: int) -> None:
        for name, column in self.fields.items():
            if column.shape != (length,):
                raise ValueError(
                    f"fields must have one value for each point, but {name!r} has shape "
                    f"{column.shape} and there are {length:,} points"
                )

    def _check_unedited(self) -> None:
        """The coordinates are held twice, so an edit in place reaches only one of the two."""
        self._check_lengths(len(self))
        for start in range(0, len(self), _BLOCK_ROWS):
            rows = slice(start, start + _BLOCK_ROWS)
            for axis, column in zip(AXES, self.xyz[rows].T, strict=True):
                if (self.fields[axis][rows] != column).any():
                    raise ValueError(
                        f"the cloud's xyz and its field {axis!r} differ, since one was edited in "
                        f"place: move points with cloud.with_fields({axis}=...)"
                    )

    def _place(self) -> None:
        """Gather the coordinates, and drop the points that lack one."""
        if words := [axis for axis in AXES if self.fields[axis].dtype.kind not in "iuf"]:
            raise ValueError(
                f"{words[0]} among the fields must hold numbers, "
                f"but the source has {self.fields[words[0]][:1]}"
            )
        self.xyz: NDArray[np.float64] = side_by_side([self.fields[a] for a in AXES], np.float64)
        if not (finite := np.isfinite(self.xyz)).all():
            self._drop(~(finite[:, 0] & finite[:, 1] & finite[:, 2]))

    def _drop(self, unwanted: NDArray[np.bool_]) -> None:
        self.dropped += int(np.count_nonzero(unwanted))
        self._keep(np.flatnonzero(~unwanted))

    def _keep(self, rows: NDArray[np.intp]) -> None:
        self.xyz = self.xyz.take(rows, axis=0)
        self.fields = {name: column[rows] for name, column in self.fields.items()}
        self._rows = rows if self._rows is None else self._rows[rows]

    def _numeric(self, names: Iterable[str], role: str) -> list[str]:
        listed = (
            list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
        )
        if not listed or not all(name in self for name in listed):
            raise ValueError(f"{role} is {listed!r:.200}, but must be among {list(self.fields)}")
        if words := [name for name in map(str, listed) if not holds_numbers(self.fields[name])]:
            raise ValueError(
                f"{role} has {words[0]!r}, which does not hold numbers: give it codes first, "
                "as np.unique(field, return_inverse=True) does"
            )
        return list(map(str, listed))


def side_by_side(columns: list[Column], dtype: Any) -> NDArray[Any]:
    """Columns as a matrix, filled in blocks that stay in the cache from one column to the next."""
    matrix = np.empty((len(columns[0]), len(columns)), dtype)
    with np.errstate(invalid="ignore"):  # A signalling NaN is a missing value like any other.
        for start in range(0, len(matrix), _BLOCK_ROWS):
            for channel, column in enumerate(columns):
                matrix[start : start + _BLOCK_ROWS, channel] = column[start : start + _BLOCK_ROWS]
    return matrix


def _checked_field(name: object, values: ArrayLike) -> Column:
    if not isinstance(name, str):
        raise TypeError(f"the names of fields must be strings, not {name!r}")
    try:
        column = as_column(values)
    except ValueError as error:
        raise ValueError(f"fields must have one value for each point, unlike {name!r}") from error
    return column if column.dtype.isnative else column.astype(column.dtype.newbyteorder())


def _selected_rows(key: Any, length: int) -> NDArray[np.intp]:
    if isinstance(key, slice):
        return np.arange(*key.indices(length))
    rows: NDArray[Any] = NUMPY.adopt(
        key.filled(False) if np.ma.isMA(key) and key.dtype == bool else key, "key"
    )
    if rows.ndim != 1 or (rows.dtype.kind not in "biu" and len(rows)):
        raise TypeError(
            "a PointCloud's key must be a field's name, a mask, a slice or row numbers, "
            f"not {key!r:.60}: for several fields, call cloud.features(names)"
        )
    if rows.dtype == bool:
        if len(rows) != length:
            raise ValueError(f"the mask has {len(rows):,} values, but there are {length:,} points")
        return np.flatnonzero(rows)
    if len(rows) and not -length <= rows.min() <= rows.max() < length:
        raise IndexError(f"the row numbers reach beyond the cloud's {length:,} points")
    return rows.astype(np.intp)
