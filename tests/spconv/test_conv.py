import copy
import pickle

import pytest

from tests.support import assert_close, assert_same, run_python

torch = pytest.importorskip("torch")
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

import sparsebn.spconv as spconv
from tests.spconv.samples import draw_tensor, gradients, small_unet


def down_and_up(channels=3):
    return spconv.SparseSequential(
        spconv.SubMConv3d(2, channels, (3, 1, 3), indice_key="same"),
        spconv.SparseConv3d(channels, 2, (3, 2, 1), 2, 1, indice_key="down"),
        spconv.SubMConv3d(2, channels, 1),
        spconv.SparseInverseConv3d(channels, 1, (3, 2, 1), "down"),
    ).double()


@pytest.mark.parametrize("channels", [(1, 1), (1, 20), (3, 1), (33, 70)], ids=str)
def test_against_dense_convolution_and_its_transpose(channels):
    x = draw_tensor(300, channels[0])
    down = spconv.SparseConv3d(*channels, 3, 2, 1, indice_key="down").double()
    up = spconv.SparseInverseConv3d(*channels[::-1], 3, "down").double()
    leaves = [x.features.requires_grad_(), *down.parameters(), *up.parameters()]
    coarse = down(x)
    y = up(coarse)
    assert_same(y.indices, x.indices)

    present = coarse.replace_feature(torch.ones(len(coarse.indices), 1)).dense()
    dense = torch.conv3d(x.dense(), down.weight.movedim(-1, 1), down.bias, 2, 1) * present
    dense = torch.conv_transpose3d(dense, up.weight.movedim(-1, 0), up.bias, 2, 1)
    expected = dense.movedim(1, -1)[tuple(x.indices.T)]
    assert_close(y.features, expected, 1e-12)
    both = (torch.autograd.grad(each.sin().sum(), leaves) for each in (y.features, expected))
    for actual, wanted in zip(*both, strict=True):
        assert_close(actual, wanted, 1e-10)


def test_first_and_second_derivatives():
    model, x = down_and_up(), draw_tensor(60, 2)
    names, parameters = zip(*model.named_parameters(), strict=True)

    def function(features, *values):
        state = dict(zip(names, values, strict=True))
        return functional_call(model, state, x.replace_feature(features)).features

    inputs = x.features.requires_grad_(), *parameters
    assert torch.autograd.gradcheck(function, inputs)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_values_and_autocast_round_only_the_result(dtype):
    layer, x = spconv.SubMConv3d(4, 20, 3).to(dtype).float(), draw_tensor(300, dtype=dtype)
    wide = x.replace_feature(x.features.float())
    expected = layer(wide).features
    expected.sum().backward()
    wanted, layer.weight.grad = layer.weight.grad, None
    with torch.autocast("cpu", dtype):
        y = layer(wide).features
    y.sum().backward()
    assert_same(layer.weight.grad, wanted)
    narrow = layer.to(dtype)(x.replace_feature(x.features.requires_grad_())).features
    narrow.sum().backward()
    assert y.dtype == narrow.dtype == x.features.grad.dtype == layer.weight.grad.dtype == dtype
    assert_same(y, expected.to(dtype))
    assert_same(narrow, y)


def test_operands_in_any_memory_layout():
    layer, x = spconv.SubMConv3d(4, 5, 3).double(), draw_tensor(300)
    layer(x).features.sin().sum().backward()
    expected = layer(x).features, layer.weight.grad
    x = spconv.SparseConvTensor(
        x.features.T.contiguous().T, x.indices.long().T.contiguous().T, [9] * 3, 2
    )
    taps_last = layer.weight.detach().contiguous(memory_format=torch.channels_last_3d)
    spread = layer.weight.detach().repeat_interleave(2, -1)[..., ::2]
    for weight in (
        taps_last,
        spread,
        layer.weight.detach().movedim(-1, 0).contiguous().movedim(0, -1),
    ):
        layer.weight = torch.nn.Parameter(weight)
        y = layer(x).features
        y.sin().sum().backward()
        assert_same(y, expected[0])
        assert_close(layer.weight.grad, expected[1], 1e-12)


def checkpointed(model, x):
    return checkpoint(model, x, use_reentrant=False)


@pytest.mark.parametrize(
    "run",
    [
        lambda model, x: model(copy.deepcopy(x)),
        lambda model, x: model(pickle.loads(pickle.dumps(x))),
        checkpointed,
        pytest.param(
            lambda model, x: torch.compile(model, backend="aot_eager")(x), marks=pytest.mark.slow
        ),
    ],
    ids=["deepcopy", "pickle", "checkpoint", "compile"],
)
def test_copies_checkpointing_and_compiling_change_nothing(run):
    model, x = small_unet().double(), draw_tensor(300)
    x = x.replace_feature(x.features)
    x.indice_dict = spconv.SubMConv3d(4, 1, 3, indice_key="level0")(x).indice_dict
    twin = pickle.loads(pickle.dumps(copy.deepcopy(model)))
    outputs = model(x).features, run(twin, x).features
    for y in outputs:
        y.sin().sum().backward()
    assert_close(*outputs, 1e-12)
    assert_close(gradients(twin), gradients(model), 1e-10)


@pytest.mark.parametrize("rows", [0, 1])
def test_hardly_any_rows(rows):
    model = down_and_up()
    y = model(draw_tensor(rows, 2))
    y.features.sum().backward()
    assert y.dense().shape == (2, 1, 9, 9, 9)
    assert bool(gradients(model).any()) == bool(rows)


def test_indices_edited_after_the_forward_do_not_reach_the_backward():
    model, x = down_and_up(), draw_tensor(60, 2)
    model(x).features.sum().backward()
    expected = gradients(model)
    model.zero_grad()
    coarse = model[1](model[0](x))
    y = model[3](model[2](coarse))
    for each in (x, coarse, y):
        each.indices[:, 1:] *= 100
    y.features.sum().backward()
    assert_same(gradients(model), expected)


def test_a_key_is_shared_downstream_but_not_between_branches():
    x = draw_tensor()
    first, second = (spconv.SubMConv3d(4, 4, size, indice_key="key")(x) for size in (3, 5))
    assert x.indice_dict == {}
    again = spconv.SubMConv3d(4, 4, 3, indice_key="key")(first, add_input=second)
    assert again.find_indice_pair("key") is first.indice_dict["key"]


def edited(x, **attributes):
    vars(x).update(attributes)
    return x


def keyed(x):
    return spconv.SubMConv3d(4, 4, 3, indice_key="key")(x)


def coarse(x):
    return spconv.SparseConv3d(4, 4, 2, 2, indice_key="key")(x)


def reordered(x):
    x.indices[:2] = x.indices[:2].flip(0)
    return x


def repeated(x):
    x.indices[5] = x.indices[9]
    return x


def inverse(x, size=2):
    return spconv.SparseInverseConv3d(4, 4, size, "key")(x)


MISTAKES = [
    ("built for Geometry", lambda x: spconv.SubMConv3d(4, 4, 5, indice_key="key")(keyed(x))),
    ("built for Geometry", lambda x: coarse(keyed(x))),
    ("built for other rows", lambda x: keyed(reordered(keyed(x)))),
    ("built for other rows", lambda x: coarse(coarse(x))),
    ("holds no strided map", inverse),
    ("holds no strided map", lambda x: inverse(keyed(x), 3)),
    ("built for a kernel of size", lambda x: inverse(coarse(x), 3)),
    ("leads to other rows", lambda x: inverse(reordered(coarse(x)))),
    ("repeated sites, as in rows 5 and 9", lambda x: keyed(repeated(x))),
    ("repeated sites", lambda x: coarse(repeated(x))),
    ("repeated sites", lambda x: repeated(x).dense()),
    ("indices reach 8 on axis 3", lambda x: keyed(edited(x, spatial_shape=[9, 9, 8]))),
    ("indices reach 1 on axis 0", lambda x: coarse(edited(x, batch_size=1))),
    ("indices reach -1", lambda x: edited(x, indices=x.indices - 1).dense()),
    ("empty axis", lambda x: spconv.SparseConv3d(4, 4, (1, 10, 1))(x)),
    ("features has 3 rows", lambda x: keyed(x.replace_feature(x.features[:3]))),
    ("3 axes and 4 channels", lambda x: spconv.SubMConv2d(4, 4, 3)(x)),
    ("3 axes and 4 channels", lambda x: spconv.SubMConv3d(5, 4, 3)(x)),
    ("on other sites", lambda x: x + draw_tensor(seed=1)),
    (r"convert\(model\)", lambda x: keyed(x.replace_feature(x.features.to("meta")))),
    (r"weight is on meta", lambda x: spconv.SubMConv3d(4, 4, 3).to("meta")(x)),
    ("features must be float16", lambda x: keyed(x.replace_feature(x.features.long()))),
    ("input must be a", lambda x: keyed(x.features)),
    ("indices must be int32", lambda x: keyed(edited(x, indices=x.indices.float()))),
    ("spatial_shape is", lambda x: spconv.SparseConvTensor(x.features, x.indices, [9, 9], 2)),
    ("batch_size is None", lambda x: spconv.SparseConvTensor(x.features, x.indices, [9] * 3, None)),
    ("features must be a torch", lambda x: spconv.SparseConvTensor(None, x.indices, [9] * 3, 2)),
    ("kernel_size is", lambda x: spconv.SubMConv3d(4, 4, (3, 3))),
    ("out_channels is", lambda x: spconv.SubMConv3d(4, 0, 3)),
    ("groups", lambda x: spconv.SubMConv3d(4, 4, 3, groups=2)),
]


@pytest.mark.parametrize(("message", "mistake"), MISTAKES)
def test_mistakes_are_named(message, mistake):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake(draw_tensor())


@pytest.mark.slow
def test_it_needs_no_spconv():
    code = """
        import sys
        sys.modules["spconv"] = None
        from tests.spconv.samples import draw_tensor, small_unet
        print(small_unet().double()(draw_tensor(300)))
    """
    assert run_python(code) == "SparseConvTensor[shape=torch.Size([300, 3])]"


def test_pytorch_can_still_free_every_tensor():
    """Sharded training and offloading do so between steps."""
    layer, x = spconv.SparseConv3d(4, 4, 2, 2).double(), draw_tensor()
    y = layer(x)
    y.features.sum().backward()
    for tensor in (x.features, y.features, layer.weight, layer.weight.grad, layer.bias):
        assert tensor.untyped_storage().resizable()
