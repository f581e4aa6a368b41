"""Runs a kernel's chunks on Numba's thread pool, or on the calling thread where that is unsafe.

Kernels call the pool's C entry point, the one behind `prange`, with the thread count as an
ordinary argument. So one compiled variant is both the serial and the parallel one, and the
serial path never touches a pool that a fork has broken.
"""

import ctypes
import os
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numba
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

# Waking the workqueue layer takes tens of microseconds, the others one or two.
_WORKQUEUE_MIN_ELEMENTS = 1 << 20
_PF_FORKNOEXEC = 0x40


class Crew(NamedTuple):
    """The threads that one call may use."""

    threads: int
    parallel_for: int
    """The address of the pool's entry point."""
    busy: int
    """The address of a flag, set while some call has the pool."""


class _Pool(NamedTuple):
    crews: list[Crew]
    current_size: Callable[[], int]
    min_elements: int


_SOLO = Crew(1, 0, 0)
_BUSY = ctypes.c_int64(0)


def crew_for(chunks: int, elements: int, limit: int) -> Crew:
    """As many threads as the work, `limit`, OMP_NUM_THREADS and Numba's own setting allow."""
    if chunks == 1 or limit == 1 or _forked:
        return _SOLO
    crews, current_size, min_elements = _pool()
    if elements < min_elements:
        return _SOLO
    return crews[min(chunks, limit, current_size(), len(crews)) - 1]


@cache
def _pool() -> _Pool:
    torch = sys.modules.get("torch")
    torch_threads = torch and torch.get_num_threads()
    numba.get_num_threads()  # Starts the layer, which resets the OpenMP limit that PyTorch shares.
    if torch and torch.get_num_threads() != torch_threads:
        torch.set_num_threads(torch_threads)

    size = numba.config.NUMBA_NUM_THREADS
    openmp_limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if openmp_limit.isdecimal() and "NUMBA_NUM_THREADS" not in os.environ:
        size = max(1, min(size, int(openmp_limit)))
    entry = binding.address_of_symbol("numba_parallel_for")
    return _Pool(
        [Crew(threads, entry, ctypes.addressof(_BUSY)) for threads in range(1, size + 1)],
        ctypes.PYFUNCTYPE(ctypes.c_int)(binding.address_of_symbol("get_num_threads")),
        _WORKQUEUE_MIN_ELEMENTS if numba.threading_layer() == "workqueue" else 0,
    )


def _imported_after_fork() -> bool:
    try:
        fields_after_name = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return False
    return bool(int(fields_after_name[6]) & _PF_FORKNOEXEC)


def _note_fork() -> None:
    global _forked
    _forked = True


# GNU OpenMP hangs or kills a forked child whose parent has used it, even if only through PyTorch.
_forked = _imported_after_fork()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


@intrinsic  # type: ignore[untyped-decorator]
def for_each_chunk(typing: Any, crew: Any, chunks: Any, task: Any, arguments: Any) -> Any:
    """In a kernel, call `task(chunk, *arguments)` for each chunk in `range(chunks)`.

    A call that finds the pool busy runs on its own thread: the workqueue layer would abort the
    process, and the others would oversubscribe the cores.
    """
    task_signature = typing.resolve_function_type(task, (types.intp, *arguments), {})

    def emit(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        threads, parallel_for, busy = cgutils.unpack_tuple(builder, operands[0])
        callback = _callback(context, builder.module, task, task_signature, operands[3].type)
        # The pool slices an array that starts at address 1 and has one byte per chunk, so a
        # slice's address is its first chunk plus one. It would not offset a null address.
        one = _WORD(1)
        job = [
            builder.bitcast(cgutils.alloca_once_value(builder, value), _WORD.as_pointer())
            for value in (one, operands[1], one, operands[3])
        ]
        busy = builder.inttoptr(busy, _WORD.as_pointer())
        claimed = cgutils.alloca_once_value(builder, cgutils.false_bit)
        with builder.if_then(builder.icmp_signed(">", threads, one)):
            was_busy = builder.atomic_rmw("xchg", busy, one, "acquire")
            builder.store(cgutils.is_null(builder, was_busy), claimed)
        with builder.if_else(builder.load(claimed)) as (on_pool, alone):
            with on_pool:
                call = [callback, *job, _WORD(0), one, builder.trunc(threads, ir.IntType(32))]
                kind = ir.FunctionType(ir.VoidType(), [operand.type for operand in call])
                builder.call(builder.inttoptr(parallel_for, kind.as_pointer()), call)
                builder.atomic_rmw("xchg", busy, _WORD(0), "release")
            with alone:
                builder.call(callback, job)
        return context.get_dummy_value()

    return types.none(crew, types.intp, task, arguments), emit


_WORD = ir.IntType(64)


def _callback(context: Any, module: Any, task: Any, signature: Any, packed: Any) -> Any:
    """An LLVM function in the pool's convention: (addresses, sizes, steps, data)."""
    kind = ir.FunctionType(ir.VoidType(), [_WORD.as_pointer()] * 4)
    callback = ir.Function(module, kind, module.get_unique_name("run_chunks"))
    callback.linkage = "internal"
    callback.attributes.add("noinline")
    addresses, sizes, _, data = callback.args

    builder = ir.IRBuilder(callback.append_basic_block())
    arguments = builder.load(builder.bitcast(data, packed.as_pointer()))
    first = builder.sub(builder.load(addresses), _WORD(1))
    body = ir.Function(
        module,
        context.call_conv.get_function_type(types.none, signature.args),
        module.get_unique_name("run_chunk"),
    )
    body.linkage = "internal"
    inner = ir.IRBuilder(body.append_basic_block())
    context.get_function(task, signature)(
        inner, context.call_conv.decode_arguments(inner, signature.args, body)
    )
    context.call_conv.return_native_none(inner)

    with cgutils.for_range(builder, builder.load(sizes)) as loop:
        operands = [
            builder.add(first, loop.index),
            *cgutils.unpack_tuple(builder, arguments, len(signature.args) - 1),
        ]
        context.call_conv.call_function(builder, body, types.none, signature.args, operands)
    builder.fence("seq_cst")  # Streamed stores are otherwise unordered.
    builder.ret_void()
    return callback
