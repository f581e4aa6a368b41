import numpy as np
import pytest

import sparsebn as sb
from tests.support import assert_close, assert_same, draw, draw_cloud, golden

CASES = golden("paddle_conv")


def sparse(case):
    return sb.SparseCOO(case["indices"], case["x"], case["shape"])


@pytest.mark.parametrize("name", [name for name in CASES if "chain" not in name])
def test_recorded_paddle_cases(name):
    case, tolerance = CASES[name], 1e-5 if name.startswith("f32") else 1e-12
    x = sparse(case)
    options = {"stride": case["stride"], "padding": case["padding"], "submanifold": "subm" in name}
    y = sb.sparse_conv(x, case["weight"], case["bias"], **options)
    assert (y.shape, y.dtype) == (tuple(case["out_shape"]), case["y"].dtype)
    assert_same(
        y.coalesce().indices, case["out_indices"]
    )  # Paddle sorts even a submanifold's rows.
    assert_close(y.coalesce().values, case["y"], tolerance)
    if "dx" in case:
        x_grad, weight_grad, bias_grad = sb.sparse_conv_grad(
            x, case["dy"], case["weight"], **options
        )
        assert_close(x_grad.values, case["dx"], tolerance)
        assert_close(weight_grad, case["dweight"], tolerance)
        assert_close(bias_grad, case["dbias"], tolerance)


def test_recorded_chain_shares_one_map():
    case, shared = CASES["f64/chain"], {"submanifold": True, "key": "shared"}
    x, layer = sparse(case), sb.BatchNorm(3, np.float32(0.9), np.float32(1e-5), activation="relu")
    hidden = layer(sb.sparse_conv(x, case["weight1"], **shared))
    kmap = x.kmaps["shared"]
    y = sb.sparse_conv(hidden, case["weight2"], **shared)
    second = sb.sparse_conv_grad(hidden, case["dy"], case["weight2"], **shared)
    first = sb.sparse_conv_grad(x, layer.backward(second.x_grad), case["weight1"], **shared)
    assert y.kmaps == {"shared": kmap}
    assert y.indices is x.indices
    ours = y.values, first.x_grad.values, first.weight_grad, second.weight_grad, layer.weight_grad
    for array, key in zip(ours, ("y", "dx", "dweight1", "dweight2", "dscale"), strict=True):
        assert_close(array, case[key], 1e-11)


@pytest.mark.parametrize("seed", range(40))
def test_against_dense_conv3d(seed):
    torch = pytest.importorskip("torch")
    rng, submanifold = np.random.default_rng(seed), seed % 2 == 0
    kernel, dilation = rng.integers(1, 5, 3), rng.integers(1, 3, 3)
    stride, padding = (
        np.ones(3, int) if submanifold else rng.integers(1, 4, 3),
        rng.integers(0, 4, 3),
    )
    x = draw_cloud(rng.integers(0, 400), 3, seed, np.float64)
    weight = rng.normal(size=(*kernel, 3, 17))
    y = sb.sparse_conv(x, weight, None, stride, padding, dilation, submanifold)
    y_grad = y.with_values(draw(y.values.shape))
    gradients = sb.sparse_conv_grad(x, y_grad, weight, stride, padding, dilation, submanifold)

    def convolve(dense, weight):
        pad = kernel // 2 * dilation if submanifold else padding
        sizes = (tuple(map(int, size)) for size in (stride, pad, dilation))
        weight = weight.permute(4, 3, 0, 1, 2)
        return torch.conv3d(dense.movedim(-1, 1), weight, None, *sizes).movedim(1, -1)

    leaves = [torch.tensor(array, requires_grad=True) for array in (x.to_dense(), weight)]
    dense = convolve(*leaves)
    dense[tuple(y.indices)].backward(torch.tensor(y_grad.values))
    assert_close(y.values, dense[tuple(y.indices)], 1e-11)
    assert_close(gradients.x_grad.values, leaves[0].grad[tuple(x.indices)], 1e-11)
    assert_close(gradients.weight_grad, leaves[1].grad, 1e-10)
    if not submanifold:
        reached = convolve(*(leaf.detach().abs() for leaf in leaves))
        assert y.shape == dense.shape
        assert_same(y.indices, reached[..., 0].nonzero().T)


def test_one_axis_and_float16():
    x = sb.SparseCOO([[0, 0, 1], [3, 2, 2]], np.float16([[1], [2048], [5]]), channel_names=["a"])
    y = sb.sparse_conv(x, [[[1]], [[1]], [[1]]], [1], submanifold=True)
    assert (y.dtype, y.values.tolist(), y.channel_names) == (
        np.float16,
        [[2050], [2050], [6]],
        None,
    )


def test_new_rows_get_no_old_maps_and_keep_their_place_in_the_world():
    x = sb.voxelize([[10.5, 0.5, 0.5], [11.5, 1.5, 1.5]], [[1], [2]], 1)
    x.indices_dict["theirs"] = object()
    y = sb.sparse_conv(x, np.ones((2, 2, 2, 1, 1)), stride=2, key="down")
    assert (list(x.kmaps), y.kmaps, y.indices_dict) == (["down"], {}, {})
    assert (y.values.tolist(), y.grid.centres(y.indices).tolist()) == ([[3]], [[11, 1, 1]])


def test_a_cache_hit_is_checked():
    x, weight = draw_cloud(), np.ones((3, 3, 3, 4, 4))
    sb.sparse_conv(x, weight, submanifold=True, key="k")
    for other in ({"weight": weight[:1]}, {"dilation": 2}, {"submanifold": False}):
        with pytest.raises(ValueError, match=r"kmaps\['k'\] was built for Geometry"):
            sb.sparse_conv(x, **{"weight": weight, "submanifold": True, "key": "k"} | other)
    x.indices[:, :2] = x.indices[:, 1::-1].copy()
    for rows in (x, draw_cloud(20, kmaps=x.kmaps)):
        with pytest.raises(ValueError, match="built for other rows"):
            sb.sparse_conv(rows, weight, submanifold=True, key="k")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"weight": np.ones((3, 3, 4, 2))}, "3 kernel sizes, 4 input channels"),
        ({"weight": np.ones((2, 3, 3, 3, 4))}, "3 kernel sizes, 4 input channels"),
        ({"bias": [1, 2, 3]}, r"must be \(2,\)"),
        ({"stride": 0}, "integers of at least 1"),
        ({"padding": (1, 1)}, "1 or 3 integers"),
        ({"stride": 2, "submanifold": True}, "keeps its sites"),
        ({"padding": 10**7}, "too large to index"),
        (
            {"x": sb.SparseCOO(np.zeros((4, 2), int), np.ones((2, 4))), "submanifold": True},
            "coalesce",
        ),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        sb.sparse_conv(**{"x": draw_cloud(), "weight": np.ones((3, 3, 3, 4, 2))} | arguments)


def test_an_absurd_kernel_is_refused():
    with pytest.raises(ValueError, match="too many"):
        sb.KernelMap.of(draw_cloud(), 1001)
