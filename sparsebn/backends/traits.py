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
    x must be `row_major`, it keeps its axis order, and if that is permuted it may have no gaps.
    """
    kind, rank, sizes, strides, _ = outline(x)
    if rank < 2 or not (_has_shape(other, rank, sizes) and _has_shape(counter, 0, sizes)):
        return None
    axis, size, permuted = axis % rank, 1, False
    for vector in parameters:
        if not _is_vector(vector, sizes[axis]):
            return None
    free_to_permute = not (row_major or _is_packed(x, x, False))
    for dimension in range(rank):
        size *= sizes[dimension]
        if size == 0 or (free_to_permute and strides[dimension] <= 0):
            return None
        if free_to_permute and dimension > 0 and strides[dimension] > strides[dimension - 1]:
            permuted = True
    packing = not _is_packed(x, x, permuted), not _is_packed(other, x, permuted)
    if permuted and packing[0]:
        return None

    inner = _inner_size(x, axis, permuted)
    mean, variance, scale, bias = parameters
    vectors = outline(mean)[0], outline(variance)[0], outline(scale)[0], outline(bias)[0]
    kinds = kind, outline(other)[0], *vectors, outline(counter)[0]
    return kinds, (size // (sizes[axis] * inner), sizes[axis], inner), permuted, *packing


@inlined
def _has_shape(array: Unchecked, rank: int, sizes: Any) -> bool:
    """This and the next two also hold for None."""
    kind, own_rank, own_sizes, _, _ = outline(array)
    if kind == FOREIGN or own_rank != rank:
        return bool(kind == ABSENT)
    for dimension in range(rank):  # noqa: SIM110  # Kernels have no generators.
        if own_sizes[dimension] != sizes[dimension]:
            return False
    return True


@inlined
def _is_vector(array: Unchecked, size: int) -> bool:
    kind, rank, sizes, strides, step = outline(array)
    return bool(kind == ABSENT or (rank == 1 and sizes[0] == size and strides[0] == step))


@inlined
def _is_packed(array: Unchecked, like: Unchecked, permuted: bool) -> bool:
    """Whether it is contiguous in the axis order of `like`, whose shape it has."""
    _, rank, sizes, strides, step = outline(array)
    for axis in range(rank):
        if sizes[axis] > 1 and strides[axis] != step * _inner_size(like, axis, permuted):
            return False
    return True


@inlined
def _inner_size(array: Unchecked, axis: int, permuted: bool) -> int:
    """The product of the sizes after an axis: in memory if `permuted`, or else in the shape."""
    _, rank, sizes, strides, _ = outline(array)
    size = 1
    for each in range(rank):
        by_stride = permuted and strides[each] != strides[axis]
        if strides[each] < strides[axis] if by_stride else each > axis:
            size *= sizes[each]
        if size == 0:  # With a way out, LLVM does not spend 0.3 s on vectorizing this loop.
            break
    return size
