"""What a user would otherwise call: PyTorch three ways, Paddle and ONNX Runtime."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.cases import Case, as_tensor, checker, data_for
from benchmarks.harness import Contender, Trial


def threads() -> int:
    import numba

    return int(os.environ.get("OMP_NUM_THREADS", numba.config.NUMBA_NUM_THREADS))


def activation_function(name: str | None) -> Callable[[Any], Any]:
    import torch

    if name == "relu":
        return torch.relu_
    return (lambda y: y) if name is None else getattr(torch.nn.functional, name)


def eager(case: Case) -> Trial:
    return _torch_trial(case)


def compiled(case: Case) -> Trial:
    import torch

    torch.compiler.reset()
    return _torch_trial(case, wrap=lambda function: torch.compile(function, dynamic=False))


def onednn(case: Case) -> Trial | None:
    import torch

    supported = {
        "float32": True,
        "float16": torch.ops.mkldnn._is_mkldnn_fp16_supported(),
        "bfloat16": torch.ops.mkldnn._is_mkldnn_bf16_supported(),
    }
    if not supported.get(case.dtype) or case.activation not in (None, "relu"):
        return None
    as_image = (*case.shape, 1, 1)[: max(4, len(case.shape))]
    return _torch_trial(
        case,
        enter=lambda tensor: tensor.reshape(as_image).to_mkldnn(),
        leave=lambda tensor: tensor.to_dense().reshape(case.shape),
    )


def _torch_trial(
    case: Case,
    wrap: Callable[[Any], Any] = lambda function: function,
    enter: Callable[[Any], Any] = lambda tensor: tensor,
    leave: Callable[[Any], Any] = lambda tensor: tensor,
) -> Trial:
    import torch

    torch.set_num_threads(threads())
    x, y_grad, mean, variance, scale, bias = map(as_tensor, data_for(case))
    x, y_grad = enter(x), enter(y_grad)
    leaves = [leaf.requires_grad_(case.backward) for leaf in (x, scale, bias)]
    training, activate = case.training, activation_function(case.activation)

    @wrap
    def forward(x: Any, mean: Any, variance: Any, scale: Any, bias: Any) -> Any:
        y = torch.batch_norm(x, scale, bias, mean, variance, training, 0.1, 1e-5, False)
        return activate(y)

    def run() -> tuple[Any, Any]:
        y = forward(x, mean, variance, scale, bias)
        return y, torch.autograd.grad(y, leaves, y_grad)[0] if case.backward else y

    return Trial(run, checker(case, lambda result: (leave(result[0]), leave(result[1]))))


def paddle_sparse(case: Case) -> Trial | None:
    if case.dtype not in ("float32", "float64") or len(case.shape) > 2:
        return None
    if case.activation not in (None, "relu"):
        return None
    import paddle

    paddle.base.core.set_num_threads(threads())
    values, y_grad, mean, variance, scale, bias = map(paddle.to_tensor, data_for(case))
    indices = paddle.arange(case.shape[0])[None]
    x, y_grad = (paddle.sparse.sparse_coo_tensor(indices, v, case.shape) for v in (values, y_grad))
    for leaf in (x, scale, bias):
        leaf.stop_gradient = not case.backward
    settings = not case.training, 0.9, 1e-5, "NHWC", False, False

    def run() -> tuple[Any, Any]:
        y = paddle._C_ops.sparse_batch_norm_(x, mean, variance, scale, bias, *settings)[0]
        if case.activation:
            y = paddle._C_ops.sparse_relu(y)
        return y, paddle.grad([y], [x, scale, bias], [y_grad])[0] if case.backward else y

    return Trial(run, checker(case, lambda pair: tuple(t.values().numpy() for t in pair)))


def onnx_runtime(case: Case) -> Trial | None:
    if case.training or case.dtype == "bfloat16" or case.channels_last:
        return None
    import onnxruntime
    from onnx import helper, numpy_helper

    x, _, mean, variance, scale, bias = data_for(case)
    vectors = {"scale": scale, "bias": bias, "mean": mean, "variance": variance}
    nodes = [
        helper.make_node("BatchNormalization", ["x", *vectors], ["n" if case.activation else "y"])
    ]
    if case.activation:
        nodes.append(helper.make_node("Relu", ["n"], ["y"]))
    element = helper.np_dtype_to_tensor_dtype(x.dtype)
    ends = ([helper.make_tensor_value_info(name, element, case.shape)] for name in "xy")
    constants = [numpy_helper.from_array(vector, name) for name, vector in vectors.items()]
    graph = helper.make_graph(nodes, "norm", *ends, constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 15)], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads()
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return Trial(lambda: session.run(None, {"x": x}), checker(case, lambda y: (y[0], None)))


def copy(case: Case) -> Trial:
    """The memory limit: a threaded copy between arrays that already exist."""
    import torch

    torch.set_num_threads(threads())
    source = torch.from_numpy(np.ones(case.nbytes // 4, np.float32))
    target = torch.from_numpy(np.ones(case.nbytes // 4, np.float32))
    return Trial(lambda: target.copy_(source))


PEERS: dict[str, Contender] = {
    "eager": eager,
    "compile": compiled,
    "oneDNN": onednn,
    "Paddle": paddle_sparse,
    "ORT": onnx_runtime,
}
