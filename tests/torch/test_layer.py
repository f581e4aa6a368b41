import copy
import inspect
import pickle
import warnings

import numpy as np
import pytest

from sparsebn.testing import reference_batch_norm
from tests.support import assert_close, assert_same, golden

torch = pytest.importorskip("torch")
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.utils.checkpoint import checkpoint

from sparsebn.torch import BatchNorm, BatchNorm2d, BatchNorm3d, SyncBatchNorm, batch_norm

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


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("cls", [BatchNorm2d, BatchNorm3d])
def test_it_stands_in_for_the_image_layers(device, cls, channels_last):
    ours, theirs = (each(5, device=device, dtype=torch.float64) for each in (cls, cls.stock))
    x = torch.randn(3, 5, *[4] * (2 + (cls is BatchNorm3d)), dtype=torch.float64, device=device)
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x
    for training in (True, False):
        outcomes = []
        for layer in (ours, theirs):
            y = layer.train(training)(x.requires_grad_())
            gradients = torch.autograd.grad(y.exp().sum(), [x, *layer.parameters()])
            outcomes.append([y, y.stride(), gradients, layer.state_dict()])
        torch.testing.assert_close(*outcomes, rtol=1e-11, atol=1e-12)
    with pytest.raises(ValueError, match="got 2D input"):
        ours(x.flatten(1))


@pytest.mark.parametrize(
    ("module", "name"),
    [
        (nn.ReLU(inplace=True), "relu"),
        (nn.LeakyReLU(0.2), ("leaky_relu", 0.2)),
        (nn.GELU(), "gelu"),
        (nn.GELU("tanh"), "gelu_tanh"),
        (nn.SiLU(), "silu"),
    ],
    ids=str,
)
def test_an_activation_may_be_a_module(device, module, name):
    layer, x = BatchNorm(3, device=device), torch.randn(40, 3, device=device)
    assert_same(layer(x, activation=module), layer(x, activation=name))
    assert_close(batch_norm(x, None, None, training=True, activation=module), module(layer(x)))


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


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("momentum", [0.1, None])
def test_a_checkpoint_counts_the_batches_that_pytorchs_does(device, reentrant, momentum):
    ours, theirs = (cls(3, momentum=momentum, device=device) for cls in (BatchNorm, nn.BatchNorm1d))
    for x in torch.randn(2, 9, 3, device=device):
        for layer in (ours, theirs):
            checkpoint(layer, x.requires_grad_(), use_reentrant=reentrant).sum().backward()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("rows", [9, 5_000, 300_000])
def test_outputs_are_ordinary_tensors(device, rows):
    x = torch.randn(rows, 4, device=device, requires_grad=True)
    layer = BatchNorm(4, device=device)
    y = layer(x)
    for output in (*torch.autograd.grad(y, x, torch.ones_like(y)), y.detach()):
        before = output.clone()
        assert_same(output.resize_(2 * rows, 4)[:rows], before)
        output.untyped_storage().resize_(0)
        assert output.untyped_storage().nbytes() == 0


@pytest.mark.parametrize("activation", [None, "relu", "gelu"])
def test_a_graph_of_the_gradient_on_no_rows(device, activation):
    layer, x = BatchNorm(3, device=device), torch.ones(0, 3, device=device, requires_grad=True)
    loss = layer(x, activation=activation).sum()
    x_grad, *grads = torch.autograd.grad(loss, [x, *layer.parameters()], create_graph=True)
    assert x_grad.shape == (0, 3)
    assert_same(torch.stack(grads), 0)


@pytest.mark.parametrize("create_graph", [False, True])
def test_no_gradient_passes_a_relu_whose_output_rounded_to_zero(device, create_graph):
    layer = BatchNorm(3, device=device)
    nn.init.constant_(layer.weight, 1e-9)
    y = layer(torch.randn(50, 3, device=device).half(), activation="relu")
    assert_same(y, 0)
    assert_same(torch.autograd.grad(y.sum(), layer.bias, create_graph=create_graph)[0], 0)


@pytest.mark.parametrize("activation", [None, "relu", "silu"])
def test_batched_gradients(device, activation):
    layer, x = BatchNorm(2, device=device), torch.randn(5, 2, device=device)
    jacobians = (
        torch.autograd.functional.jacobian(lambda x: layer(x, x, activation), x, vectorize=batched)
        for batched in (False, True)
    )
    assert_close(*jacobians, 1e-5)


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
        "activation is Tanh": lambda: layer(torch.ones(2, 3, device=device), None, nn.Tanh()),
        "see register_container": lambda: layer(np.ones((2, 3))),
    }
    for message, call in calls.items():
        with pytest.raises((ValueError, TypeError), match=message):
            call()
    assert layer.num_batches_tracked == 0


@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("counter", [5, [5], np.int32(5), 5.0], ids=repr)
def test_every_batch_is_counted_once_on_every_path(device, counter, momentum):
    layer, x = BatchNorm(4, momentum=momentum, device=device), torch.randn(50, 4, device=device)
    layer.num_batches_tracked = torch.tensor(counter, device=device)
    # Regular, strided, empty, beyond float32's sums, and beyond its coefficients.
    batches = [x, x, x[::2], x[:0], x * 1e19, x + 1e31, x]
    for count, batch in enumerate(batches, 6):
        with warnings.catch_warnings(action="ignore"):
            layer(batch)
        assert layer.num_batches_tracked.item() == count
    layer.eval()(x)
    assert layer.num_batches_tracked.item() == 5 + len(batches)


@pytest.mark.parametrize("momentum", [0.1, None])
def test_a_refused_first_batch_leaves_the_statistics_as_they_were(device, momentum):
    layer = BatchNorm(3, momentum=momentum, device=device)
    with pytest.raises(ValueError, match="has shape"):
        layer(torch.ones(2, 3, device=device), torch.ones(5, 3, device=device))
    assert [buffer.tolist() for buffer in layer.buffers()] == [[0] * 3, [1] * 3, 0]


def test_vmap_and_forward_mode():
    ours, theirs = (cls(3, track_running_stats=False) for cls in (BatchNorm, nn.BatchNorm1d))
    x = torch.randn(2, 9, 3)
    assert_close(torch.vmap(ours)(x), torch.vmap(theirs)(x))
    with torch.autograd.forward_ad.dual_level(), torch.no_grad():
        dual = torch.autograd.forward_ad.make_dual(x[0], x[1])
        assert_close(
            *(torch.autograd.forward_ad.unpack_dual(f(dual)).tangent for f in (ours, theirs))
        )
