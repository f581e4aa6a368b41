"""Checks that a batch norm computes in the dtypes it should, whatever dtypes it returns.

Each case is easy for arithmetic in the statistics dtype, and goes visibly wrong in a narrower one.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from sparsebn.dtypes import PRECISIONS, checked_dtype, dtype_name, numpy_dtype, precision_of
from sparsebn.testing.formulas import formula_fault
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
    """One dtype and one trap: data that goes wrong if a certain step is rounded too early.

    `promotion_cases` makes them.

    Parameters
    ----------
    dtype : str
        That of the values.
    trap : str
        Such as "accumulation". docs/dtypes.md lists them.

    Examples
    --------
    >>> PromotionCase("float16", "overflow").expected.saved_mean
    'float32'
    """

    dtype: str
    trap: str

    @property
    def __name__(self) -> str:  # pytest takes its test ids from this.
        return f"{self.dtype}-{self.trap}"

    def __str__(self) -> str:
        return self.__name__

    @property
    def expected(self) -> Registration:
        """The dtypes that the inputs have and the outputs must have."""
        return registration(self.dtype)

    def arguments(self) -> tuple[Any, ...]:
        """A fresh (values, mean, variance, scale, bias, is_test), the same every time.

        Returns
        -------
        tuple
            Five NumPy arrays and a bool.

        Examples
        --------
        >>> PromotionCase("float16", "training").arguments()[0].shape
        (64, 4)
        """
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
        """Raise an AssertionError that explains itself, if `fn` gets this case wrong.

        Parameters
        ----------
        fn : callable
            As for `assert_dtype_promotion`.

        Returns
        -------
        None

        Examples
        --------
        >>> from sparsebn import batch_norm
        >>> PromotionCase("float16", "overflow").check(batch_norm)
        """
        if faults := self.faults(fn):
            raise AssertionError(f"{self}: {'; '.join(faults)}")

    def faults(self, fn: BatchNormFunction) -> list[str]:
        """What `fn` gets wrong on this case.

        Parameters
        ----------
        fn : callable
            As for `assert_dtype_promotion`.

        Returns
        -------
        list of str
            Empty if it passes.

        Examples
        --------
        >>> PromotionCase("float32", "training").faults(lambda values, *_: values[0])
        ['it must give y with shape (64, 4), alone or first in a tuple']
        """
        if not callable(fn):
            raise TypeError(f"fn must be a function, not {type(fn).__name__}")
        arguments = self.arguments()
        try:
            outputs = _outputs_of(fn, *arguments)
        except Exception as error:
            first_line = str(error).strip().partition("\n")[0]
            return [f"it raised {type(error).__name__}: {first_line}"]
        if "y" not in outputs or outputs["y"].shape != arguments[0].shape:
            return [f"it must give y with shape {arguments[0].shape}, alone or first in a tuple"]
        faults = self._dtype_faults(outputs)
        if symptoms := self._symptoms(outputs):
            faults.append(f"{', '.join(symptoms)}, {self._cause(fn)}")
        return faults

    def _cause(self, fn: BatchNormFunction) -> str:
        trap = _TRAPS[self.trap]
        with suppress(Exception):  # If it fails on a few rows, the trap is all there is to go by.
            if fault := formula_fault(
                lambda *a: _outputs_of(fn, *a)["y"], self.dtype, trap.is_test
            ):
                return f"because its formula differs, whatever the dtype: {fault}"
        return f"as when {trap.cause.format(statistics=self.expected.mean)}"

    def _dtype_faults(self, outputs: dict[str, NDArray[Any]]) -> list[str]:
        return [
            f"{name} is {dtype_name(array.dtype)}, not {getattr(self.expected, name)}"
            for name, array in outputs.items()
            if array.size and dtype_name(array.dtype) != getattr(self.expected, name)
        ]

    def _symptoms(self, outputs: dict[str, NDArray[Any]]) -> list[str]:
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
        return symptoms


def _outputs_of(fn: BatchNormFunction, *arguments: Any) -> dict[str, NDArray[Any]]:
    with np.errstate(all="ignore"):
        result = fn(*arguments)
    named = zip(_OUTPUTS, result if isinstance(result, tuple | list) else [result], strict=False)
    return {name: np.asarray(array) for name, array in named if array is not None}


def promotion_cases(dtypes: Iterable[DTypeLike] | DTypeLike | None = None) -> list[PromotionCase]:
    """List the kit's cases, for example to make a pytest test of each.

    Parameters
    ----------
    dtypes : dtype or iterable of dtypes, optional
        Left out, they are all four, or all but bfloat16 if ml_dtypes is not installed.

    Returns
    -------
    list of PromotionCase

    Examples
    --------
    >>> [str(case) for case in promotion_cases(["float16"])][2:5]
    ['float16-accumulation', 'float16-offset', 'float16-epsilon']
    """
    if dtypes is None:
        dtypes = [name for name in PRECISIONS if name != "bfloat16" or find_spec("ml_dtypes")]
    elif isinstance(dtypes, str | type) or not isinstance(dtypes, Iterable):
        dtypes = [dtypes]
    names = [precision_of(checked_dtype(dtype, "dtypes"), "dtypes").name for dtype in dtypes]
    if not names:
        raise ValueError("dtypes is empty, so there would be nothing to check")
    for name in names:
        numpy_dtype(name)  # Fails now, with the extra's name, if ml_dtypes is needed and missing.
    return [PromotionCase(name, trap) for name in names for trap in _TRAPS]


def assert_dtype_promotion(
    fn: BatchNormFunction, dtypes: Iterable[DTypeLike] | DTypeLike | None = None
) -> None:
    """Check that a batch norm computes in wide enough dtypes, and returns the right ones.

    Parameters
    ----------
    fn : callable
        Called as `fn(values, mean, variance, scale, bias, is_test)`, on NumPy arrays with their
        channels last. It must use an epsilon of 1e-5, and return `y` or Paddle's tuple
        (y, mean_out, variance_out, saved_mean, saved_variance, ...).
    dtypes : dtype or iterable of dtypes, optional
        As for `promotion_cases`.

    Returns
    -------
    None
        An AssertionError lists each failing case with its likely cause.

    Examples
    --------
    >>> from sparsebn import batch_norm
    >>> assert_dtype_promotion(batch_norm, ["float16", "float32"])
    """
    cases = promotion_cases(dtypes)
    failures = [f"{case}: {'; '.join(faults)}" for case in cases if (faults := case.faults(fn))]
    if failures:
        raise AssertionError(
            "\n  ".join([f"{len(failures)} of {len(cases)} cases fail:", *failures])
        )
