"""The forward: check the arguments once for each kind of call, then run the backend's plan."""

from collections.abc import Hashable, Sequence
from functools import cache
from typing import Any

from sparsebn.backends import backend_for
from sparsebn.backends.interface import (
    Activation,
    Array,
    Parameters,
    Peers,
    Reserve,
    Signature,
    Update,
)
from sparsebn.backends.passes import Backend, NegativeVarianceError, Plan
from sparsebn.backends.traits import IRREGULAR, traits
from sparsebn.core.arguments import PADDLE, Roles, checked_epsilon
from sparsebn.core.operands import Inputs, Operands, arranged
from sparsebn.dtypes import dtype_name, precision_of

_approved: dict[Hashable, tuple[Plan, list[int]]] = {}
"""For regular arguments of kinds that passed every check: the plan, and parameters to convert."""


def forward(
    x: Any,
    axis: int,
    parameters: Parameters,
    epsilon: float,
    update: Update | None,
    activation: Activation | None = None,
    residual: Any = None,
    out: Any = None,
    peers: Peers | None = None,
    row_major: bool = False,
    roles: Roles = PADDLE,
    counter: Any = None,
    reported: bool = True,
) -> tuple[Array, Array, Reserve]:
    """Normalize by the batch's statistics, or by the running ones if there is no update.

    Gives (y, report, reserve). `y` has x's axis order in memory, unless it must be `row_major`.
    The report is the backend's own: `release` gives its rows to a caller. A GPU saves an
    allocation if it is not `reported`. A `counter` is a tensor that counts the updates.
    """
    epsilon = checked_epsilon(epsilon, roles.epsilon)
    found = traits[()](x, axis, row_major, residual, parameters, counter)
    kinds, layout, permuted, pack_x, pack_residual = found or IRREGULAR
    call = kinds, update and update.in_place, activation
    plan, converted = _approved.get(call) or (None, None)
    backend = plan.backend if plan else backend_for(x)
    recorded = backend.needs_gradient(x, parameters[2], parameters[3], residual)
    y = overwritten = None
    if out is not None:
        if recorded:
            raise ValueError("out= would cut y off from autograd: leave it out, or use no_grad()")
        if plan and layout and not (permuted or pack_x):
            operands = Operands(backend, x.shape, None, roles)
            y, shared = operands.target(out, "out", x=x, residual=residual)
            overwritten = _overwritten(shared, plan.signature)
        if y is None or y.dtype is not x.dtype or not backend.is_packed(y):
            plan = None
    try:
        if plan and layout:
            order, training = backend.memory_order(x) if permuted else None, update is not None
            if y is None:
                y = backend.pack(x) if pack_x else backend.empty_like(x, x.dtype)
            addend = arranged(backend, residual, order) if pack_residual else residual
            vectors = _with_converted(backend, parameters, converted) if converted else parameters
            source = y if pack_x else x
            table, report = plan.forward(
                source, layout, vectors, epsilon, update, addend, y, peers, counter, reported
            )
            reserve = Reserve(plan.signature, table, x.shape, axis, layout, training, peers, order)
            if out is not None:
                y, reserve.overwritten = out, overwritten
        else:
            inputs = Inputs(x, axis, row_major, roles)
            y, report, reserve = _check_and_run(
                call, inputs, parameters, epsilon, update, residual, out, peers, counter, reported
            )
    except NegativeVarianceError as error:
        raise ValueError(f"{roles.variance} is negative in {error}") from None
    if residual is not None and reserve.signature.kept:
        reserve.kept = y if reserve.signature.kept == "y" else residual
    if recorded:
        y = recorder()(x, parameters[2], parameters[3], residual, (y, reserve))
    return y, report, reserve


def _check_and_run(
    call: tuple[Any, ...],
    inputs: Inputs,
    parameters: Parameters,
    epsilon: float,
    update: Update | None,
    residual: Any,
    out: Any,
    peers: Peers | None,
    counter: Any,
    reported: bool,
) -> tuple[Array, Array, Reserve]:
    kinds, _, activation = call
    statistics = f"{inputs.roles.mean} and {inputs.roles.variance}"
    if (parameters[0] is None) != (parameters[1] is None):
        raise ValueError(
            f"pass both the running mean and the running variance ({statistics}), or neither"
        )
    if parameters[0] is None and update is None:
        raise ValueError(f"running statistics were asked for, but {statistics} are None")
    backend, layout = inputs.backend, inputs.layout
    written = update is not None and update.in_place
    vectors = inputs.parameters(parameters, written)
    addend = None if residual is None else inputs.operand(residual, "residual")
    others = {"x": inputs.given, "residual": residual}
    target, shared = (None, ()) if out is None else inputs.target(out, "out", **others)
    y = inputs.buffer_for(target)
    dtypes = dtype_name(y.dtype), None if addend is None else dtype_name(addend.dtype)
    signature = Signature(inputs.precision.name, *dtypes, activation)
    plan = backend.plan(signature)

    counted = counter if kinds and inputs.is_counter(counter) else None
    running = zip(parameters[:2], vectors[:2], strict=True) if written else ()
    copies: list[Any] = [(given, copy) for given, copy in running if given is not copy]
    regular = kinds and signature.y == signature.x and counted is counter and not copies
    # A regular residual needed no change, unless it was to its byte order or library.
    if regular and (addend is None or addend.dtype is residual.dtype):
        _approve(call, plan, inputs, vectors, parameters)
    if update is not None and copies:
        update = update._replace(largest=min(precision_of(v.dtype).largest for v, _ in copies))

    table, report = plan.forward(
        inputs.x, layout, vectors, epsilon, update, addend, y, peers, counted, reported
    )
    if counted is not counter:
        counter += 1
    for given, copy in copies:
        backend.adopt_target(given, "the running statistics")[...] = copy
    overwritten = _overwritten(shared, signature)
    facts = inputs.shape, inputs.axis, layout, update is not None, peers
    reserve = Reserve(signature, table, *facts, order=inputs.order, overwritten=overwritten)
    return inputs.deliver(y, target, out), report, reserve


def _overwritten(shared: Sequence[str], signature: Signature) -> str | None:
    """Of the inputs that `out` is, one that the backward needs."""
    return "x" if "x" in shared else signature.kept if signature.kept in shared else None


def _approve(call: Any, plan: Plan, inputs: Inputs, vectors: Parameters, given: Parameters) -> None:
    """Remember regular arguments, unless x's byte order or a parameter's library had to change."""
    converted = [place for place, vector in enumerate(vectors) if vector is not given[place]]
    own = all(inputs.backend.adopt_vector(given[place], "") is given[place] for place in converted)
    if own and inputs.x.dtype is inputs.given.dtype:
        _approved[call] = plan, converted


def _with_converted(backend: Backend, parameters: Parameters, places: list[int]) -> Any:
    vectors = list(parameters)
    for place in places:
        vectors[place] = backend.as_parameter(vectors[place], False)
    return tuple(vectors)


@cache
def recorder() -> Any:
    from sparsebn.core.autograd import record  # It imports PyTorch.

    return record


def restore(
    x: Any,
    axis: int,
    mean: Any,
    spread: Any,
    scale: Any,
    epsilon: float | None,
    from_batch: bool,
    roles: Roles = PADDLE,
) -> Reserve:
    """The reserve of a plain forward, rebuilt from its statistics.

    `spread` is the variance, or without an epsilon the inverse standard deviation.
    """
    backend = backend_for(x)
    if mean is None or spread is None:
        raise ValueError(f"the backward needs the forward's {roles.mean} and {roles.variance}")
    epsilon = None if epsilon is None else checked_epsilon(epsilon, roles.epsilon)
    parameters: Parameters = mean, spread, scale, None
    kinds, layout, permuted, _, _ = traits[()](x, axis, False, None, parameters, None) or IRREGULAR
    plan, converted = _approved.get((kinds, None, None)) or (None, None)
    if plan and layout:
        parameters = _with_converted(backend, parameters, converted) if converted else parameters
        shape, order = x.shape, backend.memory_order(x) if permuted else None
    else:
        inputs, given = Inputs(x, axis, roles=roles), parameters
        parameters = inputs.parameters(given)
        plan = backend.plan(Signature(inputs.precision.name, inputs.precision.name))
        shape, layout, order = inputs.shape, inputs.layout, inputs.order
        if kinds:
            _approve((kinds, None, None), plan, inputs, parameters, given)
    try:
        table, _ = backend.finalize(layout[1], None, parameters, epsilon, None, plan.precision)
    except NegativeVarianceError as error:
        raise ValueError(f"{roles.variance} is negative in {error}") from None
    return Reserve(plan.signature, table, shape, axis, layout, from_batch, order=order)
