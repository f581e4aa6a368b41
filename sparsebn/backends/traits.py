"""Tells in one compiled call whether arguments are regular, and of which kinds."""

from typing import Any

from sparsebn.jit import ABSENT, FOREIGN, Kernel, Unchecked, inlined, outline

IRREGULAR: Any = None, None, False, False, False
"""Stands in for the traits that irregular arguments lack."""


@Kernel
def traits(
    x: Unchecked,
    axis: int,
    row_major: bool,
    other: Unchecked,
    parameters: tuple[Unchecked, Unchecked, Unchecked, Unchecked],
    counter: Unchecked,
) -> Any:
    """(kinds, layout, x is permuted, x needs packing, `other` does), or None if one is irregular.

    Regular arguments are None or have the right shape: x's for `other`, a contiguous vector for
    each parameter, and a scalar for `counter`. Of those, checks can tell only kinds apart. Unless
    x must be `row_major`, it keeps its axis order. If that is permuted, neither may need packing.
    """
    kind, rank, sizes, strides, _ = outline(x)
    if rank < 2:
        return None
    axis, permuted = axis % rank, False
    regular = _has_shape(other, rank, sizes, 0) and _has_shape(counter, 0, sizes, 0)
    for vector in parameters:
        regular &= _has_shape(vector, 1, sizes, axis) and _is_packed(vector, vector, False)
    if not regular:
        return None
    if not (row_major or _is_packed(x, x, False)):
        for dimension in range(rank):
            regular &= strides[dimension] > 0
            permuted |= dimension > 0 and strides[dimension] > strides[dimension - 1]
    packing = not _is_packed(x, x, permuted), not _is_packed(other, x, permuted)
    if not regular or (permuted and (packing[0] or packing[1])):
        return None

    outer = inner = 1
    for dimension in range(rank):
        outer *= sizes[dimension] if _is_inside(x, axis, dimension, permuted) else 1
        inner *= sizes[dimension] if _is_inside(x, dimension, axis, permuted) else 1
    if outer * sizes[axis] * inner == 0:
        return None
    mean, variance, scale, bias = parameters
    vectors = outline(mean)[0], outline(variance)[0], outline(scale)[0], outline(bias)[0]
    kinds = kind, outline(other)[0], *vectors, outline(counter)[0]
    return kinds, (outer, sizes[axis], inner), permuted, *packing


@inlined
def _has_shape(array: Unchecked, rank: int, sizes: Any, first: int) -> bool:
    """Whether it is None, or has `rank` of the sizes, from the `first` on."""
    kind, own_rank, own_sizes, _, _ = outline(array)
    fits = own_rank == rank and kind != FOREIGN
    for dimension in range(rank if fits else 0):
        fits &= own_sizes[dimension] == sizes[first + dimension]
    return bool(kind == ABSENT or fits)


@inlined
def _is_packed(array: Unchecked, like: Unchecked, permuted: bool) -> bool:
    """Whether it is None or contiguous: row-major, or if `permuted` in the axis order of `like`."""
    _, rank, sizes, strides, step = outline(array)
    packed = True
    for dimension in range(rank):
        stride = step
        for each in range(rank):
            stride *= sizes[each] if _is_inside(like, each, dimension, permuted) else 1
        packed &= sizes[dimension] == 1 or strides[dimension] == stride
    return packed


@inlined
def _is_inside(array: Unchecked, inner: int, outer: int, permuted: bool) -> bool:
    """Whether one axis comes after another in memory."""
    strides = outline(array)[3]
    if permuted and strides[inner] != strides[outer]:
        return bool(strides[inner] < strides[outer])
    return inner > outer
