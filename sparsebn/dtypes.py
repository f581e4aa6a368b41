"""The dtype rule: the values' dtype decides every other, by one table."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from sparsebn.extras import require

FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)


@dataclass(frozen=True, slots=True)
class Precision:
    """A dtype that values may have, and what follows from it."""

    name: str
    statistics: np.dtype[Any]
    """The dtype of parameters, statistics and parameter gradients."""
    tolerance: float
    """`t` in the accuracy guarantee."""
    largest: float
    largest_zero: float
    """The largest number stored as zero. 16-bit floats are rounded by way of float32."""


PRECISIONS = {
    precision.name: precision
    for precision in (
        Precision("float16", FLOAT32, 1e-3, 65504.0, 2.0**-25 + 2.0**-49),
        Precision("bfloat16", FLOAT32, 8e-3, 2.0**128 - 2.0**120, 2.0**-134 + 2.0**-150),
        Precision("float32", FLOAT32, 2e-6, float(np.finfo(FLOAT32).max), 2.0**-150),
        Precision("float64", FLOAT64, 1e-9, float(np.finfo(FLOAT64).max), 0.0),
    )
}


@cache
def dtype_name(dtype: Any) -> str:
    """The plain name of a NumPy or PyTorch dtype, such as "float16"."""
    if type(dtype).__module__ == "torch":
        return str(dtype).removeprefix("torch.")
    if isinstance(dtype, str) and dtype == "bfloat16":  # NumPy knows it only through ml_dtypes.
        return "bfloat16"
    return str(np.dtype(dtype).name)


@cache
def numpy_dtype(dtype: Any) -> np.dtype[Any]:
    """A name, NumPy dtype or PyTorch dtype as a NumPy dtype."""
    name = dtype_name(dtype)
    return np.dtype(require("ml_dtypes", "bfloat16").bfloat16 if name == "bfloat16" else name)


def checked_dtype(dtype: Any, role: str = "dtype") -> str:
    """The name of a dtype that a caller has spelled out."""
    try:
        return dtype_name(dtype)
    except (TypeError, ValueError):
        raise TypeError(f"{role} is {dtype!r}, but must be a dtype, such as 'float32'") from None


@cache
def precision_of(dtype: Any, role: str = "values") -> Precision:
    """The table's row for a dtype, or a TypeError about the argument called `role`."""
    name = dtype_name(dtype)
    if name not in PRECISIONS:
        cast = ".float()" if type(dtype).__module__ == "torch" else ".astype(np.float32)"
        raise TypeError(
            f"{role} must be float16, bfloat16, float32 or float64, not {name}: "
            f"cast first, as in {role}{cast}"
        )
    return PRECISIONS[name]


@cache
def is_real(dtype: Any) -> bool:
    """Whether a dtype holds integers or floats, as a parameter may."""
    return dtype_name(dtype).startswith(("float", "bfloat", "int", "uint"))


@cache
def is_numeric(dtype: Any) -> bool:
    """Whether a sparse tensor may hold a dtype, even if batch norm would refuse it."""
    return is_real(dtype) or dtype_name(dtype).startswith(("bool", "complex"))


def statistics_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    """Say which dtype the statistics and the parameters' gradients have.

    Parameters
    ----------
    dtype : dtype
        That of the values: a name, or a NumPy or PyTorch dtype.

    Returns
    -------
    numpy.dtype
        float64 for float64 values, and float32 for all others.

    Examples
    --------
    >>> statistics_dtype(np.float16)
    dtype('float32')
    """
    return precision_of(checked_dtype(dtype), "dtype").statistics
