"""Tells in one compiled call whether arguments are regular, and of which kinds."""

from typing import Any

from sparsebn.jit import ABSENT, FOREIGN, Kernel, Unchecked, inlined, outline


@Kernel
def traits(
    x: Unchecked,
    axis: int,
    other: Unchecked,
    parameters: tuple[Unchecked, Unchecked, Unchecked, Unchecked],
) -> Any:
    """The six arguments' kinds and x's layout, as `Arrays.traits` describes them."""
    kind, rank, sizes, _ = outline(x)
    if rank < 2 or not _is_packed(x):
        return None
    axis, outer, inner = axis % rank, 1, 1
    for dimension in range(rank):
        outer *= sizes[dimension] if dimension < axis else 1
        inner *= sizes[dimension] if dimension > axis else 1

    regular = sizes[axis] > 0 and _has_shape(other, rank, sizes, 0)
    for vector in parameters:
        regular &= _has_shape(vector, 1, sizes, axis)
    mean, variance, scale, bias = parameters
    vectors = outline(mean)[0], outline(variance)[0], outline(scale)[0], outline(bias)[0]
    if not regular:
        return None
    return (kind, outline(other)[0], *vectors), (outer, sizes[axis], inner)


@inlined
def _is_packed(array: Unchecked) -> bool:
    kind, rank, sizes, strides = outline(array)
    packed, step = kind != FOREIGN, 1
    for dimension in range(rank - 1 if kind & 1 else -1, -1, -1):
        packed &= sizes[dimension] == 1 or strides[dimension] == step
        step *= sizes[dimension]
    return packed


@inlined
def _has_shape(array: Unchecked, rank: int, sizes: Any, first: int) -> bool:
    """Whether it is None, or is packed and has `rank` of the sizes, from the `first` on."""
    kind, own_rank, own_sizes, _ = outline(array)
    fits = own_rank == rank and _is_packed(array)
    for dimension in range(rank if fits else 0):
        fits &= own_sizes[dimension] == sizes[first + dimension]
    return kind == ABSENT or fits  # type: ignore[no-any-return]
