"""The dtype of each input and output of `batch_norm_coo`, here and in Paddle's kernels."""

from typing import NamedTuple

from numpy.typing import DTypeLike

from sparsebn.dtypes import checked_dtype, precision_of

# Device, then the values' dtype, then the dtype of the parameters and statistics.
PADDLE_KERNELS = {
    "cpu": {"float32": "float32", "float64": "float64"},
    "cuda": {"float16": "float32", "float32": "float32", "float64": "float64"},
    "hip": {"float16": "float32", "float32": "float32"},
}


class Registration(NamedTuple):
    """The dtypes that a batch norm's kernel takes and gives, by name.

    Parameters
    ----------
    x, mean, variance, scale, bias : str
        Those of the inputs.
    y, mean_out, variance_out, saved_mean, saved_variance : str
        Those of the outputs.

    Examples
    --------
    >>> registration("bfloat16")[:2]
    ('bfloat16', 'float32')
    """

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


def registration(dtype: DTypeLike) -> Registration:
    """Look up sparsebn's dtypes, which are the same on every device.

    Parameters
    ----------
    dtype : dtype
        That of the values.

    Returns
    -------
    Registration

    Examples
    --------
    >>> registration("float16").saved_mean
    'float32'
    """
    precision = precision_of(checked_dtype(dtype), "dtype")
    return _registration(precision.name, precision.statistics.name)


def paddle_registration(device: str, dtype: DTypeLike) -> Registration | None:
    """Look up the dtypes of Paddle's sparse batch norm.

    Parameters
    ----------
    device : {"cpu", "cuda", "hip"}
    dtype : dtype
        That of the values.

    Returns
    -------
    Registration or None
        None if Paddle has no such kernel.

    Examples
    --------
    >>> paddle_registration("cuda", "float16").saved_mean
    'float32'
    >>> paddle_registration("cpu", "float16") is None
    True
    """
    kernels = PADDLE_KERNELS.get(str(device).lower())
    if kernels is None:
        raise ValueError(f"device is {device!r}, but must be one of {', '.join(PADDLE_KERNELS)}")
    name = checked_dtype(dtype)
    return _registration(name, kernels[name]) if name in kernels else None


def _registration(values: str, statistics: str) -> Registration:
    return Registration(*[values, *[statistics] * 4] * 2)
