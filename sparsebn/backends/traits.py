"""Tells in one compiled call whether arguments are regular, and of which kinds."""

from typing import Any

from sparsebn.jit import ABSENT, FOREIGN, Kernel, Unchecked, inlined, outline


@Kernel
def traits(
    x: Unchecked,
    axis: int,
    other: Unchecked,
    parameters: tuple[Unchecked, Unchecked, Unchecked, Unchecked],
    counter: Unchecked,
) -> Any:
    """The arguments' kinds and x's layout, or None if any argument is irregular.

    Regular ones are None, or are contiguous or channels-last images, with `other` laid out like x,
    one parameter for each channel and a scalar `counter`. Of those, checks can tell only kinds
    apart. The kinds end with the rank of a channels-last image, or with 0.
    """
    kind, rank, sizes, _, _ = outline(x)
    if rank < 2:
        return None
    axis, last = axis % rank, not _is_packed(x, False)
    if last and not (axis == 1 and rank > 3 and _is_packed(x, True)):
        return None
    outer = inner = 1
    for dimension in range(rank):
        outer *= sizes[dimension] if dimension < axis else 1
        inner *= sizes[dimension] if dimension > axis else 1

    regular = sizes[axis] > 0 and _has_shape(other, rank, sizes, 0, last)
    regular &= _has_shape(counter, 0, sizes, 0, False)
    for vector in parameters:
        regular &= _has_shape(vector, 1, sizes, axis, False)
    mean, variance, scale, bias = parameters
    vectors = outline(mean)[0], outline(variance)[0], outline(scale)[0], outline(bias)[0]
    if not regular:
        return None
    layout = (outer * inner, sizes[axis], 1) if last else (outer, sizes[axis], inner)
    return (kind, outline(other)[0], *vectors, outline(counter)[0], rank * last), layout


@inlined
def _is_packed(array: Unchecked, channels_last: bool) -> bool:
    kind, rank, sizes, strides, step = outline(array)
    packed: bool = kind != FOREIGN
    for place in range(rank - 1, -1, -1):
        dimension = place % (rank - 1) + 1 if channels_last and place else place
        packed &= sizes[dimension] == 1 or strides[dimension] == step
        step *= sizes[dimension]
    return packed


@inlined
def _has_shape(array: Unchecked, rank: int, sizes: Any, first: int, channels_last: bool) -> bool:
    """Whether it is None, or is packed and has `rank` of the sizes, from the `first` on."""
    kind, own_rank, own_sizes, _, _ = outline(array)
    fits = own_rank == rank and _is_packed(array, channels_last)
    for dimension in range(rank if fits else 0):
        fits &= own_sizes[dimension] == sizes[first + dimension]
    return kind == ABSENT or fits
