"""Instance and group norm, against the oracle on one cloud and group at a time."""

import numpy as np
import pytest

import sparsebn as sb
from sparsebn.dtypes import precision_of
from sparsebn.testing import reference_batch_norm
from tests.support import DTYPES, assert_same, draw, draw_parameters, f64


def batch(kind, labels, channels, dtype="float32", spread=3.0):
    labels, rng = np.asarray(labels), np.random.default_rng(0)
    _, cloud = np.unique(labels, return_inverse=True)
    centres = rng.normal(0, spread, (cloud.max(initial=0) + 1, 1))
    values = kind(draw((len(labels), channels)) + centres[cloud], dtype)
    return sb.SparseCOO(np.stack([labels, np.arange(len(labels))]), values)


def check(kind, x, groups, activation=None, epsilon=1e-5):
    """Hold the forward and the backward to batch norm's bounds, in every cloud and group."""
    channels, precision = x.shape[-1], precision_of(x.dtype)
    _, _, scale, bias = draw_parameters(channels)
    scale[0] = 0  # As at the end of a fresh residual block.
    y_grad = kind(draw((x.nnz, channels), 1), precision.name)
    options = {"epsilon": epsilon, "activation": activation}
    vectors = kind(scale, "float64"), kind(bias, "float64")
    if groups is None:
        result = sb.instance_norm_coo(x, *vectors, **options)
        gradients = sb.instance_norm_coo_grad(x, y_grad, result)
    else:
        result = sb.group_norm_coo(x, groups, *vectors, **options)
        gradients = sb.group_norm_coo_grad(x, y_grad, result)
    assert result.y.indices is x.indices
    assert result.y.dtype == gradients.x_grad.dtype == x.dtype

    values, y, g = f64(x.values), f64(result.y.values), f64(y_grad)
    runs = np.split(np.arange(channels), groups or channels)
    labels = f64(x.indices[0])
    blocks = [np.ix_(labels == label, run) for label in np.unique(labels) for run in runs]
    norms = [reference_batch_norm(values[at].reshape(-1, 1), epsilon=epsilon) for at in blocks]
    normalized = np.empty(values.shape, np.longdouble)
    for at, norm in zip(blocks, norms, strict=True):
        normalized[at] = norm.y.reshape(values[at].shape)
    frozen = np.zeros(channels), np.ones(channels), scale, bias, True
    affine = reference_batch_norm(normalized, *frozen, epsilon=0, activation=activation)
    assert affine.error(result.y.values) <= 1

    weighted, *expected = affine.gradients(g * (y > 0) if activation == "relu" else g)
    tolerance = precision_of(precision.statistics).tolerance
    for actual, exact in zip(gradients[1:3], expected, strict=True):
        assert (
            abs(f64(actual) - exact) <= tolerance * (abs(g) * (1 + abs(normalized))).sum(0)
        ).all()
    x_grad = f64(gradients.x_grad.values)
    for at, norm in zip(blocks, norms, strict=True):
        exact = norm.gradients(weighted[at].reshape(-1, 1))[0].ravel()
        bound = precision.tolerance * abs(exact).max() + 2 * precision.largest_zero
        bound += tolerance * norm.invstd[0] * abs(g[at] * scale[at[1]]).max()
        assert abs(x_grad[at].ravel() - exact).max() <= bound
    return result


UNEVEN = np.repeat([0, 2, 3, 7, 9], [300, 1, 2, 41, 900])


@pytest.mark.parametrize("groups", [None, 1, 3])
@pytest.mark.parametrize("shuffled", [False, True])
def test_missing_clouds_and_single_rows_in_any_order(kind, groups, shuffled):
    labels = np.random.default_rng(0).permutation(UNEVEN) if shuffled else UNEVEN
    check(kind, batch(kind, labels, 18), groups, "relu")


@pytest.mark.parametrize("dtype", DTYPES)
def test_dtypes(kind, dtype):
    check(kind, batch(kind, UNEVEN[::-1], 6, dtype), None)


def test_a_smooth_activation(kind):
    check(kind, batch(kind, UNEVEN, 6), 2, "gelu")


@pytest.mark.parametrize("groups", [None, 2])
def test_clouds_far_from_each_other_and_of_any_size(kind, groups):
    check(kind, x := batch(kind, UNEVEN, 4, spread=1e6), groups, "relu")
    x.values[:300] *= 1e28
    x.values[-1] *= 1e4
    check(kind, x, groups, "relu", epsilon=0)


def test_thousands_of_clouds_beside_a_large_one(kind):
    labels = np.concatenate([np.arange(4000) // 2 * 10**9, np.full(70_000, 5)])
    x = batch(kind, labels, 4)
    y = f64(sb.instance_norm_coo(x, epsilon=0).y.values)
    pairs = f64(x.values[:4000]).reshape(-1, 2, 4)
    np.testing.assert_allclose(y[:4000].reshape(-1, 2, 4), np.sign(pairs - pairs[:, ::-1]), 2e-6)
    assert reference_batch_norm(x.values[4000:], epsilon=0).error(y[4000:].astype("f4")) <= 1


def test_a_constant_channel_and_a_single_row_give_the_bias(kind):
    x = batch(kind, [0, 0, 0, 1], 2)
    x.values[:3, 0] = 0.1
    y = sb.instance_norm_coo(x, bias=[0.5, 2], epsilon=0).y.values
    assert_same(y[:, 0], 0.5)
    assert_same(y[3], [0.5, 2])


def test_no_rows(kind):
    x = batch(kind, np.zeros(0, int), 4)
    result = sb.group_norm_coo(x, 2)
    x_grad, scale_grad, bias_grad, _ = sb.group_norm_coo_grad(x, x, result)
    assert result.y.values.shape == x_grad.values.shape == (0, 4)
    assert_same(scale_grad, np.zeros(4))
    assert_same(bias_grad, np.zeros(4))


def test_nan_stays_in_its_cloud_and_group(kind):
    x = batch(kind, [0, 1, 0, 1, 1], 4)
    x.values[1, 3] = np.nan
    with kind.warns("channels 2, 3"):
        y = f64(sb.group_norm_coo(x, 2).y.values)
    assert_same(np.isnan(y), np.outer([0, 1, 0, 1, 1], [0, 0, 1, 1]))


def test_bad_arguments(kind):
    x = batch(kind, [0, 0], 4)
    calls = {
        "groups is 3, but must divide x's 4 channels": lambda: sb.group_norm_coo(x, 3),
        "groups is None": lambda: sb.group_norm_coo(x, None),
        "x must be a SparseCOO": lambda: sb.instance_norm_coo(x.values),
        "scale has shape": lambda: sb.instance_norm_coo(x, [1, 2]),
        "what the forward returned": lambda: sb.instance_norm_coo_grad(x, x, sb.batch_norm_coo(x)),
    }
    for message, call in calls.items():
        with pytest.raises((ValueError, TypeError), match=message):
            call()
