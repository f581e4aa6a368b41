"""The backward. It takes its layout and its kernels from the forward."""

from collections.abc import Hashable
from typing import Any, NamedTuple

from sparsebn.backends import backend_for
from sparsebn.backends.cpu.cloud_plan import CloudPlan
from sparsebn.backends.cpu.plan import CpuPlan
from sparsebn.backends.interface import Array, Clouds, Reserve
from sparsebn.backends.passes import Plan
from sparsebn.backends.traits import IRREGULAR, traits
from sparsebn.core.arguments import PADDLE, Roles
from sparsebn.core.operands import Operands, arranged
from sparsebn.dtypes import PRECISIONS, dtype_name, precision_of

_NO_PARAMETERS = None, None, None, None

_approved: dict[Hashable, Plan] = {}
"""As in the forward."""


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
    roles: Roles = PADDLE,
) -> Gradients:
    """The gradients of the forward that left `reserve`. Those that are not asked for are None."""
    if name := reserve.overwritten:
        raise ValueError(
            f"the forward overwrote {name}, which its gradient needs: do not pass out={name}"
        )
    signature, axis, row_major = reserve.signature, reserve.axis, reserve.order is None
    found = traits[()](x, axis, row_major, y_grad, _NO_PARAMETERS, None)
    kinds, layout, permuted, pack_x, pack_y_grad = found or IRREGULAR
    kept, pack_kept = reserve.kept, False
    kept_kinds: Hashable = ()
    if signature.kept:
        found = traits[()](x, axis, row_major, kept, _NO_PARAMETERS, None)
        kept_kinds, _, _, _, pack_kept = found or IRREGULAR
    plan = _approved.get(call := (kinds, kept_kinds, signature))
    backend = plan.backend if plan else backend_for(x)
    table = backend.adopt_table(reserve.table, "the forward's result")
    regular = out is None and layout == reserve.layout and kept_kinds is not None
    order = backend.memory_order(x) if permuted else None
    if plan and regular and x.shape == reserve.shape and order == reserve.order:
        operands = target = None
        x = backend.pack(x) if pack_x else x
        y_grad = arranged(backend, y_grad, order) if pack_y_grad else y_grad
        kept = arranged(backend, kept, order) if pack_kept else kept
    else:
        given: tuple[Any, ...] = x, y_grad, kept
        plan = backend.plan(signature)
        operands = Operands(backend, reserve.shape, reserve.order, roles)
        x, y_grad, kept, target = _checked(operands, x, y_grad, reserve, out)
        # Regular arrays keep their dtype, unless their byte order or library had to change.
        pairs = zip((x, y_grad, kept), given, strict=True)
        if regular and all(ours is None or ours.dtype is theirs.dtype for ours, theirs in pairs):
            _approved[call] = plan

    if reserve.clouds is not None:
        return _per_cloud(plan, reserve, reserve.clouds, table, x, y_grad)
    x_grad = residual_grad = scale_grad = bias_grad = None
    if target is not None and backend.is_packed(target):
        x_grad = target
    elif for_input:
        x_grad = backend.empty_like(x, (x if target is None else target).dtype)
    if x_grad is not None and signature.residual is not None:
        residual_grad = backend.empty_like(x, backend.dtype_for(PRECISIONS[signature.residual]))
    grads = plan.backward(reserve, table, x, y_grad, kept, for_parameters, x_grad, residual_grad)
    if for_parameters and grads is not None:
        scale_grad, bias_grad = backend.release(grads[0]), backend.release(grads[1])
    if operands and x_grad is not None:
        x_grad = operands.deliver(x_grad, target, out)
        residual_grad = None if residual_grad is None else operands.deliver(residual_grad)
    return Gradients(x_grad, scale_grad, bias_grad, residual_grad)


def _per_cloud(
    plan: Plan, reserve: Reserve, clouds: Clouds, table: Array, x: Array, y_grad: Array
) -> Gradients:
    if isinstance(plan, CpuPlan):
        x_grad, grads = CloudPlan(plan, clouds).backward(table, x, y_grad)
        return Gradients(
            x_grad, plan.backend.release(grads[0]), plan.backend.release(grads[1]), None
        )
    from sparsebn.core.formulas import gradients_by_operators  # It imports PyTorch.

    x_grad, *grads, _ = gradients_by_operators(x, None, None, y_grad, reserve, create_graph=False)
    statistics = plan.backend.dtype_for(precision_of(plan.precision.statistics))
    return Gradients(x_grad.to(x.dtype), grads[0].to(statistics), grads[1].to(statistics), None)


def _checked(
    operands: Operands, x: Any, y_grad: Any, reserve: Reserve, out: Any
) -> tuple[Array, Array, Array | None, Array | None]:
    """x, y_grad, the array that was kept and the target, as the passes take them."""
    roles, signature = operands.roles, reserve.signature
    x = operands.backend.adopt(x, roles.x)
    if x.shape != reserve.shape or dtype_name(x.dtype) != signature.x:
        raise ValueError(
            f"{roles.x} is {dtype_name(x.dtype)} {tuple(x.shape)}, "
            f"but the forward ran on {signature.x} {tuple(reserve.shape)}"
        )
    gradient, kept, target = operands.operand(y_grad, roles.y_grad), None, None
    if role := signature.kept:
        kept = operands.operand(reserve.kept, role)
        if dtype_name(kept.dtype) != signature.kept_dtype:
            raise TypeError(f"{role} is {kept.dtype}, but was {signature.kept_dtype}")
    if out is not None:
        target, _ = operands.target(out, roles.x_grad, **{roles.x: x, roles.y_grad: y_grad})
    return arranged(operands.backend, x, reserve.order), gradient, kept, target
