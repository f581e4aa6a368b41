import pickle
from pathlib import Path

from tests.support import assert_close


def test_an_operator_pickled_by_version_0_1_finishes_its_step():
    stored = (Path(__file__).parent / "formats" / "version1_operator.pickle").read_bytes()
    operator, y_grad, expected = pickle.loads(stored)
    for actual, gradient in zip(operator.backward(y_grad), expected, strict=True):
        assert_close(actual, gradient, 1e-12)
