"""The samples with which PyTorch tests its own batch norm."""

import copy
from importlib import import_module

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("expecttest")

from sparsebn import dense
from sparsebn.torch import batch_norm, convert

pytestmark = pytest.mark.slow

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
FUNCTIONS = {
    "nn.functional.batch_norm": batch_norm,
    "native_batch_norm": lambda *arguments: dense.native_batch_norm(*arguments)[0],
}


def described(module, database, name):
    with pytest.MonkeyPatch.context() as patch:  # Importing them would freeze PyTorch's flags.
        patch.setattr(torch.backends, "disable_global_flags", lambda: None)
        infos = getattr(import_module(f"torch.testing._internal.{module}"), database)
    return next(info for info in infos if info.name == name)


def samples_of(name, dtype):
    info = described("common_methods_invocations", "op_db", name)
    samples = list(info.sample_inputs("cpu", dtype, requires_grad=True))
    assert len(samples) >= 10
    return info, [((sample.input, *sample.args), sample.kwargs) for sample in samples]


def widened(arguments):
    return [
        each.detach().double().clone().requires_grad_(each.requires_grad)
        if torch.is_tensor(each)
        else each
        for each in arguments
    ]


def with_gradients(y, leaves):
    y_grad = (torch.arange(y.numel()) % 7 - 3.0).view(y.shape).to(y.dtype)
    return [y, *torch.autograd.grad(y, leaves, y_grad, materialize_grads=True)]


def learning(arguments):
    return [each for each in arguments if torch.is_tensor(each) and each.requires_grad]


def assert_rounded(ours, exact, dtype):
    """PyTorch's float64 is the oracle. Sums of rounded terms earn a few units of the largest."""
    for mine, expected in zip(ours, exact, strict=True):
        scale = max([1, *expected.abs().flatten().tolist()])
        margin = max(4 * torch.finfo(dtype).eps, 1e-13) * scale
        torch.testing.assert_close(mine.double(), expected.double(), rtol=0, atol=margin)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions(name, dtype):
    info, samples = samples_of(name, dtype)
    for arguments, options in samples:
        wide = widened(arguments)
        y, exact = FUNCTIONS[name](*arguments, **options), info.op(*wide, **options)
        exact = exact[0] if isinstance(exact, tuple) else exact
        assert y.dtype == dtype
        ours = with_gradients(y, learning(arguments)) + list(filter(torch.is_tensor, arguments))
        theirs = with_gradients(exact, learning(wide)) + list(filter(torch.is_tensor, wide))
        assert_rounded(ours, theirs, dtype)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_batched_forward_mode_and_second_derivatives(name):
    for arguments, options in samples_of(name, torch.float64)[1]:

        def function(*leaves, arguments=arguments, options=options):
            given = iter(leaves)
            fresh = [
                next(given) if learning([each]) else copy.copy(each) for each in widened(arguments)
            ]
            return FUNCTIONS[name](*fresh, **options)

        checks = {"fast_mode": True, "check_batched_grad": True}
        assert torch.autograd.gradcheck(
            function, learning(arguments), check_forward_ad=True, **checks
        )
        assert torch.autograd.gradgradcheck(function, learning(arguments), **checks)


@pytest.mark.parametrize("dtype", DTYPES[2:], ids=str)
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_modules(rank, training, dtype):
    info = described("common_modules", "module_db", f"nn.BatchNorm{rank}d")
    samples = info.module_inputs_func(info, "cpu", dtype, requires_grad=True, training=training)
    assert len(samples) >= 6
    for sample in samples:
        made, (x,) = sample.constructor_input, sample.forward_input.args
        stock = info.module_cls(*made.args, **made.kwargs).train(training)
        ours, outcomes = convert(copy.deepcopy(stock)).to(dtype), []
        for layer, given in ((ours, x), (stock.double(), *widened([x]))):
            results = with_gradients(layer(given), [given, *layer.parameters()])
            outcomes.append([*results, *layer.buffers()])
        assert_rounded(*outcomes, dtype)
        if dtype is torch.float64:
            assert torch.autograd.gradcheck(ours, x, fast_mode=True, check_batched_grad=True)
