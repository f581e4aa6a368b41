"""The public calls, with arguments swapped for wrong ones: an answer, or a clear refusal.

A refusal leaves every argument, and so every layer's state, as it was.
"""

import copy
import io
import pickle
import warnings
from functools import partial
from itertools import combinations

import numpy as np
import pytest

import sparsebn as sb
from sparsebn import dense
from sparsebn.testing import reference_batch_norm
from tests.support import draw, draw_cloud, draw_parameters


def wrong_values(finite=False):
    x = draw((6, 4)).astype(np.float32)
    return [
        *(None, "text", -1, 0, 2.5, 10**30, np.nan, True, [], [[]], [1, [2]], {}, object),
        *(x[0, 0], x[0], x[0, :3], x[:0], x[:, :0], x[:5], x.T, x[None], x[:, :, None, None]),
        *(x.astype(dtype) for dtype in (int, bool, complex, object, str)),
        *(() if finite else (np.full_like(x, np.nan), np.full(4, -np.inf))),
        *(draw_cloud(0), draw_cloud(6, seed=1), draw_cloud(6, 3), draw_cloud(6, dtype=int)),
    ]


def calls():
    """name: (function, arguments that work). Methods get their object first."""
    cloud, layer = draw_cloud(6), sb.BatchNorm(4)
    x, g = cloud.values, draw((6, 4), 1).astype(np.float32)
    image, xyz, weight = x[:, :, None, None], draw((6, 3)), draw((3, 3, 3, 4, 4))
    mean, variance, scale, bias = vectors = draw_parameters(4)
    result, operator = sb.batch_norm(x), dense.BatchNormOperator()
    operator.mode = "train"
    operator.forward(x)
    points = sb.read_points(xyz)
    paddle = *vectors, False, 0.9, 1e-5, "NHWC"
    saved = result.saved_mean, result.saved_variance

    def fused(function):
        return lambda *a: function(*a[:-3], activation=a[-3], residual=a[-2], out=a[-1])

    return {
        "SparseCOO": (sb.SparseCOO, cloud.indices, x, cloud.shape),
        "from_coords": (sb.SparseCOO.from_coords, cloud.indices.T, x),
        "from_dense": (sb.SparseCOO.from_dense, x),
        "from_scipy": (sb.SparseCOO.from_scipy, cloud.to_scipy()),
        "with_values": (cloud.with_values, g),
        "astype": (cloud.astype, "float64"),
        "to_dense": (cloud.to_dense, 1 << 20),
        "VoxelGrid": (sb.VoxelGrid, 0.5, (0, 0, 0)),
        "stack": (lambda *clouds: sb.stack(clouds), cloud, cloud),
        "batch_norm": (fused(sb.batch_norm), x, *paddle, None, g, g.copy()),
        "batch_norm_coo": (fused(sb.batch_norm_coo), cloud, *paddle, None, g, g.copy()),
        "batch_norm_grad": (sb.batch_norm_grad, x, g, result),
        "batch_norm_coo_grad": (sb.batch_norm_coo_grad, cloud, g, sb.batch_norm_coo(cloud)),
        "statistics_dtype": (sb.statistics_dtype, "float16"),
        "BatchNorm": (sb.BatchNorm, 4, 0.9, 1e-5),
        "BatchNorm.call": (lambda f, x, r, out: f(x, r, out=out), layer, cloud, g, g.copy()),
        "BatchNorm.backward": (lambda f, g: (f(x), f.backward(g)), sb.BatchNorm(4).eval(), g),
        "BatchNorm.fit": (lambda f, *clouds: f.fit(clouds), layer, x, cloud),
        "BatchNorm.load_state_dict": (sb.BatchNorm.load_state_dict, layer, layer.state_dict()),
        "BatchNorm.state": (
            lambda f, *state: f.load_state_dict(dict(zip(f.state_dict(), state, strict=True))),
            *(layer, scale, bias, mean, variance),
        ),
        "Moments": (lambda a, b, order: sb.Moments.of(a) + sb.Moments.of(b, order), x, g, "NC"),
        "PointCloud": (sb.PointCloud, points.fields),
        "features": (points.features, ["z"]),
        "read_points": (sb.read_points, xyz),
        "simulate_scan": (sb.simulate_scan, 0),
        "voxelize": (lambda *a: sb.voxelize(*a[:3], origin=a[3]), xyz, x, 0.5, (-50, -50, -50)),
        "KernelMap": (sb.KernelMap.of, cloud, 3, 2, 1, 1),
        "sparse_conv": (sb.sparse_conv, cloud, weight, bias, 1, 1, 1, True),
        "sparse_conv_grad": (sb.sparse_conv_grad, cloud, g, weight, 1, 1, 1, True),
        "fold_batch_norm": (sb.fold_batch_norm, weight, bias, sb.BatchNorm(4).eval()),
        "native_batch_norm": (
            dense.native_batch_norm,
            *(x, scale, bias, mean, variance, True, 0.1, 1e-5),
        ),
        "native_batch_norm_backward": (
            dense.native_batch_norm_backward,
            *(g, x, scale, mean, variance, *saved, True, 1e-5, [True] * 3),
        ),
        "batchnorm2d_fwd": (dense.batchnorm2d_fwd, image, scale, bias, *vectors[:2], 0, 0.1, True),
        "batchnorm2d_bwd": (dense.batchnorm2d_bwd, -image, 2 * image, image, scale, *saved, 1e-5),
        "batch_moments": (dense.batch_moments, x, "NCHW"),
        "batch_moments_gradient": (dense.batch_moments_gradient, mean, scale, x, "NCHW"),
        "BatchNormConfig": (dense.BatchNormConfig, 4, 1e-5, 0.1, True, False),
        "from_json": (dense.BatchNormConfig.from_json, "{}"),
        "BatchNormOperator.forward": (dense.BatchNormOperator.forward, operator, x),
        "BatchNormOperator.backward": (
            lambda f, g, *buffers: f.backward(g, *(dense.Accumulate(b, 1) for b in buffers)),
            *(operator, g, g.copy(), scale, bias),
        ),
    }


def tensor_calls():
    torch = pytest.importorskip("torch")
    from sparsebn.torch import BatchNorm, batch_norm, convert

    x, vectors = torch.randn(6, 4), [torch.tensor(vector) for vector in draw_parameters(4)]
    return {
        "torch.batch_norm": (batch_norm, x, *vectors, True, 0.1, 1e-5),
        "torch.BatchNorm": (BatchNorm.__call__, BatchNorm(4), x, -x, "relu"),
        "batch_norm on tensors": (lambda *a: sb.batch_norm(*a[1:], out=a[0]), -x, x, *vectors),
        "convert": (convert, torch.nn.BatchNorm1d(4)),
        "from_torch": (sb.SparseCOO.from_torch, draw_cloud(6).to_torch()),
    }


class Snapshot(pickle.Pickler):
    """Equal for equal contents, which a tensor's own pickle is not."""

    def __init__(self, contents):
        super().__init__(file := io.BytesIO())
        self.dump(contents)
        self.bytes = file.getvalue()

    def persistent_id(self, value):
        return str(value.detach().to_dense().tolist()) if hasattr(value, "detach") else None


def swapped(arguments, wrong, first=0):
    """Fresh arguments with each wrong value or other argument in each place, then some pairs."""
    places, rng = range(first, len(arguments)), np.random.default_rng(0)
    choices = len(wrong) + len(arguments)
    swaps = [{place: choice} for place in places for choice in range(choices)]
    swaps += [
        dict(zip(pair, rng.choice(choices, 2), strict=True)) for pair in combinations(places, 2)
    ]
    for swap in swaps:
        fresh = {
            at: wrong[n] if n < len(wrong) else arguments[n - len(wrong)] for at, n in swap.items()
        }
        yield copy.deepcopy([fresh.get(at, value) for at, value in enumerate(arguments)])


def answer(function, arguments):
    """None for a refusal, which must have changed nothing."""
    before = Snapshot(arguments).bytes
    try:
        with warnings.catch_warnings(action="ignore"):
            return function(*arguments)
    except (ValueError, TypeError, RuntimeError) as error:
        if type(error) is RuntimeError and "Boolean value of Tensor" not in str(error):
            raise
        assert Snapshot(arguments).bytes == before


@pytest.mark.parametrize("name", calls())
def test_arrays(name):
    function, *arguments = calls()[name]
    function(*copy.deepcopy(arguments))
    for given in swapped(arguments, wrong_values(), first=int("." in name)):
        answer(function, given)


@pytest.mark.parametrize("name", ["plot_cloud", "plot_distributions", "save"])
def test_plots_and_files(name, tmp_path):
    ax = pytest.importorskip("matplotlib.figure").Figure().subplots() if "plot" in name else None
    sb.save(path := tmp_path / "saved.npz", cloud := draw_cloud(6), sb.BatchNorm(4))
    saved = path.read_bytes()
    function, *arguments = {
        "plot_cloud": (partial(sb.plot_cloud, ax=ax), cloud, 0),
        "plot_distributions": (partial(sb.plot_distributions, ax=ax), cloud, cloud),
        "save": (lambda *a: sb.save(path, *a) or True, cloud, sb.BatchNorm(4)),
    }[name]
    for given in swapped(arguments, wrong_values()):
        if answer(function, given):
            saved = path.read_bytes()
        assert path.read_bytes() == saved


def test_tensors():
    table, torch = tensor_calls(), pytest.importorskip("torch")
    wrong = wrong_values()
    wrong += [
        torch.tensor(a) for a in wrong if isinstance(a, np.ndarray) and a.dtype.kind in "bifc"
    ]
    wrong.append(torch.eye(6, 4).to_sparse())
    for name, (function, *arguments) in table.items():
        for given in swapped(arguments, wrong, first=int(name == "torch.BatchNorm")):
            answer(function, given)


def test_dask():
    da = pytest.importorskip("dask.array")
    from sparsebn.dask import batch_norm, moments

    x = da.from_array(draw((6, 4)), (3, 4))
    table = [
        (lambda *a: batch_norm(*a[1:], residual=a[0]).y, -x, x, *draw_parameters(4)),
        (moments, x, "NC"),
    ]
    for function, *arguments in table:
        for given in swapped(arguments, wrong_values()):
            answer(lambda *a, lazy=function: lazy(*a).compute(scheduler="sync"), given)


@pytest.mark.parametrize("is_test", [False, True])
def test_whatever_batch_norm_accepts_it_gets_right(is_test):
    def forward(function, x, residual, *vectors, **options):
        return function(x, *vectors, is_test, activation="relu", residual=residual, **options)

    x, residual, out = (draw((6, 4), seed).astype(np.float32) for seed in range(3))
    answers = 0
    for given in swapped([out, x, residual, *draw_parameters(4)], wrong_values(finite=True)):
        _, *inputs = copy.deepcopy(given)
        if result := answer(lambda out, *a: forward(sb.batch_norm, *a, out=out), given):
            assert forward(reference_batch_norm, *inputs).error(result.y) <= 1
            answers += 1
    assert answers > 20
