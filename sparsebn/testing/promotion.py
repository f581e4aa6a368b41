"""Checks that a batch norm computes in the dtypes it should, whatever dtypes it returns.

Each case is easy for arithmetic in the statistics dtype, and goes visibly wrong in a narrower one.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparsebn.dtypes import PRECISIONS, dtype_name, numpy_dtype, precision_of
from sparsebn.testing.reference import reference_batch_norm
from sparsebn.testing.registrations import Registration, registration

BatchNormFunction = Callable[..., Any]
"""`fn(values, mean, variance, scale, bias, is_test)` on NumPy arrays, with an epsilon of 1e-5."""

_CHANNELS = 4
_OUTPUTS = Registration._fields[5:]
_FRACTION_BITS = {"float16": 10, "bfloat16": 7, "float32": 23, "float64": 52}
# Beyond the rounding of y itself: ample for naive sums in the statistics dtype.
_SLACK = {"float32": 1e-4, "float64": 1e-10}


@dataclass(frozen=True)
class _Trap:
    is_test: bool
    rows: int
    mean: float
    deviation: float
    cause: str


_TRAPS = {
    "training": _Trap(False, 64, 0.5, 2, "some step is rounded to less than {statistics}"),
    "inference": _Trap(True, 64, 0.5, 2, "some step is rounded to less than {statistics}"),
    "accumulation": _Trap(False, 8192, 3, 1, "the sums are accumulated in less than {statistics}"),
    "offset": _Trap(True, 64, 30, 1, "the running mean is rounded to less than {statistics}"),
    "epsilon": _Trap(True, 512, 0, 3e-4, "epsilon is rounded to less than {statistics}"),
    "overflow": _Trap(False, 256, 0, 400, "the batch's variance overflows or is rounded"),
    "running-overflow": _Trap(True, 64, 0, 400, "the running variance overflows or is rounded"),
}


@dataclass(frozen=True)
class PromotionCase:
    """One dtype and one trap. `case.check(fn)` raises an AssertionError that explains itself."""

    dtype: str
    trap: str

    @property
    def __name__(self) -> str:  # pytest takes its test ids from this.
        return f"{self.dtype}-{self.trap}"

    def __str__(self) -> str:
        return self.__name__

    @property
    def expected(self) -> Registration:
        return registration(self.dtype)

    def arguments(self) -> tuple[Any, ...]:
        """A fresh (values, mean, variance, scale, bias, is_test), the same every time."""
        trap, rng = _TRAPS[self.trap], np.random.default_rng(0)
        mean = trap.mean + trap.deviation * rng.uniform(-0.5, 0.5, _CHANNELS)
        deviation = trap.deviation * rng.uniform(0.8, 1.2, _CHANNELS)
        values = rng.normal(mean, deviation, (trap.rows, _CHANNELS))
        # The scale brings y to about 1 even where epsilon outweighs the variance.
        scale = rng.uniform(0.5, 1.5, _CHANNELS) * np.sqrt(1 + 1e-5 / deviation**2)
        vectors = mean, deviation**2, scale, rng.uniform(-0.5, 0.5, _CHANNELS)
        return (
            values.astype(numpy_dtype(self.dtype)),
            *(vector.astype(self.expected.mean) for vector in vectors),
            trap.is_test,
        )

    def check(self, fn: BatchNormFunction) -> None:
        if faults := self.faults(fn):
            raise AssertionError(f"{self}: {'; '.join(faults)}")

    def faults(self, fn: BatchNormFunction) -> list[str]:
        """What `fn` gets wrong on this case."""
        arguments = self.arguments()
        try:
            with np.errstate(all="ignore"):
                result = fn(*arguments)
        except Exception as error:
            first_line = str(error).strip().partition("\n")[0]
            return [f"it raised {type(error).__name__}: {first_line}"]
        results = result if isinstance(result, tuple | list) else [result]
        named = zip(_OUTPUTS, results, strict=False)
        outputs = {name: np.asarray(array) for name, array in named if array is not None}
        if "y" not in outputs or outputs["y"].shape != arguments[0].shape:
            return [f"it must give y with shape {arguments[0].shape}, alone or first in a tuple"]
        return self._dtype_faults(outputs) + self._value_faults(outputs)

    def _dtype_faults(self, outputs: dict[str, NDArray[Any]]) -> list[str]:
        return [
            f"{name} is {dtype_name(array.dtype)}, not {getattr(self.expected, name)}"
            for name, array in outputs.items()
            if array.size and dtype_name(array.dtype) != getattr(self.expected, name)
        ]

    def _value_faults(self, outputs: dict[str, NDArray[Any]]) -> list[str]:
        trap, statistics = _TRAPS[self.trap], self.expected.mean
        # In inference Paddle leaves the saved statistics uninitialized.
        defined = _OUTPUTS[:3] if trap.is_test else _OUTPUTS
        symptoms = [
            f"{name} is not finite"
            for name in defined
            if name in outputs and not np.isfinite(outputs[name].astype(np.float64)).all()
        ]
        exact = reference_batch_norm(*self.arguments()).y.astype(np.float64)
        half_step = np.ldexp(1.0, np.frexp(exact)[1] - 2 - _FRACTION_BITS[self.dtype])
        error = abs(outputs["y"].astype(np.float64) - exact)
        if (error > half_step + _SLACK[statistics] * (1 + abs(exact))).any():
            symptoms.append(f"y is off by {error.max():.1e}")
        cause = trap.cause.format(statistics=statistics)
        return [f"{', '.join(symptoms)}, as when {cause}"] if symptoms else []


def promotion_cases(dtypes: Iterable[Any] | None = None) -> list[PromotionCase]:
    """The cases for `dtypes`: by default all four, or all but bfloat16 without ml_dtypes.

    >>> [str(case) for case in promotion_cases(["float16"])][2:5]
    ['float16-accumulation', 'float16-offset', 'float16-epsilon']
    """
    if dtypes is None:
        dtypes = [name for name in PRECISIONS if name != "bfloat16" or find_spec("ml_dtypes")]
    elif isinstance(dtypes, str | type | np.dtype):
        dtypes = [dtypes]
    names = [precision_of(dtype, "dtypes").name for dtype in dtypes]
    if not names:
        raise ValueError("dtypes is empty, so there would be nothing to check")
    for name in names:
        numpy_dtype(name)  # Fails now, with the extra's name, if ml_dtypes is needed and missing.
    return [PromotionCase(name, trap) for name in names for trap in _TRAPS]


def assert_dtype_promotion(fn: BatchNormFunction, dtypes: Iterable[Any] | None = None) -> None:
    """Check `fn(values, mean, variance, scale, bias, is_test)` on every case.

    It gets NumPy arrays with channels last, must use an epsilon of 1e-5, and gives `y` or Paddle's
    tuple (y, mean_out, variance_out, saved_mean, saved_variance, ...).
    """
    cases = promotion_cases(dtypes)
    failures = [f"{case}: {'; '.join(faults)}" for case in cases if (faults := case.faults(fn))]
    if failures:
        raise AssertionError(
            "\n  ".join([f"{len(failures)} of {len(cases)} cases fail:", *failures])
        )
