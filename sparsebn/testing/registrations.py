"""The dtype of each input and output of `batch_norm_coo`, here and in Paddle's kernels."""

from typing import Any, NamedTuple

from sparsebn.dtypes import dtype_name, precision_of

# Device, then the values' dtype, then the dtype of the parameters and statistics.
PADDLE_KERNELS = {
    "cpu": {"float32": "float32", "float64": "float64"},
    "cuda": {"float16": "float32", "float32": "float32", "float64": "float64"},
    "hip": {"float16": "float32", "float32": "float32"},
}


class Registration(NamedTuple):
    """The dtype names of the five inputs, then the five outputs."""

    x: str
    mean: str
    variance: str
    scale: str
    bias: str
    y: str
    mean_out: str
    variance_out: str
    saved_mean: str
    saved_variance: str


def registration(dtype: Any) -> Registration:
    """sparsebn's dtypes for values of `dtype`, the same on every device."""
    precision = precision_of(dtype)
    return _registration(precision.name, precision.statistics.name)


def paddle_registration(device: str, dtype: Any) -> Registration | None:
    """Paddle's dtypes on "cpu", "cuda" or "hip", or None if it has no such kernel.

    >>> paddle_registration("cuda", "float16").saved_mean
    'float32'
    >>> paddle_registration("cpu", "float16") is None
    True
    """
    kernels = PADDLE_KERNELS.get(str(device).lower())
    if kernels is None:
        raise ValueError(f"device is {device!r}, but must be one of {', '.join(PADDLE_KERNELS)}")
    name = dtype_name(dtype)
    return _registration(name, kernels[name]) if name in kernels else None


def _registration(values: str, statistics: str) -> Registration:
    return Registration(*[values, *[statistics] * 4] * 2)
