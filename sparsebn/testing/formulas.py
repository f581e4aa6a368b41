"""Tells a batch norm with another formula from one that rounds too early.

On four rows of small powers of two, no dtype's rounding moves a result by more than a percent or
two, while another formula moves it by far more.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparsebn.dtypes import numpy_dtype, statistics_dtype

_TOLERANCE = 0.04
_DEVIATIONS = np.array([2, 4, 2.0**-8, 2.0**-8])  # The last two are about epsilon's root.
_VALUES = _DEVIATIONS * np.array([[0], [2], [2], [0]])
_MEAN, _VARIANCE = _DEVIATIONS / 2, 4 * _DEVIATIONS**2
_SCALE, _BIAS = np.array([2, 4, 4, 2]), np.array([0.5, -0.5, 0.25, -0.25])


def formula_fault(fn: Callable[..., Any], dtype: str, is_test: bool) -> str | None:
    """How `fn`, which gives `y`, departs from the formula. None if it does not."""
    vectors = (v.astype(statistics_dtype(dtype)) for v in (_MEAN, _VARIANCE, _SCALE, _BIAS))
    y = fn(_VALUES.astype(numpy_dtype(dtype)), *vectors, is_test).astype(np.float64)

    def matches(expected: NDArray[np.float64]) -> bool:
        return bool((abs(y - expected) <= _TOLERANCE * (1 + abs(expected))).all())

    if matches(_y(is_test)):
        return None
    others = {
        "the variance divides by n - 1 (ddof=1), not by n": _y(is_test, ddof=1),
        "epsilon is missing, far below 1e-5, or added after the root": _y(is_test, epsilon=0),
        "is_test is ignored or inverted": _y(not is_test),
        "scale and bias are not applied": (_y(is_test) - _BIAS) / _SCALE,
    } | {f"epsilon is {size:g}, not 1e-5": _y(is_test, epsilon=size) for size in (1e-4, 1e-3)}
    unknown = "it is not scale * (x - mean) / sqrt(variance + 1e-5) + bias"
    return next((name for name, expected in others.items() if matches(expected)), unknown)


def _y(is_test: bool, ddof: int = 0, epsilon: float = 1e-5) -> NDArray[np.float64]:
    mean, variance = (_MEAN, _VARIANCE) if is_test else (_VALUES.mean(0), _VALUES.var(0, ddof=ddof))
    return np.asarray(_SCALE * (_VALUES - mean) / np.sqrt(variance + epsilon) + _BIAS)
