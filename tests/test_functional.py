import pickle

import numpy as np
import pytest

import sparsebn as sb
from tests.support import assert_close, assert_same, draw_cloud, golden

# Paddle returns x for one row in training.
PADDLE_CASES = [name for name in golden("paddle_op") if not name.endswith("nnz1_train")]


@pytest.mark.parametrize("name", PADDLE_CASES)
def test_recorded_paddle_cases(name):
    case = golden("paddle_op")[name]
    x = sb.SparseCOO(case["indices"], case["x"], case["shape"])
    is_test, *flags = case["flags"]
    momentum, epsilon = np.float32([case["momentum"], case["epsilon"]])  # As Paddle rounds them.
    vectors = (case[key] for key in ("mean", "variance", "scale", "bias"))
    result = sb.batch_norm_coo(x, *vectors, is_test, momentum, epsilon, "NHWC", *flags)
    gradients = sb.batch_norm_coo_grad(x, x.with_values(case["dy"]), result)

    ours = result._asdict() | {"y": result.y.values, "dbias": gradients.bias_grad}
    if not name.endswith("t1g0s1"):  # There Paddle's gradients are not its forward's.
        ours |= {"dx": gradients.x_grad.values, "dscale": gradients.scale_grad}
    for key in ours.keys() & case.keys():
        assert ours[key].dtype == case[key].dtype
        assert_close(ours[key], case[key], 1e-5 if name.startswith("f32") else 1e-12)


def test_metadata_passes_through_by_reference():
    x = draw_cloud(
        kmaps={"a": 1}, indices_dict={"b": 2}, grid=sb.VoxelGrid(2), channel_names=list("wxyz")
    )
    result = sb.batch_norm_coo(x, residual=x)
    gradients = sb.batch_norm_coo_grad(x, x.values, result)
    for y in (result.y, gradients.x_grad, gradients.residual_grad):
        for name in ("indices", "kmaps", "indices_dict", "grid", "channel_names", "shape"):
            assert getattr(y, name) is getattr(x, name)


def test_sparse_operands_must_share_the_sites_and_their_order():
    x = draw_cloud()
    equal = sb.SparseCOO(x.indices.astype(np.int32), x.values)
    result = sb.batch_norm_coo(x, residual=equal)
    assert_same(result.y.values, sb.batch_norm(x.values, residual=x.values).y)
    for other in (draw_cloud(seed=1), draw_cloud(rows=9), x.coalesce()):
        with pytest.raises(ValueError, match="residual is on other sites"):
            sb.batch_norm_coo(x, residual=other)
        with pytest.raises(ValueError, match="y_grad is on other sites"):
            sb.batch_norm_coo_grad(x, other, result)
        with pytest.raises(ValueError, match="result is on other sites"):
            sb.batch_norm_coo_grad(other, other, result)


def test_each_function_names_its_container():
    x = draw_cloud()
    with pytest.raises(TypeError, match="arrays go to batch_norm"):
        sb.batch_norm_coo(x.values)
    with pytest.raises(TypeError, match="SparseCOO, but must be a dense array"):
        sb.batch_norm(x)


def test_a_pickled_result_still_gives_its_gradient():
    x = draw_cloud()
    result = sb.batch_norm_coo(x, activation="relu")
    ours, theirs = (
        sb.batch_norm_coo_grad(x, x, r).x_grad for r in (result, pickle.loads(pickle.dumps(result)))
    )
    assert_same(ours.values, theirs.values)


def test_georeferenced_lidar_in_float32(clouds):
    cloud = sb.read_points(clouds / "autzen_trim.laz")
    x = cloud.features(["x", "y", "z", "intensity", "gps_time"]).astype(np.float32)
    wide = x.astype(np.float64)
    expected = (wide - wide.mean(axis=0)) / np.sqrt(wide.var(axis=0) + 1e-5)
    assert abs(sb.batch_norm(x).y - expected).max() < 2e-6
