"""Matrices that a kernel allocates and frees itself, in a fraction of the time NumPy takes."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from sparsebn.jit.access import CACHE_LINE
from sparsebn.jit.primitives import BYTE_POINTER, WORD, Site, primitive


def _matrix_of(dtype: Any) -> Any:
    return types.none if dtype == types.none else dtype.instance_type[:, ::1]


@primitive(lambda dtype, rows, columns: _matrix_of(dtype))
def zeros(site: Site, dtype: Any, rows: Any, columns: Any) -> Any:
    """A matrix that starts on a cache line, or None if `dtype` is None."""
    if site.result == types.none:
        return None
    builder = site.builder
    itemsize = WORD(site.result.dtype.bitwidth // 8)
    pitch = builder.mul(columns, itemsize)
    size = builder.add(builder.mul(rows, pitch), WORD(CACHE_LINE))
    block = site.call("PyMem_RawCalloc", BYTE_POINTER, size, WORD(1))
    with cgutils.if_unlikely(builder, cgutils.is_null(builder, block)):
        site.context.call_conv.return_user_exc(builder, MemoryError)

    matrix = site.context.make_array(site.result)(site.context, builder)
    gap = builder.and_(builder.neg(builder.ptrtoint(block, WORD)), WORD(CACHE_LINE - 1))
    data = builder.bitcast(builder.gep(block, [gap]), matrix.data.type)
    site.context.populate_array(
        matrix,
        data=data,
        shape=[rows, columns],
        strides=[pitch, itemsize],
        itemsize=itemsize,
        meminfo=None,
        parent=block,
    )
    return matrix._getvalue()


@primitive(lambda matrix: types.none)
def free(site: Site, matrix: Any) -> None:
    if site.types[0] != types.none:
        block = site.context.make_array(site.types[0])(site.context, site.builder, matrix).parent
        site.call("PyMem_RawFree", ir.VoidType(), block)
