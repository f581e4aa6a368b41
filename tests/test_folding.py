import numpy as np
import pytest

import sparsebn as sb
from tests.support import assert_close, draw, draw_cloud, draw_parameters


@pytest.mark.parametrize("bias", [None, [1.0, -2.0, 3.0]])
@pytest.mark.parametrize("affine", [False, True])
def test_paddles_layout(bias, affine):
    x, weight = draw_cloud(dtype=np.float64), draw((3, 3, 3, 4, 3))
    y = sb.sparse_conv(x, weight, bias)
    layer = sb.BatchNorm(3, affine=affine).fit(y)
    if affine:
        layer.weight[:], layer.bias[:] = draw_parameters(3)[2:]
    folded = sb.sparse_conv(x, *sb.fold_batch_norm(weight, bias, layer))
    assert_close(folded.values, layer(y).values, 1e-12)


@pytest.mark.parametrize(("channels", "out_axis"), [(6, None), (4, 0)])
def test_spconvs_layout_and_pytorchs_layer(channels, out_axis):
    torch, spconv = pytest.importorskip("torch"), pytest.importorskip("spconv.pytorch")
    convolution, layer = spconv.SubMConv3d(4, channels, 3), torch.nn.BatchNorm1d(channels)
    layer(torch.tensor(draw((9, channels))).float())
    weight, bias = sb.fold_batch_norm(
        convolution.weight, convolution.bias, layer.eval(), out_axis=out_axis
    )

    def convolve(weight, bias):
        paddles = weight.detach().movedim(0, -1)
        return sb.sparse_conv(draw_cloud(), paddles, bias.detach(), submanifold=True).values

    expected = layer(torch.tensor(convolve(convolution.weight, convolution.bias)))
    assert (weight.dtype, bias.dtype) == (torch.float32, torch.float32)
    assert_close(convolve(weight, bias), expected, 1e-5)


@pytest.mark.parametrize(("inputs", "groups", "out_axis"), [(4, 1, 1), (6, 1, None), (4, 2, 1)])
def test_a_transposed_convolution(inputs, groups, out_axis):
    torch = pytest.importorskip("torch")
    convolution, layer = (
        torch.nn.ConvTranspose2d(inputs, 4, 3, groups=groups),
        torch.nn.BatchNorm2d(4),
    )
    layer.running_mean, layer.running_var = torch.tensor(np.float32(draw_parameters(4)[:2]))
    folded = sb.fold_batch_norm(*convolution.parameters(), layer.eval(), out_axis=out_axis)
    x = torch.randn(2, inputs, 5, 5)
    y = torch.nn.functional.conv_transpose2d(x, *folded, groups=groups)
    assert_close(y, layer(convolution(x)), 1e-5)


@pytest.mark.parametrize("shape", [(3, 3, 2, 2), (3, 3, 3, 3, 3), (3, 3, 1, 3), (3, 3)])
def test_the_layout_of_a_square_pytorch_weight_is_not_guessed(shape):
    torch = pytest.importorskip("torch")
    with pytest.raises(ValueError, match="out_axis=1 for a transposed"):
        sb.fold_batch_norm(torch.ones(shape), None, torch.nn.BatchNorm2d(3).eval())


@pytest.mark.parametrize(
    ("shape", "layer", "message"),
    [
        ((3, 3, 3, 2, 4), sb.BatchNorm(4), "each batch's own statistics"),
        ((3, 3, 3, 2, 4), sb.BatchNorm(4, activation="relu").eval(), "cannot hold bn's activation"),
        ((3, 3, 3, 2, 5), sb.BatchNorm(4).eval(), "the layer has 4 channels"),
        ((4, 3, 3, 3, 4), sb.BatchNorm(4).eval(), "pass out_axis=0 or -1"),
        ((4, 1, 1, 1, 2), sb.BatchNorm(4).eval(), "whose memory spconv reads as"),
    ],
)
def test_what_would_fold_wrongly_is_refused(shape, layer, message):
    with pytest.raises(ValueError, match=message):
        sb.fold_batch_norm(np.ones(shape), None, layer)
