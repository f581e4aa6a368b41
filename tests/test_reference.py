"""The oracle, against rational arithmetic."""

from decimal import Decimal, localcontext
from fractions import Fraction

import numpy as np
import pytest

from sparsebn.testing import reference_batch_norm
from tests.support import draw


@pytest.mark.parametrize("offset", [0, 1e6, 1e12])
def test_it_agrees_with_exact_arithmetic(offset):
    x = offset + draw((300, 1))
    column = [Fraction(value) for value in x[:, 0]]
    mean = sum(column) / len(column)
    variance = sum((value - mean) ** 2 for value in column) / len(column) + Fraction(1e-5)
    with localcontext(prec=50):
        deviation = Fraction((Decimal(variance.numerator) / variance.denominator).sqrt())
    exact = [float((value - mean) / deviation) for value in column]
    assert abs(reference_batch_norm(x).y[:, 0] - exact).max() < 2e-15


def test_it_rejects_wrong_results():
    x = draw((20, 2)).astype(np.float32)
    exact = reference_batch_norm(x)
    y = exact.y.astype(np.float32)
    assert exact.error(y) < 0.1 < 1 < exact.error(y + np.float32(1e-5))
    assert exact.error(y * np.float32([1, np.nan])) == exact.error(y[1:]) == np.inf

    gradients = [gradient.astype(np.float32) for gradient in exact.gradients(x**2)]
    assert exact.gradient_error(x**2, *gradients) < 0.1
    for wrong in range(3):
        spoiled = [g * np.float32(1.001 if n == wrong else 1) for n, g in enumerate(gradients)]
        assert exact.gradient_error(x**2, *spoiled) > 1
