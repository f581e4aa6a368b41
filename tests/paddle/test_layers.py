import copy

import numpy as np
import pytest

import sparsebn as sb
from sparsebn.testing import reference_batch_norm
from tests.support import assert_close, assert_same, draw, draw_cloud

paddle = pytest.importorskip("paddle")
from paddle.sparse import nn

from sparsebn.paddle import BatchNorm, convert

pytestmark = pytest.mark.filterwarnings("ignore:When training, we now always track")


def leaf(cloud):
    x = cloud.to_paddle()
    x.stop_gradient = False
    return x


def network(key):
    paddle.seed(0)
    first, second = (nn.SubmConv3D(4, 4, 3, key=key, bias_attr=False) for _ in range(2))
    return paddle.nn.Sequential(first, nn.BatchNorm(4), nn.ReLU(), second, nn.BatchNorm(4, 0.5))


@pytest.mark.parametrize("key", [None, "shared"])
def test_a_network_trains_the_same_converted_or_not(key):
    theirs, cloud = network(key), draw_cloud(300).coalesce()
    ours = convert(copy.deepcopy(theirs))
    assert [type(layer) for layer in ours[1::3]] == [BatchNorm] * 2
    outcomes = []
    for model in (ours, theirs):
        optimizer = paddle.optimizer.SGD(0.1, model.parameters())
        for _ in range(3):
            optimizer.clear_grad()
            y = model(x := leaf(cloud)).values()
            (y - paddle.to_tensor(cloud.values)).square().mean().backward()
            optimizer.step()
        outcomes.append([y, x.grad.values(), *model.state_dict().values()])
    assert list(ours.state_dict()) == list(theirs.state_dict())
    for mine, expected in zip(*outcomes, strict=True):
        assert_close(mine.numpy(), expected.numpy(), 1e-4)


def test_the_rulebooks_are_handed_on():
    """A convolution that finds its key takes that rulebook, even one made for another axis."""
    first, second = (nn.SubmConv3D(4, 4, size, key="shared") for size in ((3, 1, 1), (1, 1, 3)))
    hidden = first(leaf(draw_cloud(300).coalesce()))
    ours, theirs = BatchNorm(4)(hidden), nn.BatchNorm(4)(hidden)
    rebuilt = paddle.sparse.sparse_coo_tensor(theirs.indices(), theirs.values(), theirs.shape)
    ours, theirs, rebuilt = (second(y).to_dense().numpy() for y in (ours, theirs, rebuilt))
    assert_close(ours, theirs, 1e-4)
    assert not np.allclose(rebuilt, theirs, atol=0.1)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("rows", [0, 1, 1000])
def test_it_is_exact_far_from_zero(dtype, rows):
    cloud, y_grad = draw_cloud(rows, dtype=dtype), draw((rows, 4), 1).astype(dtype)
    cloud = cloud.with_values(cloud.values + dtype(100 if dtype is np.float16 else 1e6))
    layer, x = BatchNorm(4).to(dtype=np.promote_types(dtype, "float32").name), leaf(cloud)
    y = layer(x)
    paddle.autograd.backward([y], [cloud.with_values(y_grad).to_paddle()])
    exact = reference_batch_norm(cloud.values)
    gradients = x.grad.values(), layer.weight.grad, layer.bias.grad
    assert exact.error(y.values().numpy()) <= 1
    assert exact.gradient_error(y_grad, *(gradient.numpy() for gradient in gradients)) <= 1
    assert_same(x.values().numpy(), cloud.values)
    assert_same(y.indices().numpy(), cloud.indices)


@pytest.mark.parametrize("use_global_stats", [None, False, True])
def test_the_mode_is_followed_on_every_call(use_global_stats):
    cloud, layer = draw_cloud(), BatchNorm(4, 0.75, use_global_stats=use_global_stats)
    running = np.zeros(4), np.ones(4)
    for training in (True, False, True):
        layer.train() if training else layer.eval()
        frozen = not training if use_global_stats is None else use_global_stats
        expected = sb.batch_norm(cloud.values, *running, momentum=0.75, use_global_stats=frozen)
        running = expected.mean_out, expected.variance_out
        with paddle.no_grad():
            y = layer(cloud.to_paddle())
        assert y.stop_gradient
        assert_close(y.values().numpy(), expected.y)
        assert_close([layer._mean.numpy(), layer._variance.numpy()], running)


@pytest.mark.parametrize("options", [{}, {"weight_attr": False}, {"bias_attr": False}], ids=str)
@pytest.mark.parametrize("frozen", ["nothing", "input", "parameters"])
def test_only_what_learns_gets_a_gradient(options, frozen):
    layer, x = BatchNorm(4, **options), leaf(draw_cloud())
    learned = [parameter for parameter in (layer.weight, layer.bias) if parameter is not None]
    for tensor in {"nothing": [], "input": [x], "parameters": learned}[frozen]:
        tensor.stop_gradient = True
    layer(x).values().exp().sum().backward()
    assert all((tensor.grad is None) == tensor.stop_gradient for tensor in (x, *learned))


def test_a_large_tensor_gives_the_bits_of_the_numpy_function():
    cloud = draw_cloud(1400, 128)
    y = BatchNorm(128)(cloud.to_paddle())
    assert_same(y.values().numpy(), sb.batch_norm_coo(cloud).y.values)


def test_an_unsorted_output_that_is_used_twice():
    cloud, y_grad = draw_cloud(), np.float32(draw((50, 4), 1))
    x = leaf(cloud)
    y = BatchNorm(4)(x)
    sum((y.values() * paddle.to_tensor(y_grad / 2)).sum() for _ in range(2)).backward()
    expected = sb.batch_norm_coo_grad(cloud, y_grad, sb.batch_norm_coo(cloud)).x_grad
    assert_close(x.grad.to_dense().numpy(), expected.to_dense(), 1e-5)


def test_wrong_arguments_are_named():
    with pytest.raises(TypeError, match="input must be Paddle's sparse"):
        BatchNorm(4)(paddle.ones([3, 4]))
    with pytest.raises(ValueError, match="but num_features is 3"):
        BatchNorm(3)(draw_cloud().to_paddle())
    with pytest.raises(TypeError, match="model must be"):
        convert(sb.BatchNorm(4))


@pytest.mark.parametrize("cls", [BatchNorm, nn.BatchNorm])
def test_state_goes_to_and_from_the_numpy_layer(cls):
    cloud, layer, back = draw_cloud(), cls(4), sb.BatchNorm(4)
    fitted = sb.BatchNorm(4).fit(cloud)
    assert layer.set_state_dict(fitted.state_dict("float32")) == ([], [])
    layer.eval()
    assert_close(layer(cloud.to_paddle()).values().numpy(), fitted(cloud).values, 1e-5)
    back.load_state_dict({key: tensor.numpy() for key, tensor in layer.state_dict().items()})
    assert_close(back.running_var, fitted.running_var)


def test_from_paddle_does_not_cut_a_gradient():
    hidden = nn.SubmConv3D(4, 4, 3)(leaf(draw_cloud().coalesce()))
    with pytest.raises(ValueError, match="tensor needs a gradient"):
        sb.SparseCOO.from_paddle(hidden)
    with paddle.no_grad():
        assert_same(sb.SparseCOO.from_paddle(hidden).values, hidden.values().numpy())
    assert sb.SparseCOO.from_paddle(hidden.detach()).nnz == 50


def test_it_trains_inside_to_static():
    x = leaf(draw_cloud().coalesce())
    model = convert(paddle.nn.Sequential(nn.BatchNorm(4), nn.ReLU()))
    expected = model(x).values().numpy()
    y = paddle.jit.to_static(model)(x).values()
    y.sum().backward()
    assert_same(y.numpy(), expected)
    assert_same(model[0].bias.grad.numpy(), (expected > 0).sum(axis=0))


def test_a_static_graph_gets_paddles_operator():
    class Network(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm(4)
            self.eval()

        def forward(self, indices, values):
            x = paddle.sparse.sparse_coo_tensor(indices, values, [2, 9, 9, 9, 4])
            return self.norm(x).values()

    cloud = draw_cloud()
    inputs = paddle.to_tensor(cloud.indices), paddle.to_tensor(cloud.values)
    y = paddle.jit.to_static(convert(Network()), full_graph=True)(*inputs)
    assert_close(y.numpy(), Network()(*inputs).numpy(), 1e-5)
