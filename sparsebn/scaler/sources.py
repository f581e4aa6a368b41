"""One view of the four kinds of data that a scaler takes: named columns that can be replaced."""

import sys
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparsebn.backends import is_tensor
from sparsebn.backends.cpu.memory import row_major_like
from sparsebn.clouds import fields
from sparsebn.clouds.cloud import PointCloud
from sparsebn.clouds.readers.columns import axes_among
from sparsebn.coo import SparseCOO
from sparsebn.coo.casting import as_numpy
from sparsebn.dtypes import FLOAT32, FLOAT64, PRECISIONS, dtype_name, is_real
from sparsebn.extras import require
from sparsebn.scaler.kernels import Block

Names = Sequence[Hashable]
Fill = Callable[[slice, Block, Block], None]
"""`fill(channels, block, out)`, where `channels` is the block's place among the names."""
ResultDtype = Callable[[slice, np.dtype[Any]], np.dtype[Any]]
"""For those channels and their `float_dtype`."""

KINDS = "a PointCloud, SparseCOO, DataFrame or matrix"
_MIN_ROWS_BY_COLUMN = 1 << 14


class Source(ABC):
    names: Names | None
    """None for a bare matrix, whose columns are known by their positions."""
    width: int

    @abstractmethod
    def column(self, name: Hashable) -> Any: ...

    @abstractmethod
    def default_features(self) -> list[Hashable]: ...

    @abstractmethod
    def blocks(self, names: Names) -> list[Block]:
        """These columns side by side, in one block or in several."""

    @abstractmethod
    def float_dtypes(self, names: Names) -> list[np.dtype[Any]]: ...

    @abstractmethod
    def replaced(self, names: Names, fill: Fill, dtype: ResultDtype) -> Any:
        """The same kind of data with new values in these columns."""

    @property
    def keys(self) -> Names:
        return range(self.width) if self.names is None else self.names

    @cached_property
    def places(self) -> dict[Hashable, int]:
        return {name: place for place, name in enumerate(self.keys)}

    def rename(self, names: Names) -> None:
        """For a source that is matched by position, before any column is looked up."""
        self.require(self.keys, "the columns")
        self.names = names

    def require(self, names: Names, role: str) -> None:
        held = Counter(self.keys)
        if missing := [name for name in names if name not in held]:
            raise ValueError(f"data lacks {role} {missing}: it has {list(held)!r:.400}")
        if repeated := [name for name in names if held[name] > 1]:
            raise ValueError(f"data has several columns called {repeated[0]!r}: rename them")


def source_of(data: Any) -> Source:
    if isinstance(data, PointCloud):
        return CloudSource(data)
    if _is_frame(data):
        return _FrameSource(data)
    return _MatrixSource(data)


def is_one_source(data: Any) -> bool:
    """As against an iterable of them. A list of rows is a matrix."""
    if isinstance(data, list | tuple):
        return len(data) > 0 and not (_is_named(data[0]) or np.ndim(data[0]) > 1)
    lookalike = isinstance(data, str | bytes | Mapping) or hasattr(data, "__array__")
    return lookalike or hasattr(data, "nnz") or not isinstance(data, Iterable)


class _ColumnSource(Source):
    """Each column is an array of its own, with its own dtype."""

    @abstractmethod
    def numbers(self, name: Hashable) -> NDArray[Any]: ...

    @abstractmethod
    def with_columns(self, columns: dict[Any, NDArray[Any]]) -> Any: ...

    def blocks(self, names: Names) -> list[Block]:
        return [_as_block(self.numbers(name)[:, None]) for name in names]

    def float_dtypes(self, names: Names) -> list[np.dtype[Any]]:
        return [_float_dtype(self.numbers(name)) for name in names]

    def replaced(self, names: Names, fill: Fill, dtype: ResultDtype) -> Any:
        channels = [slice(place, place + 1) for place in range(len(names))]
        dtypes = [*map(dtype, channels, self.float_dtypes(names))]
        # One buffer for each dtype can be reused from call to call, where many small ones cannot.
        column = self.numbers(names[0])
        spares = {
            kind: iter(row_major_like(np.broadcast_to(column, (count, len(column))), kind))
            for kind, count in Counter(dtypes).items()
        }
        columns = {name: next(spares[kind]) for name, kind in zip(names, dtypes, strict=True)}
        for channel, (name, out) in zip(channels, columns.items(), strict=True):
            fill(channel, _as_block(self.numbers(name)[:, None]), out[:, None])
        return self.with_columns(columns)


class CloudSource(_ColumnSource):
    def __init__(self, cloud: PointCloud) -> None:
        self._cloud, self.names, self.width = cloud, list(cloud.fields), len(cloud.fields)

    def column(self, name: Hashable) -> NDArray[Any]:
        return self._cloud.fields[str(name)]

    def numbers(self, name: Hashable) -> NDArray[Any]:
        if not fields.holds_numbers(values := self.column(name)):
            raise _not_numbers(name, values.dtype)
        return values

    def default_features(self) -> list[Hashable]:
        return [*self._cloud.measurements()]

    def with_columns(self, columns: dict[Any, NDArray[Any]]) -> PointCloud:
        return self._cloud.with_fields(**columns)


class _FrameSource(_ColumnSource):
    def __init__(self, frame: Any) -> None:
        self._frame, self.names, self.width = frame, frame.columns.tolist(), frame.shape[1]
        self._numbers: dict[Hashable, NDArray[Any]] = {}

    def column(self, name: Hashable) -> Any:
        return self._frame.iloc[:, self.places[name]]

    def numbers(self, name: Hashable) -> NDArray[Any]:
        if name not in self._numbers:
            series = self.column(name)
            if series.dtype.kind not in "biuf":
                raise _not_numbers(name, series.dtype)
            nullable = not isinstance(series.dtype, np.dtype)
            values = series.to_numpy(FLOAT64, na_value=np.nan) if nullable else series.to_numpy()
            self._numbers[name] = values
        return self._numbers[name]

    def default_features(self) -> list[Hashable]:
        kinds = zip(self.keys, self._frame.dtypes, strict=True)
        numeric = [name for name, dtype in kinds if dtype.kind in "iuf"]
        self.require(numeric, "the columns")
        axes = axes_among(map(str, numeric)).values()
        is_left_out = fields.reason_left_out if len(axes) == 3 else _is_label
        return [n for n in numeric if n in axes or not is_left_out(str(n), self.numbers(n))]

    def with_columns(self, columns: dict[Any, NDArray[Any]]) -> Any:
        frame, series = self._frame.assign(), require("pandas", "io").Series
        for name, values in columns.items():
            frame[frame.columns[self.places[name]]] = series(values, frame.index, copy=False)
        return frame


class _MatrixSource(Source):
    """An array or a tensor, or the values of a SparseCOO. All its columns share one dtype."""

    def __init__(self, data: Any) -> None:
        self._data, sparse = data, isinstance(data, SparseCOO)
        self._given = data.values if sparse else data
        self._values = _checked_matrix(self._given)
        self.names, self.width = data.channel_names if sparse else None, self._values.shape[1]

    def column(self, name: Hashable) -> NDArray[Any]:
        return self._values[:, self.places[name]]

    def default_features(self) -> list[Hashable]:
        columns = zip(self.keys, self._values.T, strict=True)
        return [name for name, column in columns if not _is_label(name, column)]

    def blocks(self, names: Names) -> list[Block]:
        return [_as_block(self._values[:, part]) for _, part in self._parts(names)]

    def float_dtypes(self, names: Names) -> list[np.dtype[Any]]:
        return [_float_dtype(self._values)] * len(names)

    def replaced(self, names: Names, fill: Fill, dtype: ResultDtype) -> Any:
        values, result_dtype = self._values, dtype(slice(None), _float_dtype(self._values))
        by_column = self._is_stored_by_column()
        result = row_major_like(values.T if by_column else values, result_dtype)
        result = result.T if by_column else result
        if len(names) < self.width:
            self._copy_others(names, result)
        for channels, part in self._parts(names):
            block = _as_block(values[:, part])
            if isinstance(part, slice):
                fill(channels, block, result[:, part])
            else:
                fill(channels, block, out := row_major_like(block, result_dtype))
                result[:, part] = out
        return self._as_given(result)

    def _is_stored_by_column(self) -> bool:
        """As the matrices that pandas makes are."""
        return self._values.flags.f_contiguous and len(self._values) >= _MIN_ROWS_BY_COLUMN

    def _parts(self, names: Names) -> list[tuple[slice, slice | list[int]]]:
        """Each block's place among the names, and among the matrix's columns."""
        columns = [self.places[name] for name in names]
        if self._is_stored_by_column():
            return [(slice(n, n + 1), slice(at, at + 1)) for n, at in enumerate(columns)]
        return [(slice(None), slice(None) if columns == [*range(self.width)] else columns)]

    def _copy_others(self, names: Names, result: NDArray[Any]) -> None:
        scaled = set(names)
        for place, name in enumerate(self.keys):
            if name in scaled:
                continue
            old, new = self._values[:, place], result[:, place]
            with np.errstate(over="ignore", invalid="ignore"):
                new[:] = old
                kept = old.dtype == new.dtype or np.array_equal(new.astype(old.dtype), old, True)
            if not kept:
                raise ValueError(
                    f"the result's dtype, {result.dtype}, would round data's column {name!r}, "
                    "which is not scaled: choose a wider dtype, or take the column out"
                )

    def _as_given(self, result: NDArray[Any]) -> Any:
        values: Any = result
        if is_tensor(self._given):
            from sparsebn.backends.torch_arrays import as_tensor

            values = as_tensor(result)
        elif isinstance(self._given, np.ma.MaskedArray):
            values = np.ma.masked_array(result, np.ma.getmask(self._given).copy())
        return self._data.with_values(values) if isinstance(self._data, SparseCOO) else values


def _checked_matrix(data: Any) -> NDArray[Any]:
    """Where scikit-learn's estimator checks look for certain words, the messages have them."""
    if hasattr(data, "nnz"):
        raise TypeError(f"data is a sparse {type(data).__name__}, but must be {KINDS}")
    if hasattr(data, "columns"):
        raise TypeError(f"data is a {type(data).__name__} that is not pandas': convert it first")
    try:
        values = as_numpy(data, "data", "Scaler") if is_tensor(data) else fields.as_column(data)
        if values.dtype == object and values.ndim > 0:
            values = values.astype(FLOAT64)
    except (TypeError, ValueError) as error:
        raise type(error)(f"data must be {KINDS} of numbers: {error}") from error
    if values.ndim == 0 or values.dtype.names:
        raise TypeError(
            f"data must be {KINDS}, not {type(data).__name__}: read_points takes a path or "
            "named fields, and only fit and partial_fit take several tiles"
        )
    if values.dtype.kind == "c":
        raise ValueError("Complex data not supported: data must hold real numbers")
    if not (is_real(values.dtype) or values.dtype == bool):
        raise TypeError(f"data must hold numbers, not {values.dtype}")
    if values.ndim != 2:
        raise ValueError(
            f"data has shape {values.shape}, but must be [rows, channels]. Reshape your data"
        )
    if values.shape[1] == 0:
        raise ValueError(
            f"data has 0 feature(s) (shape={values.shape}) while a minimum of 1 is required."
        )
    return values


def _is_frame(data: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(data, pandas.DataFrame)


def _is_named(data: Any) -> bool:
    return isinstance(data, PointCloud | SparseCOO) or _is_frame(data)


def _is_label(name: Hashable, column: NDArray[Any]) -> bool:
    return isinstance(name, str) and fields.names_a_label(name) and fields.is_whole(column)


def _not_numbers(name: Hashable, dtype: Any) -> TypeError:
    return TypeError(f"features must hold numbers, but data's {name!r} holds {dtype}")


def _float_dtype(values: NDArray[Any]) -> np.dtype[Any]:
    """Floats keep their dtype, and integers become float64."""
    return values.dtype.newbyteorder("=") if dtype_name(values.dtype) in PRECISIONS else FLOAT64


def _as_block(values: NDArray[Any]) -> Block:
    exact_in_float32 = values.itemsize <= 2 or (values.itemsize == 4 and values.dtype.kind == "f")
    return np.ascontiguousarray(values, FLOAT32 if exact_in_float32 else FLOAT64)
