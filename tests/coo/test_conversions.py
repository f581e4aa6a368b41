import numpy as np
import pytest

import sparsebn as sb
from tests.support import assert_same, draw_cloud


@pytest.mark.parametrize("library", ["torch", "paddle", "spconv"])
@pytest.mark.parametrize("rows", [0, 50])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_round_trips_keep_the_row_order(library, rows, dtype):
    pytest.importorskip(library)
    x = draw_cloud(rows, dtype=dtype)
    theirs = getattr(x, f"to_{library}")()
    back = getattr(sb.SparseCOO, f"from_{library}")(theirs)
    assert (back.shape, back.dtype) == (x.shape, dtype)
    assert_same(back.indices, x.indices)
    assert_same(back.values, x.values)
    if rows:
        dense = theirs.dense(channels_first=False) if library == "spconv" else theirs.to_dense()
        assert_same(dense.numpy(), x.to_dense())


@pytest.mark.parametrize("library", ["torch", "paddle", "spconv", "scipy"])
def test_other_things_are_refused(library):
    pytest.importorskip(library)
    with pytest.raises(TypeError, match=r"expected|must be"):
        getattr(sb.SparseCOO, f"from_{library}")(np.ones((2, 2)))


def test_numpy_code_does_not_cut_a_gradient_silently():
    pytest.importorskip("torch")
    x = sb.SparseCOO.from_torch(draw_cloud().to_torch().requires_grad_())
    assert x.values.requires_grad
    with pytest.raises(ValueError, match="detach it first"):
        sb.sparse_conv(x, np.ones((1, 1, 1, 4, 4)))
