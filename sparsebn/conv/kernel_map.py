"""A convolution's pairs of rows, kept with the sites that they were found for."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparsebn.conv.geometry import Geometry, PerAxis
from sparsebn.conv.pairing import Routes, find_routes
from sparsebn.coo import SparseCOO, checked_coo
from sparsebn.jit import thread_limit

Indices = NDArray[np.signedinteger[Any]]


@dataclass(frozen=True, eq=False, repr=False)
class KernelMap:
    """Which input row feeds which output row, through each tap of a convolution's kernel.

    `KernelMap.of` builds one. A tap is one position in the kernel, and taps are numbered in the
    weight's row-major order.

    Attributes
    ----------
    geometry : Geometry
        The kernel size, stride, padding and dilation, and whether the map is submanifold.
    shape : tuple of int
        The batch size and the grid of the input.
    input_indices, output_indices : ndarray of shape [1 + axes, rows]
        The sites. The input's are a copy, against which every later use is checked.

    Examples
    --------
    >>> x = SparseCOO([[0, 0, 0], [4, 5, 9]], np.ones((3, 1)))
    >>> KernelMap.of(x, 2, stride=2).output_indices.tolist()
    [[0, 0], [2, 4]]
    """

    geometry: Geometry
    shape: tuple[int, ...]
    input_indices: Indices
    output_indices: Indices

    @classmethod
    def of(
        cls,
        x: SparseCOO,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        submanifold: bool = False,
        key: Hashable | None = None,
    ) -> "KernelMap":
        """The map of a convolution over the sites of `x`.

        Parameters
        ----------
        x : SparseCOO
            Its first axis is the batch, and the others are the grid.
        kernel_size, stride, padding, dilation : int or sequence of int
            One number, or one for each axis of the grid.
        submanifold : bool
            Whether the output keeps the input's sites.
        key : hashable, optional
            The map is kept in `x.kmaps[key]`, or taken from there if it was built before.

        Returns
        -------
        KernelMap

        Examples
        --------
        >>> x = SparseCOO([[0, 0, 0], [4, 5, 9]], np.ones((3, 1)))
        >>> KernelMap.of(x, 3, submanifold=True, key="fine") is x.kmaps["fine"]
        True
        """
        geometry = geometry_for(x, kernel_size, stride, padding, dilation, submanifold)
        indices = x.host_indices("a kernel map")
        return map_for(indices, x.shape[:-1], geometry, x.kmaps, "kmaps", key, thread_limit())

    @cached_property
    def pairs(self) -> list[tuple[NDArray[np.int64], NDArray[np.int64]]]:
        """For each tap, its input rows and the output rows that they feed.

        Returns
        -------
        list of (ndarray, ndarray)

        Examples
        --------
        >>> x = SparseCOO([[0, 0, 0], [4, 5, 9]], np.ones((3, 1)))
        >>> KernelMap.of(x, 3, submanifold=True).pairs[0]
        (array([0]), array([1]))
        """
        places, spans, inputs, outputs = self._routes
        pairs = [
            (inputs[places[side, start:stop]], outputs[places[1 - side, start:stop]])
            for start, stop, side in spans
        ]
        for sources, targets in pairs:  # Editing them would not change a convolution.
            sources.flags.writeable = targets.flags.writeable = False
        return pairs

    def fits(self, x: SparseCOO) -> bool:
        """Whether the map was built for the sites of `x`, in their present order.

        Parameters
        ----------
        x : SparseCOO

        Returns
        -------
        bool

        Examples
        --------
        >>> x = SparseCOO([[0, 0, 0], [9, 5, 4]], np.ones((3, 1)))
        >>> kmap = KernelMap.of(x, 3)
        >>> kmap.fits(x), kmap.fits(x.coalesce())
        (True, False)
        """
        return _starts_from(self, checked_coo(x).host_indices("a kernel map"), x.shape[:-1])

    @cached_property
    def _routes(self) -> Routes:
        return find_routes(self.input_indices, self.shape, self.geometry, thread_limit(), True)[1]

    def __getstate__(self) -> dict[str, Any]:
        """Kernels follow routes without looking, so these are found again rather than stored."""
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({name: state[name] for name in self.__dataclass_fields__})

    def __repr__(self) -> str:
        rows = f"{self.input_indices.shape[1]} to {self.output_indices.shape[1]} rows"
        return f"KernelMap({rows}, {self._routes.pair_count} pairs, {self.geometry})"


def geometry_for(
    x: SparseCOO,
    kernel_size: PerAxis,
    stride: PerAxis,
    padding: PerAxis,
    dilation: PerAxis,
    submanifold: bool,
) -> Geometry:
    axes = len(checked_coo(x).shape) - 2
    if axes < 1:
        raise ValueError(f"x has shape {x.shape}, but needs a batch axis, a grid and channels")
    return Geometry.checked(axes, kernel_size, stride, padding, dilation, submanifold)


def map_for(
    indices: Indices,
    shape: tuple[int, ...],
    geometry: Geometry,
    cache: dict[Any, Any],
    cache_name: str,
    key: Hashable | None,
    threads: int,
    repeats: bool = True,
) -> KernelMap:
    """The map in `cache[key]` if there is one, which must fit, or else a new one, put there."""
    try:
        cached = None if key is None else cache.get(key)
    except TypeError:
        raise TypeError(f"key must be hashable, as a str is, not {type(key).__name__}") from None
    if cached is None:
        indices = indices.copy(order="K")
        outputs, routes = find_routes(indices, shape, geometry, threads, repeats)
        indices.flags.writeable = outputs.flags.writeable = False
        built = KernelMap(geometry, shape, indices, outputs)
        vars(built)["_routes"] = routes
        if key is not None:
            cache[key] = built
        return built
    entry = f"{cache_name}[{key!r}]"
    if not isinstance(cached, KernelMap):
        raise ValueError(f"{entry} is not a KernelMap: use another key")
    if cached.geometry != geometry:
        raise ValueError(f"{entry} was built for {cached.geometry}, not {geometry}")
    if not _starts_from(cached, indices, shape):
        raise ValueError(f"{entry} was built for other rows: use another key")
    return cached


def routes_of(kmap: KernelMap) -> Routes:
    return kmap._routes


def _starts_from(kmap: KernelMap, indices: Indices, shape: tuple[int, ...]) -> bool:
    return kmap.shape == shape and np.array_equal(kmap.input_indices, indices)
