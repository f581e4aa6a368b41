"""Instance and group norm: statistics for each cloud of a batch, and each group of channels."""

from typing import Any

import numpy as np

from sparsebn.backends import backend_for, is_tensor
from sparsebn.backends.cpu.cloud_plan import CloudPlan, sorted_clouds
from sparsebn.backends.cpu.plan import CpuPlan
from sparsebn.backends.interface import Activation, Array, Clouds, Reserve, Signature
from sparsebn.core.arguments import checked_count, checked_epsilon
from sparsebn.core.normalization import recorder
from sparsebn.core.operands import Inputs
from sparsebn.dtypes import dtype_name


def checked_clouds(shape: tuple[int, ...], labels: Any, groups: Any, epsilon: Any) -> Clouds:
    """`groups` is None for a group for each channel."""
    if len(shape) != 2:
        raise ValueError(f"x has shape {tuple(shape)}, but must be [rows, channels]")
    groups = shape[1] if groups is None else checked_count(groups, "groups")
    if not groups or shape[1] % groups:
        raise ValueError(f"groups is {groups}, but must divide x's {shape[1]} channels")
    if not (is_tensor(labels) or isinstance(labels, np.ndarray)):
        raise TypeError(f"batch must be an array of integers, not {type(labels).__name__}")
    if "int" not in dtype_name(labels.dtype):
        raise TypeError(f"batch must hold integers, not {labels.dtype}")
    if labels.shape != shape[:1]:
        raise ValueError(f"batch has shape {tuple(labels.shape)}, but x has {shape[0]} rows")
    return Clouds(labels, groups, checked_epsilon(epsilon))


def forward_per_cloud(
    x: Any, clouds: Clouds, scale: Any, bias: Any, activation: Activation | None
) -> tuple[Array, Reserve]:
    inputs = Inputs(x, 1, row_major=True)
    parameters = inputs.parameters((None, None, scale, bias))
    signature = Signature(inputs.precision.name, inputs.precision.name, None, activation)
    plan = inputs.backend.plan(signature)
    reserve = Reserve(signature, None, inputs.shape, 1, inputs.layout, True, clouds=clouds)
    if isinstance(plan, CpuPlan):
        labels = clouds.labels.numpy(force=True) if is_tensor(clouds.labels) else clouds.labels
        reserve.clouds = sorted_clouds(labels, clouds.groups, clouds.epsilon)
        y, reserve.table = CloudPlan(plan, reserve.clouds).forward(inputs.x, parameters)
    else:
        from sparsebn.core.formulas import forward_by_operators  # It imports PyTorch.

        y, reserve.table = forward_by_operators(inputs.x, *parameters[2:], clouds, activation)
    if backend_for(x).needs_gradient(x, scale, bias, None):
        y = recorder()(x, scale, bias, None, (y, reserve))
    return y, reserve
