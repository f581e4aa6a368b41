"""Beside the real PyTorch, Paddle and ONNX, on data that they get right."""

import warnings

import numpy as np
import pytest

import sparsebn as sb
from sparsebn import dense
from tests.support import assert_close, draw, draw_cloud, draw_parameters


@pytest.mark.parametrize("seed", range(24))
def test_pytorch(seed):
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(2, 9, 2 + seed % 4))
    dtype, tolerance = [(torch.float32, 2e-4), (torch.float64, 1e-11)][seed // 12]
    training, momentum, eps = seed % 3 > 0, rng.uniform(), rng.uniform(1e-5, 1e-2)

    outputs = []
    for library in (dense, torch.ops.aten):
        arrays = draw(shape, seed, 1), draw(shape, 99, 1), *draw_parameters(shape[1], seed)
        x, y_grad, *running, scale, bias = (torch.tensor(a, dtype=dtype) for a in arrays)
        y, *saved = library.native_batch_norm(x, scale, bias, *running, training, momentum, eps)
        gradients = library.native_batch_norm_backward(
            y_grad, x, scale, *running, *saved, training, eps, [True] * 3
        )
        outputs.append([y, *running, *gradients, *saved * training])
    for ours, theirs in zip(*outputs, strict=True):
        assert ours.dtype == theirs.dtype
        assert_close(ours, theirs, tolerance)


@pytest.mark.parametrize("seed", range(12))
def test_paddle(seed):
    paddle = pytest.importorskip("paddle")
    rng = np.random.default_rng(seed)
    dtype, tolerance = [(np.float32, 1e-4), (np.float64, 1e-11)][seed % 2]
    x = draw_cloud(rng.integers(2, 300), rng.integers(1, 40), seed, dtype)
    y_grad = draw(x.values.shape, 99).astype(dtype)
    vectors = [vector.astype(dtype) for vector in draw_parameters(x.shape[-1], seed)]
    settings = seed % 3 == 0, 0.75, 2.0**-10, "NHWC", seed % 5 == 0, False
    result = sb.batch_norm_coo(x, *vectors, *settings)
    gradients = sb.batch_norm_coo_grad(x, y_grad, result)

    sparse = paddle.sparse.sparse_coo_tensor(x.indices, x.values, x.shape, stop_gradient=False)
    tensors = [paddle.to_tensor(v, stop_gradient=n < 2) for n, v in enumerate(vectors)]
    y, mean, variance, *_ = paddle._C_ops.sparse_batch_norm_(sparse, *tensors, *settings)
    x_grad, *grads = paddle.grad([y.values()], [sparse, *tensors[2:]], [paddle.to_tensor(y_grad)])
    ours = result.y.values, *result[1:3], gradients.x_grad.values, *gradients[1:3]
    theirs = y.values(), mean, variance, x_grad.values(), *grads
    for array, tensor in zip(ours, theirs, strict=True):
        assert_close(array, tensor.numpy(), tolerance)


def test_onnx_node_cases():
    onnx = pytest.importorskip("onnx")
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases("BatchNormalization")
    assert len(cases) >= 4
    for case in cases:
        (node,) = case.model.graph.node
        options = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
        is_test = not options.pop("training_mode", 0)
        for (x, scale, bias, mean, variance), expected in case.data_sets:
            result = sb.batch_norm(
                x, mean, variance, scale, bias, is_test, data_layout="NCHW", **options
            )
            for ours, theirs in zip(result, expected, strict=False):
                assert_close(ours, theirs, 1e-5)
