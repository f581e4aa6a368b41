"""How a kernel runs its chunks: by itself, or through the scheduler that its crew names.

The crew is an ordinary argument. So one compiled variant is both the serial and the parallel one,
and the serial path never touches a pool that a fork has broken.
"""

from types import SimpleNamespace
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.callconv import RETCODE_USEREXC
from numba.extending import intrinsic

from sparsebn.jit.calls import emit_call
from sparsebn.jit.inlining import inlined
from sparsebn.jit.native import call_task, emit_c_function
from sparsebn.jit.primitives import WORD

SHARES = 64
"""The chunks for work that has no walk."""

_ONE = WORD(1)


@inlined
def share_of(count: int, share: int) -> tuple[int, int]:
    """Where one of the SHARES of `count` items starts and stops."""
    return share * count // SHARES, (share + 1) * count // SHARES


@intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def for_each_chunk(
    typing: Any, crew: Any, chunks: Any, backwards: Any, task: Any, arguments: Any
) -> Any:
    """In a kernel, call `task(chunk, *arguments)` for each chunk in `range(chunks)`.

    Any thread may get any chunk, so a task writes only what belongs to its chunk. Going
    `backwards`, each thread starts with those that the previous pass left in its cache. If a task
    raises, the other chunks still run, and then the kernel raises the same.
    """
    emit = _launcher(task, typing.resolve_function_type(task, (types.intp, *arguments), {}))
    return types.none(crew, types.intp, types.boolean, task, arguments), emit


@intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def for_each_item(typing: Any, crew: Any, count: Any, task: Any, arguments: Any) -> Any:
    """Like `for_each_chunk`, but calls `task(item, worker, *arguments)`.

    `worker` is below `crew.threads`, and no two threads share one, so it can select scratch memory.
    """
    kinds = types.intp, types.intp, *arguments
    launch = _launcher(task, typing.resolve_function_type(task, kinds, {}))

    def emit(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        forwards = [*operands[:2], cgutils.false_bit, *operands[2:]]
        return launch(context, builder, signature, forwards)

    return types.none(crew, types.intp, task, arguments), emit


def _launcher(task: Any, task_signature: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        crew, chunks, backwards, _, arguments = operands
        convention = context.call_conv
        no_failure = ir.Constant(convention.get_function_type(types.none, ()).args[1].pointee, None)
        job = cgutils.make_anonymous_struct(builder, [no_failure, arguments])
        job = cgutils.alloca_once_value(builder, job)

        def run_chunk(builder: Any, address: Any, chunk: Any, seat: Any) -> None:
            shared = builder.inttoptr(address, job.type)
            values = builder.load(cgutils.gep_inbounds(builder, shared, 0, 1))
            values = _with_constants(context, builder, values, signature.args[-1])
            values = cgutils.unpack_tuple(builder, values)
            operands = [chunk, seat][: len(task_signature.args) - len(values)] + values
            status = call_task(context, builder, task, task_signature, operands)
            with builder.if_then(status.is_error, likely=False):
                builder.store(status.excinfoptr, cgutils.gep_inbounds(builder, shared, 0, 0))

        run, address = emit_c_function(builder.module, 3, run_chunk), builder.ptrtoint(job, WORD)
        done = _shared_out(context, builder, crew, chunks, backwards, run, address)
        with builder.if_then(builder.not_(done)):
            with cgutils.for_range(builder, chunks) as loop:
                mirrored = builder.sub(builder.sub(chunks, _ONE), loop.index)
                chunk = builder.select(backwards, mirrored, loop.index)
                builder.call(run, [address, chunk, WORD(0)])
            builder.fence("seq_cst")  # Streamed stores are otherwise unordered.

        failure = builder.load(cgutils.gep_inbounds(builder, job, 0, 0))
        with builder.if_then(cgutils.is_not_null(builder, failure), likely=False):
            status = SimpleNamespace(code=RETCODE_USEREXC, excinfoptr=failure)
            convention.return_status_propagate(builder, status)
        return context.get_dummy_value()

    return emit


def _shared_out(
    context: Any, builder: Any, crew: Any, chunks: Any, backwards: Any, run: Any, job: Any
) -> Any:
    """Offer the chunks to `scheduler.share_out`, and return whether it has run them."""
    threads, scheduler, board = cgutils.unpack_tuple(builder, crew)
    done = cgutils.alloca_once_value(builder, cgutils.false_bit)
    several = [builder.icmp_signed(">", count, _ONE) for count in (threads, chunks)]
    with builder.if_then(builder.and_(*several)):
        backwards, run = builder.zext(backwards, WORD), builder.ptrtoint(run, WORD)
        operands = [board, threads, chunks, backwards, run, job]
        ran = emit_call(context, builder, scheduler, [types.intp] * len(operands), operands)
        builder.store(cgutils.is_not_null(builder, ran), done)
    return builder.load(done)


def _with_constants(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    """Arguments reach a thread through memory, where LLVM loses sight of which are constant."""
    if isinstance(kind, types.IntegerLiteral | types.BooleanLiteral):
        return context.get_constant(kind.literal_type, kind.literal_value)
    if not isinstance(kind, types.BaseTuple):
        return value
    parts = zip(cgutils.unpack_tuple(builder, value, len(kind)), kind, strict=True)
    return context.make_tuple(builder, kind, [_with_constants(context, builder, *p) for p in parts])
