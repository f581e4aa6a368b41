from dataclasses import dataclass, replace

import numpy as np
import pytest

import sparsebn as sb
from tests.support import assert_close, assert_same, draw_cloud

torch = pytest.importorskip("torch")
from sparsebn.torch import BatchNorm, register_container


def test_sparse_coo(device):
    cloud = draw_cloud(kmaps={"k": 1})
    x = cloud.with_values(torch.tensor(cloud.values, device=device, requires_grad=True))
    y = BatchNorm(4, device=device)(x, residual=x)
    assert (y.indices is x.indices, y.kmaps is x.kmaps, y.values.requires_grad) == (True,) * 3
    assert_close(y.values, sb.batch_norm_coo(cloud, residual=cloud).y.values)
    assert_close(BatchNorm(4)(cloud, cloud).values, y.values)
    with pytest.raises(ValueError, match="other sites"):
        BatchNorm(4)(cloud, residual=cloud.coalesce())


@pytest.mark.parametrize("coalesced", [False, True])
def test_pytorchs_sparse_tensor_keeps_its_row_order_and_gradient(device, coalesced):
    cloud = draw_cloud().coalesce() if coalesced else draw_cloud()
    values = torch.tensor(cloud.values, device=device, requires_grad=True)
    x = cloud.with_values(values).to_torch()
    y = BatchNorm(4, device=device)(x.coalesce() if coalesced else x, activation="relu")
    expected = sb.batch_norm_coo(cloud, activation="relu")
    assert y.is_coalesced() == coalesced
    assert_same(y._indices(), cloud.indices)
    assert_close(y._values(), expected.y.values)

    y_grad = draw_cloud(seed=1).values
    (
        y.to_dense() * torch.tensor(cloud.with_values(y_grad).to_dense(), device=device)
    ).sum().backward()
    assert_close(values.grad, sb.batch_norm_coo_grad(cloud, y_grad, expected).x_grad.values, 1e-5)


def test_repeated_sites_are_rows_but_have_no_gradient_of_their_own():
    x = sb.SparseCOO([[1, 1, 0]], np.float32([[1], [2], [6]]))
    assert_close(BatchNorm(1)(x.to_torch())._values(), sb.batch_norm_coo(x).y.values)
    with pytest.raises(ValueError, match="coalesce the tensor first"):
        BatchNorm(1)(x.to_torch().requires_grad_())


def test_a_registered_container():
    @dataclass
    class Voxels:
        coords: torch.Tensor
        feats: torch.Tensor

    class Subclass(Voxels):
        pass

    register_container(
        Voxels, lambda x: x.feats, lambda x, y: replace(x, feats=y), lambda x: x.coords
    )
    x = Subclass(torch.arange(5), torch.randn(5, 2))
    y = BatchNorm(2)(x, residual=x)
    assert (type(y), y.coords is x.coords) == (Subclass, True)
    assert_same(y.feats, BatchNorm(2)(x.feats, x.feats))
    with pytest.raises(ValueError, match="other sites"):
        BatchNorm(2)(x, residual=replace(x, coords=x.coords.flip(0)))


def test_spconv_keeps_its_rulebooks_through_strided_and_inverse_convolution(spconv):
    x = draw_cloud().to_spconv()
    down = spconv.SparseConv3d(4, 6, 3, 2, 1, indice_key="down")(x)
    normalized = BatchNorm(6)(down, activation="relu")
    assert normalized.indices is down.indices
    assert normalized.indice_dict["down"] is down.indice_dict["down"]

    round_trip = sb.batch_norm_coo(sb.SparseCOO.from_spconv(down), activation="relu").y.to_spconv()
    inverse = spconv.SparseInverseConv3d(6, 2, 3, indice_key="down")
    assert_same(inverse(normalized).indices, x.indices)
    assert_same(inverse(round_trip).features, inverse(normalized).features)
