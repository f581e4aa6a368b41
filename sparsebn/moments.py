"""Per-channel count, mean and variance that can be merged."""

from collections.abc import Iterable
from typing import Self

from numpy.typing import ArrayLike

from sparsebn import core
from sparsebn.backends.tables import COUNT, OFFSET, PIVOT, VARIANCE
from sparsebn.coo import SparseCOO, common_names, names_in, values_in
from sparsebn.core.arguments import channel_axis
from sparsebn.hints import Dense


class Moments:
    """The exact statistics of some rows, in float64. Adding two gives those of all their rows.

    Make them with `Moments.of` or `Moments.over`.

    Parameters
    ----------
    rows : array
        The statistics in the backends' own format.
    channel_names : tuple of str, optional
        Moments with different names refuse to be added.

    Examples
    --------
    >>> moments = Moments.of([[1.0], [2.0]]) + Moments.of([[6.0]])
    >>> moments.count, moments.mean, moments.variance.round(3)
    (3, array([3.]), array([4.667]))
    """

    channel_names: tuple[str, ...] | None = None

    def __init__(self, rows: Dense, channel_names: tuple[str, ...] | None = None) -> None:
        self.rows, self.channel_names = rows, channel_names

    @classmethod
    def of(cls, x: SparseCOO | ArrayLike, data_layout: str = "NHWC") -> Self:
        """Measure one cloud.

        Parameters
        ----------
        x : SparseCOO, DataFrame or array_like
            Floats, of rank 2 or more.
        data_layout : str
            Where the channels are, as for `batch_norm`.

        Returns
        -------
        Moments

        Examples
        --------
        >>> Moments.of([[1.0, 0.0], [3.0, 0.0]]).mean
        array([2., 0.])
        """
        return cls(core.measure(values_in(x), channel_axis(data_layout)), names_in(x))

    @classmethod
    def over(cls, clouds: Iterable[SparseCOO | ArrayLike], data_layout: str = "NHWC") -> Self:
        """Measure the rows of many clouds together, holding one cloud at a time.

        Parameters
        ----------
        clouds : iterable
            Each is something that `of` takes.
        data_layout : str
            Where the channels are, as for `batch_norm`.

        Returns
        -------
        Moments

        Examples
        --------
        >>> Moments.over([[float(n)]] for n in range(5)).variance
        array([2.])
        """
        if not isinstance(clouds, Iterable):
            raise TypeError(f"clouds must be an iterable of clouds, not {type(clouds).__name__}")
        total, number, axis = None, 0, channel_axis(data_layout)
        for cloud in clouds:
            rows = core.measure(values_in(cloud), axis, f"clouds[{number}]")
            moments, number = cls(rows, names_in(cloud)), number + 1
            total = moments if total is None else total + moments
            del cloud  # Or it would stay in memory while the next one loads.
        if total is None:
            raise ValueError("there are no clouds to take statistics of")
        return total

    @property
    def count(self) -> int:
        """The number of rows."""
        return int(self.rows[COUNT, 0])

    @property
    def mean(self) -> Dense:
        """Each channel's mean, or zero if there are no rows."""
        return self.rows[PIVOT] + self.rows[OFFSET]

    @property
    def variance(self) -> Dense:
        """Each channel's mean squared deviation, or zero if there are no rows."""
        return +self.rows[VARIANCE]

    def __add__(self, other: Self) -> Self:
        if not isinstance(other, Moments):
            return NotImplemented
        ours, theirs = self.rows.shape[1], other.rows.shape[1]
        if ours != theirs:
            raise ValueError(f"cannot merge the moments of {ours} channels with those of {theirs}")
        names = common_names(self.channel_names, other.channel_names)
        return type(self)(core.merged(self.rows, other.rows), names)

    def __radd__(self, other: int) -> Self:
        """Lets `sum` start from 0."""
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def __repr__(self) -> str:
        return f"Moments(count={self.count}, mean={self.mean}, variance={self.variance})"
