"""The shape of a convolution."""

from collections.abc import Sequence
from operator import index
from typing import NamedTuple, Self

import numpy as np

from sparsebn.core.arguments import checked_flag
from sparsebn.grid import VoxelGrid

PerAxis = int | Sequence[int]


class Geometry(NamedTuple):
    """Through tap k, input site i reaches site `(i + padding - k * dilation) / stride`."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    submanifold: bool

    @classmethod
    def checked(
        cls,
        axes: int,
        kernel: PerAxis,
        stride: PerAxis,
        padding: PerAxis,
        dilation: PerAxis,
        submanifold: bool,
    ) -> Self:
        """A submanifold kernel is centred on tap `kernel // 2`, whatever the padding."""
        kernel = per_axis(kernel, "kernel_size", axes, 1)
        stride = per_axis(stride, "stride", axes, 1)
        padding = per_axis(padding, "padding", axes, 0)
        dilation = per_axis(dilation, "dilation", axes, 1)
        if submanifold := checked_flag(submanifold, "submanifold"):
            if max(stride) > 1:
                raise ValueError(
                    f"stride is {stride}, but a submanifold convolution keeps its sites"
                )
            padding = tuple(size // 2 * step for size, step in zip(kernel, dilation, strict=True))
        return cls(kernel, stride, padding, dilation, submanifold)

    @property
    def reach(self) -> tuple[int, ...]:
        """From the first tap to the last."""
        return tuple((k - 1) * step for k, step in zip(self.kernel, self.dilation, strict=True))

    def output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Of the sites: the batch and the grid."""
        if self.submanifold:
            return shape
        axes = zip(shape[1:], self.padding, self.reach, self.stride, strict=True)
        sizes = [(size + 2 * pad - reach - 1) // step + 1 for size, pad, reach, step in axes]
        return (shape[0], *(max(0, size) for size in sizes))

    def check_output(self, shape: tuple[int, ...]) -> None:
        """Refuse a kernel that is longer than the padded grid, and so would drop every row."""
        output = self.output_shape(shape)
        if all(shape[1:]) and not all(output[1:]):
            raise ValueError(
                f"the output's grid would be {output[1:]}, with an empty axis: a kernel of size "
                f"{self.kernel} and dilation {self.dilation} does not fit a grid of {shape[1:]} "
                f"with padding {self.padding}"
            )

    def output_grid(self, grid: VoxelGrid | None) -> VoxelGrid | None:
        """Each output voxel is centred on the inputs that it sees."""
        if grid is None or len(grid.origin) != len(self.kernel):
            return None
        stride, size = np.array(self.stride), np.array(grid.voxel_size)
        shift = (np.array(self.reach) + 1 - stride) / 2 - self.padding
        return VoxelGrid(size * stride, grid.origin + shift * size)


def per_axis(value: PerAxis, role: str, axes: int, least: int) -> tuple[int, ...]:
    rule = f"1 or {axes} integers of at least {least}"
    try:
        sizes = tuple(map(index, np.ravel(value)))
    except (TypeError, ValueError):
        raise TypeError(f"{role} is {value!r}, but must be {rule}") from None
    if len(sizes) not in (1, axes) or not all(least <= size < 2**31 for size in sizes):
        raise ValueError(f"{role} is {value}, but must be {rule}")
    return sizes * (axes // len(sizes))
