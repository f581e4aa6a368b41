import numpy as np
import pytest

from sparsebn.coo.sorting import distinct


@pytest.mark.parametrize("count", [0, 1, 2, 3, 1000, 400_000])
@pytest.mark.parametrize("limit", [1, 50, 2**22, 2**63 - 1])
def test_it_is_numpys_unique(count, limit):
    keys = np.random.default_rng(0).integers(limit, size=count)
    for each in (keys, np.unique(keys)):
        expected = np.unique(each, return_inverse=True)
        np.testing.assert_equal(distinct(each.copy()), tuple(expected))


@pytest.mark.parametrize("spacing", [1_836_311_903, 1_548_008_755_920])
def test_keys_a_fibonacci_number_apart(spacing):
    """A multiplicative hash would send them all to the same few slots, and take minutes."""
    keys = np.random.default_rng(0).permutation(np.arange(1_000_000) // 2) * spacing
    np.testing.assert_equal(distinct(keys.copy()), tuple(np.unique(keys, return_inverse=True)))
