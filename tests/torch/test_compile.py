import copy

import pytest

from tests.support import assert_close, assert_same

torch = pytest.importorskip("torch")
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx

from sparsebn.torch import BatchNorm, convert


class Block(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.first, self.second = BatchNorm(4, **options), BatchNorm(4, **options)

    def forward(self, x):
        return self.second(self.first(x * 2, activation="relu").sin(), x, "relu")


@pytest.mark.parametrize(
    ("backend", "options"),
    [("inductor", {}), ("aot_eager", {"momentum": None}), ("aot_eager", {"affine": False})],
)
def test_one_graph_serves_every_row_count(device, backend, options):
    torch.compiler.reset()
    eager = Block(**options, device=device)
    twin, counter = copy.deepcopy(eager), CompileCounterWithBackend(backend)
    compiled = torch.compile(twin, fullgraph=True, dynamic=True, backend=counter)
    for rows, stance in ((50, "default"), (77, "fail_on_recompile"), (20, "fail_on_recompile")):
        x = torch.randn(rows, 4, device=device, requires_grad=True)
        outcomes = []
        for model, run in ((eager, eager), (twin, compiled)):
            with torch.compiler.set_stance(stance):
                y = run(x)
            gradients = torch.autograd.grad(y.square().sum(), [x, *model.parameters()])
            outcomes.append([y, gradients, model.state_dict()])
        torch.testing.assert_close(*outcomes, rtol=1e-4, atol=1e-4)
    assert "sparsebn.batch_norm" in counter.graphs[-1].code
    assert_close(compiled.eval()(x), eager.eval()(x), 1e-5)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("bare", [False, True])
def test_opcheck(device, training, bare):
    x, residual = (torch.randn(3, 7, device=device).T.requires_grad_() for _ in range(2))
    weight, bias = (torch.randn(3, device=device, requires_grad=True) for _ in range(2))
    running = torch.zeros(3, device=device), torch.ones(3, device=device)
    optional = (None, None, None) if bare else (weight, bias, residual)
    arguments = x, *optional, *running, training, 0.1, 1e-5, None if bare else "relu", 0.0
    outcomes = torch.library.opcheck(torch.ops.sparsebn.batch_norm, arguments)
    assert set(outcomes.values()) == {"SUCCESS"}


def trained_block():
    block = Block()
    block(torch.randn(30, 4))
    return block.eval()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_export_uses_standard_operators(tmp_path, dynamo):
    onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    block, path = trained_block(), tmp_path / "block.onnx"
    shapes = {"dynamic_shapes": [{0: "rows"}]} if dynamo else {"dynamic_axes": {"x": [0]}}
    torch.onnx.export(block, (torch.randn(9, 4),), path, input_names=["x"], dynamo=dynamo, **shapes)
    nodes = onnx.load(path).graph.node
    assert {node.domain for node in nodes} == {""}
    assert [node.op_type for node in nodes].count("BatchNormalization") == 2
    x = torch.randn(33, 4)
    assert_close(onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})[0], block(x), 1e-5)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_onnx_runtime_takes_a_half_model(tmp_path, dynamo):
    onnxruntime, _ = pytest.importorskip("onnxruntime"), pytest.importorskip("onnxscript")
    model = convert(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU())).eval().half()
    model[1].running_var.fill_(90_000)  # More than float16 holds.
    x, path = 300 * torch.randn(9, 4).half(), tmp_path / "half.onnx"
    torch.onnx.export(model, (x,), path, input_names=["x"], dynamo=dynamo)
    assert_close(onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})[0], model(x), 3e-3)


def test_a_converted_sequence_compiles_to_one_fused_operator():
    torch.compiler.reset()
    model = convert(nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.SiLU()))
    counter, x = CompileCounterWithBackend("aot_eager"), torch.randn(2, 3, 5, 5)
    assert_close(torch.compile(model, fullgraph=True, backend=counter)(x), model(x))
    code = counter.graphs[-1].code
    assert "'silu'" in code
    assert "functional.silu" not in code


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_does_not_need_us(strict):
    block, x = trained_block(), torch.randn(9, 4)
    program = torch.export.export(block, (x,), strict=strict)
    assert "ops.sparsebn" not in program.graph_module.code
    assert_close(program.module()(x), block(x), 1e-5)


def test_tracing_records_the_operator_not_its_result():
    block, x = trained_block(), torch.randn(9, 4)
    assert_same(make_fx(block)(torch.randn(9, 4))(x), block(x))
