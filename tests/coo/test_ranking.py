import numpy as np
import pytest

from sparsebn.coo.ranking import rank
from tests.support import assert_same


@pytest.mark.parametrize("count", [0, 1, 65, 100_000])
@pytest.mark.parametrize("limit", [1, 64, 4097, 2**32, 2**63 - 1])
def test_ranks_agree_with_sorting(count, limit):
    rng = np.random.default_rng(0)
    keys = rng.choice([0, limit - 1, *rng.integers(limit, size=count // 2).tolist()], count)
    found, places = np.unique(keys, return_inverse=True)
    assert rank(keys, limit).tolist() == found.tolist()
    assert_same(keys, places)
