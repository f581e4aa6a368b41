"""The backward. It takes its layout and its kernels from the forward."""

from typing import Any, NamedTuple

from sparsebn.backends import backend_for
from sparsebn.backends.interface import Reserve
from sparsebn.core.operands import Operands
from sparsebn.dtypes import PRECISIONS, dtype_name


class Gradients(NamedTuple):
    """The gradients of batch norm's inputs.

    Attributes
    ----------
    x_grad : array or SparseCOO
        Like `x`.
    scale_grad, bias_grad : array
        One number for each channel, in the statistics dtype.
    residual_grad : array, SparseCOO or None
        None if the forward had no residual.

    Examples
    --------
    >>> import numpy as np, sparsebn as sb
    >>> x = np.array([[1.0], [3.0]])
    >>> sb.batch_norm_grad(x, np.ones((2, 1)), sb.batch_norm(x)).bias_grad
    array([2.])
    """

    x_grad: Any
    scale_grad: Any
    bias_grad: Any
    residual_grad: Any


def backward(
    x: Any,
    y_grad: Any,
    reserve: Reserve,
    for_input: bool = True,
    for_parameters: bool = True,
    out: Any = None,
) -> Gradients:
    """The gradients of the forward that left `reserve`. Those that are not asked for are None."""
    if name := reserve.overwritten:
        raise ValueError(
            f"the forward overwrote {name}, which its gradient needs: do not pass out={name}"
        )
    backend, signature = backend_for(x), reserve.signature
    x = backend.adopt(x, "x")
    if x.shape != reserve.shape or dtype_name(x.dtype) != signature.x:
        raise ValueError(
            f"x is {dtype_name(x.dtype)} {tuple(x.shape)}, "
            f"but the forward ran on {signature.x} {tuple(reserve.shape)}"
        )
    table = backend.adopt_table(reserve.table, "the forward's result")
    operands = Operands(backend, reserve.shape, reserve.order)
    values, gradient = operands.arranged(x), operands.operand(y_grad, "y_grad")
    kept = None if reserve.kept is None else operands.operand(reserve.kept, f"{signature.kept}")

    target = x_grad = residual_grad = None
    if out is not None:
        target, _ = operands.target(out, "the input's gradient", x=x, y_grad=y_grad)
    if for_input:
        usable = target is not None and backend.is_packed(target)
        dtype = values.dtype if target is None else target.dtype
        x_grad = target if usable else backend.empty_like(values, dtype)
        if signature.residual is not None:
            dtype = backend.dtype_for(PRECISIONS[signature.residual])
            residual_grad = backend.empty_like(values, dtype)

    grads = backend.plan(signature).backward(
        reserve, table, values, gradient, kept, for_parameters, x_grad, residual_grad
    )
    scale_grad = bias_grad = None
    if for_parameters and grads is not None:
        scale_grad, bias_grad = backend.release(grads[0]), backend.release(grads[1])
    return Gradients(
        None if x_grad is None else operands.deliver(x_grad, target, out),
        scale_grad,
        bias_grad,
        None if residual_grad is None else operands.deliver(residual_grad),
    )
