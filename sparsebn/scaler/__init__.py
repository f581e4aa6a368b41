"""Batch norm as a data scientist meets it: fit, apply, undo."""

from collections.abc import Iterable, Sequence
from itertools import product
from typing import TYPE_CHECKING, Any, Self, TypeAlias, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from sparsebn.backends.tables import COUNT, OFFSET, PIVOT, VARIANCE
from sparsebn.clouds.cloud import PointCloud
from sparsebn.coo import SparseCOO
from sparsebn.core.arguments import checked_flag
from sparsebn.extras import require
from sparsebn.layer import BatchNorm
from sparsebn.scaler.estimator import Transformer, not_fitted
from sparsebn.scaler.fitted import Fitted
from sparsebn.scaler.groups import ONE_GROUP, Groups
from sparsebn.scaler.lines import Lines
from sparsebn.scaler.settings import Channels, result_dtype
from sparsebn.scaler.sources import Source, is_one_source, source_of
from sparsebn.scaler.statistics import MAXIMUM, MINIMUM, MISSING
from sparsebn.summaries import card

if TYPE_CHECKING:
    from pandas import DataFrame

Name: TypeAlias = str | int
Data: TypeAlias = "PointCloud | SparseCOO | DataFrame | ArrayLike"
Kind = TypeVar("Kind", PointCloud, SparseCOO, "DataFrame", NDArray[Any])


class Scaler(Transformer):
    """Gives features mean 0 and deviation 1, by statistics that it keeps, and undoes that.

    It takes a `PointCloud`, a `SparseCOO`, a pandas DataFrame or a matrix, and returns the same
    kind, with every other column untouched. Columns are matched by name, in any order. Missing
    values (NaN) are skipped and stay missing. There is no epsilon, and a constant channel becomes
    0. It is also a scikit-learn transformer.

    Parameters
    ----------
    features : sequence of str or int, optional
        The columns to scale; those of a matrix go by position. Left out, they are the
        `measurements()` of a cloud, or of a DataFrame with coordinates. Of other data, they are
        all numeric columns but those named as labels, such as "classification".
    by : str or int, optional
        A column, such as the flight line, each of whose values gets statistics of its own.
    shared : sequence of sequences of str or int
        Sets of features that get one scale, the root of their mean variance, so that shapes are
        kept: `[("x", "y", "z")]`. Each is still centred on its own mean.
    dtype : {float16, bfloat16, float32, float64}, optional
        Of the scaled columns. Left out, floats keep their dtype and integers become float64.
    with_mean : bool
        False only divides, so that zero stays zero and a normal keeps its direction.

    Attributes
    ----------
    features_ : tuple
        The scaled columns, in the order of the statistics.
    groups_ : tuple or None
        The values of `by`, sorted.
    mean_, scale_ : ndarray of float64, shape (C,), or (groups, C) with `by`
        `transform` gives `(value - mean_) / scale_`. A constant channel has the scale 1.
    var_, data_min_, data_max_, n_samples_seen_, n_missing_ : ndarray, shaped like `mean_`
        The variance (the mean squared deviation), the extremes, and how many values were present
        and how many were missing.

    Examples
    --------
    >>> cloud = PointCloud({"x": [0, 4], "y": [0, 1], "z": [10, 30], "classification": [2, 6]})
    >>> scaler = Scaler().fit(cloud)
    >>> scaler.features_, scaler.mean_.tolist(), scaler.scale_.tolist()
    (('x', 'y', 'z'), [2.0, 0.5, 20.0], [2.0, 0.5, 10.0])
    >>> scaled = scaler.transform(cloud)
    >>> scaled["z"].tolist(), scaled["classification"].tolist()
    ([-1.0, 1.0], [2, 6])
    >>> scaler.inverse_transform(scaled)["z"].tolist()
    [10.0, 30.0]
    """

    def __init__(
        self,
        features: Sequence[Name] | None = None,
        *,
        by: Name | None = None,
        shared: Sequence[Sequence[Name]] = (),
        dtype: DTypeLike | None = None,
        with_mean: bool = True,
    ) -> None:
        self.features, self.by, self.shared, self.dtype = features, by, shared, dtype
        self.with_mean = with_mean

    def fit(self, data: "Data | Iterable[Data]", y: object = None) -> Self:
        """Take the statistics of `data`, in place of any that it had.

        Parameters
        ----------
        data : PointCloud, SparseCOO, DataFrame, matrix, or an iterable of them
            A generator's tiles are held one at a time. The first settles the default features.
        y : ignored
            For scikit-learn's pipelines.

        Returns
        -------
        self

        Examples
        --------
        >>> tiles = (np.array([[height], [np.nan]]) for height in (1.0, 2.0, 6.0))
        >>> scaler = Scaler().fit(tiles)
        >>> scaler.mean_.tolist(), scaler.n_missing_.tolist()
        ([3.0], [3])
        """
        return self._adopt(self._after(data, None))

    def partial_fit(self, data: "Data | Iterable[Data]", y: object = None) -> Self:
        """Add the rows of `data` to the statistics, which end as if `fit` had seen them all.

        Parameters
        ----------
        data : PointCloud, SparseCOO, DataFrame, matrix, or an iterable of them
        y : ignored

        Returns
        -------
        self

        Examples
        --------
        >>> Scaler().partial_fit([[1], [2]]).partial_fit([[6]]).mean_.tolist()
        [3.0]
        """
        fitted = self._after(data, getattr(self, "_fitted", None))
        return self._adopt(fitted) if fitted.has_rows else self  # A first tile may be empty.

    def transform(self, data: Kind) -> Kind:
        """Scale the features of `data`, which is left as it is.

        Parameters
        ----------
        data : PointCloud, SparseCOO, DataFrame or matrix
            It must have every feature, and with `by` only groups that have been fitted.

        Returns
        -------
        PointCloud, SparseCOO, DataFrame or matrix
            The kind that was given.

        Examples
        --------
        >>> Scaler().fit([[1], [5]]).transform([[7], [np.nan]]).tolist()
        [[2.0], [nan]]
        """
        source = source_of(data)
        return cast(Kind, self._scaled(source, self._state().groups_in(source)))

    def fit_transform(self, data: Kind, y: object = None) -> Kind:
        """`fit`, and then `transform` the same data.

        Parameters
        ----------
        data : PointCloud, SparseCOO, DataFrame or matrix
        y : ignored

        Returns
        -------
        PointCloud, SparseCOO, DataFrame or matrix
            The kind that was given.

        Examples
        --------
        >>> Scaler(by=1).fit_transform([[1, 7], [3, 7], [100, 8], [500, 8]])[:, 0].tolist()
        [-1.0, 1.0, -1.0, 1.0]
        """
        source = source_of(data)
        fitted = self._start(source)
        groups = fitted.groups_in(source)
        self._adopt(fitted.after(source, groups))
        return cast(Kind, self._scaled(source, groups))

    def inverse_transform(self, data: Kind) -> Kind:
        """Bring scaled features back to their own units.

        Parameters
        ----------
        data : PointCloud, SparseCOO, DataFrame or matrix

        Returns
        -------
        PointCloud, SparseCOO, DataFrame or matrix
            The kind that was given, in floats at least as wide as those that were fitted.

        Examples
        --------
        >>> Scaler().fit([[636_000], [636_010]]).inverse_transform(np.float16([[0.5]])).tolist()
        [[636007.5]]
        """
        fitted, source = self._state(), source_of(data)
        lines = self._lines(fitted.groups_in(source), inverse=True)
        return cast(Kind, source.replaced(self.features_, lines.apply, fitted.restored_dtype))

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> NDArray[np.object_]:
        """The names of the result's columns, which are those of the data that was fitted.

        Parameters
        ----------
        input_features : array_like of str, optional
            Names for the columns of a matrix. Left out, they are "x0", "x1" and so on.

        Returns
        -------
        ndarray of str objects

        Examples
        --------
        >>> Scaler().fit([[1, 2]]).get_feature_names_out().tolist()
        ['x0', 'x1']
        """
        width, known = len(self._state().channels.columns), vars(self).get("feature_names_in_")
        if input_features is None:
            return np.array([f"x{n}" for n in range(width)] if known is None else known, object)
        names = np.array(input_features, object)
        if known is not None and not np.array_equal(names, known):
            raise ValueError(f"input_features is not equal to feature_names_in_, {known.tolist()}")
        if names.shape != (width,):
            raise ValueError(f"input_features should have length equal to {width}, the columns'")
        return names

    def _repr_html_(self) -> str:
        facts: dict[str, Any] = {"by": self.by, "dtype": result_dtype(self.dtype)}
        if not hasattr(self, "_fitted"):
            return card("Scaler", {"fitted": "not yet"} | facts, None, {})
        channels, features = self._fitted.channels, self.features_
        rows = (self.n_samples_seen_ + self.n_missing_)[..., 0].sum()
        shared = "; ".join(", ".join(str(features[n]) for n in part) for part in channels.shared)
        facts = {"rows": f"{rows:,}"} | facts | {"by": channels.by, "shared": shared or None}
        names = [str(name) for name in features]
        if self.groups_ is not None:
            names = [f"{name} in {group}" for group, name in product(self.groups_, names)]
        vectors = self.mean_, self.scale_, self.data_min_, self.data_max_, self.n_missing_
        headings = "mean", "scale", "minimum", "maximum", "missing"
        return card(
            "Scaler", facts, names, dict(zip(headings, map(np.ravel, vectors), strict=True))
        )

    def _state(self) -> Fitted:
        if not hasattr(self, "_fitted"):
            raise not_fitted("this Scaler has no statistics yet: call fit first")
        return self._fitted

    def _start(self, source: Source) -> Fitted:
        result_dtype(self.dtype)
        checked_flag(self.with_mean, "with_mean")
        return Fitted.empty(Channels.of(source, self.features, self.by, self.shared))

    def _after(self, data: Any, fitted: Fitted | None) -> Fitted:
        """Nothing changes unless every tile is accepted."""
        for tile in [data] if is_one_source(data) else data:
            source = source_of(tile)
            fitted = fitted or self._start(source)
            fitted = fitted.after(source, fitted.groups_in(source))
            del tile, source  # Or they would stay in memory while the next tile loads.
        if fitted is None:
            raise ValueError("data holds no tiles to take statistics of")
        return fitted

    def _adopt(self, fitted: Fitted) -> Self:
        channels, (labels, table) = fitted.channels, fitted.statistics
        if not fitted.has_rows:
            raise ValueError("data has no rows to take statistics of")
        table = table[:, 0] if channels.by is None else table
        measured = np.where(table[COUNT] > 0, table, np.nan)
        self._fitted, self.features_ = fitted, tuple(channels.features)
        self.groups_ = None if channels.by is None else tuple(labels)
        self.mean_, self.var_ = measured[PIVOT] + measured[OFFSET], measured[VARIANCE]
        self.scale_ = _scales(self.var_, channels.shared)
        self.data_min_, self.data_max_ = measured[MINIMUM], measured[MAXIMUM]
        self.n_samples_seen_, self.n_missing_ = table[[COUNT, MISSING]].astype(np.int64)
        self.n_features_in_ = len(channels.columns)
        vars(self).pop("feature_names_in_", None)
        if all(isinstance(name, str) for name in channels.columns):
            self.feature_names_in_ = np.array(channels.columns, object)
        return self

    def _lines(self, groups: Groups = ONE_GROUP, inverse: bool = False) -> Lines:
        statistics = self._fitted.statistics
        pivot, offset = statistics.table[[PIVOT, OFFSET]]
        mean, scale = (np.reshape(vector, pivot.shape) for vector in (self.mean_, self.scale_))
        # What float64 cannot hold of a mean far from zero, as that of GPS time is.
        rest = ((pivot - (pivot + offset)) + offset) / scale
        if not checked_flag(self.with_mean, "with_mean"):
            mean = rest = np.zeros_like(mean)
        line = (-rest, scale, mean) if inverse else (mean, 1 / scale, -rest)
        table = np.stack(line, axis=-1)[self._fitted.places_of(groups.labels)]
        return Lines(table, groups, self.features_)

    def _scaled(self, source: Source, groups: Groups) -> Any:
        dtype = result_dtype(self.dtype)
        result = source.replaced(
            self.features_,
            self._lines(groups).apply,
            lambda _, own: own if dtype is None else dtype,
        )
        if isinstance(result, PointCloud | SparseCOO) or not self._wants_frames():
            return result
        names = source.names if self._fitted.channels.named else None
        if names is None or not all(isinstance(name, str) for name in names):
            names = self.get_feature_names_out().tolist()
        return require("pandas", "io").DataFrame(result, copy=False).set_axis(names, axis=1)


def as_layer(scaler: Scaler) -> BatchNorm:
    """A frozen layer that does what a scaler without groups does to its features."""
    layer = BatchNorm(len(scaler.features_), epsilon=0).eval()
    mean, _, bias = scaler._lines().table[0].T
    state = {"weight": np.ones_like(mean), "bias": bias, "_mean": mean}
    layer.load_state_dict(state | {"_variance": scaler.scale_**2})
    layer.channel_names = tuple(map(str, scaler.features_))
    return layer


def _scales(variances: NDArray[np.float64], shared: list[list[int]]) -> NDArray[np.float64]:
    pooled = variances.copy()
    for places in shared:
        members = variances[..., places]
        measured = np.maximum((~np.isnan(members)).sum(axis=-1, keepdims=True), 1)
        pooled[..., places] = np.nansum(members, axis=-1, keepdims=True) / measured
    return np.where(pooled == 0, 1.0, np.sqrt(pooled))
