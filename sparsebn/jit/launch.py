"""Runs a kernel's chunks on Numba's thread pool.

Kernels call the pool's C entry point, the one behind `prange`, with the thread count as an
ordinary argument. So one compiled variant is both the serial and the parallel one, and the
serial path never touches a pool that a fork has broken.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from sparsebn.jit.inlining import inlined
from sparsebn.jit.primitives import INT32, WORD

SHARES = 64
"""The chunks for work that has no walk."""

_ZERO, _ONE = WORD(0), WORD(1)


@inlined
def share_of(count: int, share: int) -> tuple[int, int]:
    """Where one of the SHARES of `count` items starts and stops."""
    return share * count // SHARES, (share + 1) * count // SHARES


@intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def for_each_chunk(
    typing: Any, crew: Any, chunks: Any, backwards: Any, task: Any, arguments: Any
) -> Any:
    """In a kernel, call `task(chunk, *arguments)` for each of a power of two of chunks.

    Each thread takes a run of chunks. Going `backwards`, it starts with those that the previous
    pass left in its cache. A call that finds the pool busy runs on its own thread: the workqueue
    layer would abort the process, and the others would oversubscribe the cores.
    """
    task_signature = typing.resolve_function_type(task, (types.intp, *arguments), {})

    def emit(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        crew, chunks, backwards, _, arguments = operands
        kinds = signature.args[-1]
        threads, parallel_for, busy = cgutils.unpack_tuple(builder, crew)
        threads = builder.select(builder.icmp_signed("<", chunks, threads), chunks, threads)
        # Flipping these bits of a chunk's number reverses each thread's run.
        spare_bits = builder.ctlz(builder.sub(threads, _ONE), cgutils.false_bit)
        mirror = builder.lshr(builder.sub(chunks, _ONE), builder.sub(WORD(64), spare_bits))
        failed = cgutils.alloca_once_value(builder, _ZERO)
        data = cgutils.make_anonymous_struct(
            builder, [builder.select(backwards, mirror, _ZERO), failed, arguments]
        )
        callback = _callback(context, builder.module, task, task_signature, data.type, kinds)
        # The pool slices an array that starts at address 1 and has one byte per chunk, so a
        # slice's address is its first chunk plus one. It would not offset a null address.
        job = [
            builder.bitcast(cgutils.alloca_once_value(builder, value), WORD.as_pointer())
            for value in (_ONE, chunks, _ONE, data)
        ]

        busy = builder.inttoptr(busy, WORD.as_pointer())
        claimed = cgutils.alloca_once_value(builder, cgutils.false_bit)
        with builder.if_then(builder.icmp_signed(">", threads, _ONE)):
            was_busy = builder.atomic_rmw("xchg", busy, _ONE, "acquire")
            builder.store(cgutils.is_null(builder, was_busy), claimed)
        with builder.if_else(builder.load(claimed)) as (on_pool, alone):
            with on_pool:
                call = [callback, *job, _ZERO, _ONE, builder.trunc(threads, INT32)]
                kind = ir.FunctionType(ir.VoidType(), [operand.type for operand in call])
                builder.call(builder.inttoptr(parallel_for, kind.as_pointer()), call)
                builder.atomic_rmw("xchg", busy, _ZERO, "release")
            with alone:
                builder.call(callback, job)
        with builder.if_then(cgutils.is_not_null(builder, builder.load(failed)), likely=False):
            context.call_conv.return_user_exc(builder, MemoryError)
        return context.get_dummy_value()

    return types.none(crew, types.intp, types.boolean, task, arguments), emit


def _callback(
    context: Any, module: Any, task: Any, signature: Any, data_type: Any, kinds: Any
) -> Any:
    """An LLVM function in the pool's convention: (addresses, sizes, steps, data)."""
    callback, builder = _new_function(
        module, "run_chunks", ir.FunctionType(ir.VoidType(), [WORD.as_pointer()] * 4)
    )
    callback.attributes.add("noinline")
    addresses, sizes, _, data = callback.args
    data = builder.load(builder.bitcast(data, data_type.as_pointer()))
    mirror, failed, arguments = cgutils.unpack_tuple(builder, data, 3)
    arguments = cgutils.unpack_tuple(builder, _with_constants(context, builder, arguments, kinds))

    first = builder.sub(builder.load(addresses), _ONE)
    run_chunk = _numba_function(context, module, task, signature)
    with cgutils.for_range(builder, builder.load(sizes)) as loop:
        operands = [builder.xor(builder.add(first, loop.index), mirror), *arguments]
        status, _ = context.call_conv.call_function(
            builder, run_chunk, types.none, signature.args, operands
        )
        with builder.if_then(status.is_error, likely=False):
            builder.atomic_rmw("xchg", failed, _ONE, "monotonic")
    builder.fence("seq_cst")  # Streamed stores are otherwise unordered.
    builder.ret_void()
    return callback


def _with_constants(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    """Arguments reach a thread through memory, where LLVM loses sight of which are constant."""
    if isinstance(kind, types.Literal):
        return context.get_constant(kind.literal_type, kind.literal_value)
    if not isinstance(kind, types.BaseAnonymousTuple):
        return value
    parts = zip(cgutils.unpack_tuple(builder, value, len(kind)), kind, strict=True)
    return context.make_tuple(builder, kind, [_with_constants(context, builder, *p) for p in parts])


def _numba_function(context: Any, module: Any, task: Any, signature: Any) -> Any:
    """`task` can be called only from a function in Numba's convention, which returns a status."""
    convention = context.call_conv
    kind = convention.get_function_type(types.none, signature.args)
    function, builder = _new_function(module, "run_chunk", kind)
    operands = convention.decode_arguments(builder, signature.args, function)
    context.get_function(task, signature)(builder, operands)
    convention.return_native_none(builder)
    return function


def _new_function(module: Any, name: str, kind: Any) -> tuple[Any, Any]:
    function = ir.Function(module, kind, module.get_unique_name(name))
    function.linkage = "internal"
    return function, ir.IRBuilder(function.append_basic_block())
