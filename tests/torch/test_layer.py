import copy
import inspect
import pickle

import numpy as np
import pytest

from sparsebn.testing import reference_batch_norm
from tests.support import assert_close, assert_same, golden

torch = pytest.importorskip("torch")
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.utils.checkpoint import checkpoint

from sparsebn.torch import BatchNorm, SyncBatchNorm, batch_norm

OPTIONS = [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}, {"eps": 1e-3}]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("shape", [(30, 5), (4, 5, 21)])
@pytest.mark.parametrize("cls", [BatchNorm, SyncBatchNorm])
def test_it_stands_in_for_batchnorm1d(device, options, shape, cls):
    options = options | {"device": device, "dtype": torch.float64}
    ours, theirs = cls(5, **options), nn.BatchNorm1d(5, **options)
    for training in (True, True, False):
        x, y_grad = torch.randn(2, *shape, dtype=torch.float64, device=device)
        outcomes = []
        for layer in (ours, theirs):
            y = layer.train(training)(x.requires_grad_())
            gradients = torch.autograd.grad(y, [x, *layer.parameters()], y_grad)
            outcomes.append([y, gradients, layer.state_dict()])
        torch.testing.assert_close(*outcomes, rtol=1e-11, atol=1e-12)


def test_its_type_and_attributes():
    ours, theirs = BatchNorm(3, 1e-3, 0.01), nn.BatchNorm1d(3, 1e-3, 0.01)
    assert isinstance(ours, nn.BatchNorm1d)
    assert vars(ours).keys() == vars(theirs).keys()
    assert ours.extra_repr() == theirs.extra_repr()
    assert inspect.signature(BatchNorm) == inspect.signature(nn.BatchNorm1d)


@pytest.mark.parametrize(("name", "momentum"), [("ema", 0.1), ("cumulative", None)])
def test_recorded_steps(device, name, momentum):
    layer = BatchNorm(4, momentum=momentum, device=device)
    for step in ("step0", "step1", "step2", "eval"):
        case = golden("torch_layer")[f"f32/{name}_{step}"]
        y = layer.train(step != "eval")(torch.tensor(case["x"], device=device))
        ours = y, layer.running_mean, layer.running_var, layer.num_batches_tracked
        for array, key in zip(
            ours, ("y", "mean_out", "variance_out", "num_batches_tracked"), strict=True
        ):
            assert_close(array, case[key], 1e-5)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("activation", [None, "relu"])
@pytest.mark.parametrize("with_residual", [False, True])
def test_first_and_second_derivatives(device, training, activation, with_residual):
    shapes = [(4, 2), (2,), (2,), (4, 2)][: 3 + with_residual]
    inputs = [
        torch.randn(s, dtype=torch.float64, device=device, requires_grad=True) for s in shapes
    ]
    mean, variance = torch.rand(2, 2, dtype=torch.float64, device=device) + 0.5

    def forward(x, weight, bias, residual=None):
        fusion = {"residual": residual, "activation": activation}
        return batch_norm(x, mean, variance, weight, bias, training, **fusion)

    assert torch.autograd.gradcheck(forward, inputs)
    assert torch.autograd.gradgradcheck(forward, inputs, fast_mode=True)
    plain, recorded = (
        torch.autograd.grad(forward(*inputs).square().sum(), inputs, create_graph=create_graph)
        for create_graph in (False, True)
    )
    torch.testing.assert_close(plain, recorded)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_a_following_in_place_op(device, dtype):
    x = torch.randn(3000, 16, device=device).to(getattr(torch, dtype)).requires_grad_()
    layer = BatchNorm(16, device=device)
    y = layer(x).relu_()
    y.sum().backward()
    exact = reference_batch_norm(x, activation="relu")
    assert exact.error(y) <= 1
    assert exact.gradient_error(y > 0, x.grad, layer.weight.grad, layer.bias.grad) <= 1


def test_changing_what_backward_reads_is_caught(device):
    x = torch.randn(9, 2, device=device, requires_grad=True)
    y = BatchNorm(2, device=device)(x, residual=x, activation="relu").sub_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrowing_leaves_running_statistics_in_float32(device, dtype):
    layer = BatchNorm(2, device=device)
    layer.running_var.fill_(90_001.5)
    nn.Sequential(layer).to(dtype)
    assert layer.running_var.tolist() == [90_001.5] * 2
    assert BatchNorm(2, dtype=dtype).running_mean.dtype == torch.float32
    y = layer(torch.randn(9, 2, device=device).to(dtype))
    y.sum().backward()
    assert y.dtype == layer.weight.dtype == layer.weight.grad.dtype == dtype
    assert layer.double().running_var.dtype == torch.float64


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_with_a_float32_residual(device, dtype):
    linear, layer = nn.Linear(4, 4, device=device), BatchNorm(4, device=device)
    x = torch.randn(50, 4, device=device, requires_grad=True)
    with torch.autocast(device, dtype):
        hidden = linear(x)
        y = layer(hidden, residual=x, activation="relu")
    y.sum().backward()
    assert (y.dtype, layer.weight.grad.dtype) == (dtype, torch.float32)
    assert reference_batch_norm(hidden, residual=x, activation="relu").error(y) <= 1


@pytest.mark.parametrize("rows", [0, 1])
def test_training_goes_on_when_a_level_shrinks(device, rows):
    layer = BatchNorm(64, device=device)
    x = torch.randn(rows, 64, device=device, requires_grad=True)
    layer(x).sum().backward()
    assert_same(x.grad, np.zeros((rows, 64)))
    assert_same(layer.bias.grad, rows)
    assert_same(layer.running_var, 1)


def test_copies_and_pickles(device):
    layer, x = BatchNorm(3, device=device), torch.randn(9, 3, device=device)
    layer(x)
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert type(twin) is BatchNorm
        assert_same(twin.eval()(x), layer.eval()(x))


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(device, reentrant):
    layer, x = BatchNorm(3, device=device), torch.randn(9, 3, device=device, requires_grad=True)

    def block(x):
        return layer(x, x.sin(), "relu").square()

    (expected,) = torch.autograd.grad(block(x).sum(), x)
    checkpoint(block, x, use_reentrant=reentrant).sum().backward()
    assert_same(x.grad, expected)


def test_the_output_has_the_strides_that_pytorchs_would(device):
    transposed = torch.randn(4, 3, 6, device=device).mT
    for x in (transposed, transposed[0].T.contiguous().T):
        assert BatchNorm(x.shape[1], device=device)(x).is_contiguous()
    image = torch.randn(2, 3, 4, 5, device=device).to(memory_format=torch.channels_last)
    assert SyncBatchNorm(3, device=device)(image).stride() == image.stride()


def test_an_in_place_op_may_follow_a_channels_last_image(device):
    x = torch.randn(2, 4, 5, 3, device=device, requires_grad=True)
    layer = SyncBatchNorm(3, device=device)
    y = layer(x.movedim(-1, 1)).relu_()
    y.sum().backward()
    gradients = x.grad, layer.weight.grad, layer.bias.grad
    exact = reference_batch_norm(x, activation="relu")
    assert exact.gradient_error(y.movedim(1, -1) > 0, *gradients) <= 1


def test_a_pruned_or_parametrized_weight_is_the_one_used(device):
    pruned, parametrized = BatchNorm(2, device=device), BatchNorm(2, device=device)
    prune.custom_from_mask(pruned, "weight", torch.tensor([0, 1], device=device))
    parametrize.register_parametrization(parametrized, "weight", nn.Softmax(0))
    x = torch.randn(9, 2, device=device)
    for layer, scale in [(pruned, [0, 1]), (parametrized, [0.5, 0.5])]:
        assert reference_batch_norm(x, scale=scale).error(layer(x)) <= 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_large_strided_input_gives_the_same_bits_and_is_left_alone(device, dtype):
    wide = torch.randn(9, 5000, device=device).to(dtype)
    for x in (wide.T, wide.T.contiguous()[:, 2:]):
        packed, layer = x.contiguous(), BatchNorm(x.shape[1], device=device)
        assert_same(layer(x), layer(packed))
        assert_same(x, packed)


def test_only_the_input_is_kept_for_backward(device):
    kept = []
    x = torch.randn(100, 4, device=device, requires_grad=True)
    layer = BatchNorm(4, device=device)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.numel()), lambda t: t):
        layer(x, activation="relu")
    assert kept == [400, 4]


def test_a_refused_call_changes_no_state(device):
    layer = BatchNorm(3, device=device)
    calls = {
        "expected 2D or 3D input": lambda: layer(torch.ones(2, 3, 4, 5, device=device)),
        "with 4 channels": lambda: layer(torch.ones(2, 4, device=device)),
        "None, 'relu'": lambda: layer(torch.ones(2, 3, device=device), activation="tanh"),
        "see register_container": lambda: layer(np.ones((2, 3))),
    }
    for message, call in calls.items():
        with pytest.raises((ValueError, TypeError), match=message):
            call()
    assert layer.num_batches_tracked == 0


def test_a_device_without_a_backend_runs_pytorchs_op():
    x = torch.empty(9, 3, device="meta", dtype=torch.float16, requires_grad=True)
    y = BatchNorm(3, device="meta").half()(x, residual=x, activation="relu")
    y.sum().backward()
    assert (y.device.type, y.dtype, x.grad.shape) == ("meta", torch.float16, (9, 3))


def test_vmap_and_forward_mode():
    ours, theirs = (cls(3, track_running_stats=False) for cls in (BatchNorm, nn.BatchNorm1d))
    x = torch.randn(2, 9, 3)
    assert_close(torch.vmap(ours)(x), torch.vmap(theirs)(x))
    with torch.autograd.forward_ad.dual_level(), torch.no_grad():
        dual = torch.autograd.forward_ad.make_dual(x[0], x[1])
        assert_close(
            *(torch.autograd.forward_ad.unpack_dual(f(dual)).tangent for f in (ours, theirs))
        )
