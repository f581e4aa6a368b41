"""What the scheduler needs of the machine: shared words, atomic operations and C functions."""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from sparsebn.jit.primitives import WORD, Site, primitive


@primitive(lambda address: types.CPointer(types.int64))
def words(site: Site, address: Any) -> Any:
    """The memory at `address`, to be indexed as int64."""
    return site.builder.inttoptr(address, WORD.as_pointer())


@primitive(lambda words, count: words)
def beyond(site: Site, words: Any, count: Any) -> Any:
    """The memory `count` words further on."""
    return site.builder.gep(words, [count])


@primitive(lambda words, index: types.int64)
def atomic_read(site: Site, words: Any, index: Any) -> Any:
    return site.builder.load_atomic(site.builder.gep(words, [index]), "acquire", 8)


@primitive(lambda words, index, amount: types.int64)
def fetch_add(site: Site, words: Any, index: Any, amount: Any) -> Any:
    """Add to a word atomically, and return what it held."""
    return site.builder.atomic_rmw("add", site.builder.gep(words, [index]), amount, "seq_cst")


@primitive(lambda words, index, value: types.int64)
def exchange(site: Site, words: Any, index: Any, value: Any) -> Any:
    """Replace a word atomically, and return what it held."""
    return site.builder.atomic_rmw("xchg", site.builder.gep(words, [index]), value, "seq_cst")


@primitive(lambda: types.none)
def fence(site: Site) -> None:
    """Finish this thread's stores. Streamed ones are otherwise unordered."""
    site.builder.fence("seq_cst")


@primitive(lambda address, arguments: types.int32)
def call_c(site: Site, address: Any, arguments: Any) -> Any:
    """Call a C function on a tuple of integers and addresses. The result counts if it is an int."""
    builder = site.builder
    operands = [builder.extract_value(arguments, index) for index in range(len(site.types[1]))]
    kind = ir.FunctionType(ir.IntType(32), [operand.type for operand in operands])
    return builder.call(builder.inttoptr(address, kind.as_pointer()), operands)


@intrinsic  # type: ignore[untyped-decorator]
def c_function(typing: Any, task: Any) -> Any:
    """The address of a C function that passes its words to `task`, which cannot fail."""
    count = task.typing_key.__code__.co_argcount
    signature = typing.resolve_function_type(task, (types.intp,) * count, {})

    def emit(context: Any, builder: Any, _: Any, operands: Any) -> Any:
        def body(inner: Any, *arguments: Any) -> None:
            call_task(context, inner, task, signature, arguments)

        return builder.ptrtoint(emit_c_function(builder.module, count, body), WORD)

    return types.intp(task), emit


def emit_c_function(module: Any, count: int, body: Callable[..., None]) -> Any:
    """An LLVM function of `count` words, filled in by `body(builder, *words)`."""
    function, builder = _new_function(module, ir.FunctionType(ir.VoidType(), [WORD] * count))
    function.attributes.add("noinline")
    body(builder, *function.args)
    builder.ret_void()
    return function


def call_task(
    context: Any, builder: Any, task: Any, signature: Any, operands: Sequence[Any]
) -> Any:
    """Call `task` and return its status, through a function that may return as `task` fails."""
    convention, kinds = context.call_conv, signature.args
    function, inner = _new_function(builder.module, convention.get_function_type(types.none, kinds))
    context.get_function(task, signature)(
        inner, convention.decode_arguments(inner, kinds, function)
    )
    convention.return_native_none(inner)
    return convention.call_function(builder, function, types.none, kinds, operands)[0]


def _new_function(module: Any, kind: Any) -> tuple[Any, Any]:
    function = ir.Function(module, kind, module.get_unique_name("task"))
    function.linkage = "internal"
    return function, ir.IRBuilder(function.append_basic_block())
