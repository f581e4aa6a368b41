"""Every public call, with arguments swapped for wrong ones: an answer, or a clear refusal.

A refusal names an argument, and leaves every argument, and so every layer's state, as it was.
"""

import copy
import inspect
import io
import pickle
import re
import warnings
from functools import partial
from importlib import import_module
from itertools import combinations

import numpy as np
import pytest

import sparsebn as sb
from sparsebn import dense, testing
from tests.support import draw, draw_cloud, draw_parameters

JUNK = ["text", 2.5, [1, [2]], {}, object, None]
"""Wrong in themselves, so that a refusal must name the very argument that they were given as."""

RECORDS = {"BatchNormResult", "Gradients", "dense.Accumulate", "Moments", "KernelMap"}
RECORDS |= {"testing.PromotionCase", "testing.Reference", "testing.Registration"}
RECORDS |= {"spconv.ConvAlgo", "spconv.Identity", "spconv.SparseModule"}
"""Their constructors only hold what they are given."""


def wrong_values(finite=False):
    x = draw((6, 4)).astype(np.float32)
    return [
        *(*JUNK, -1, 0, 10**30, np.nan, True, [], [[]]),
        *(x[0, 0], x[0], x[0, :3], x[:0], x[:, :0], x[:5], x.T, x[None], x[:, :, None, None]),
        *(x.astype(dtype) for dtype in (int, bool, complex, object, str)),
        *(() if finite else (np.full_like(x, np.nan), np.full(4, -np.inf))),
        *(draw_cloud(0), draw_cloud(6, seed=1), draw_cloud(6, 3), draw_cloud(6, dtype=int)),
    ]


def call(function, *arguments, **keywords):
    """The function, and arguments that work, by name. The defaults are tried too."""
    bound = inspect.signature(function).bind(*arguments, **keywords)
    bound.apply_defaults()
    kinds = {name: p.kind for name, p in bound.signature.parameters.items()}
    named = {k: v for k, v in bound.arguments.items() if "VAR" not in kinds[k].name}
    return function, named


def promotion_kit(dtypes=("float32",)):
    """What the function under test does wrong is the kit's finding, not a refusal."""
    testing.assert_dtype_promotion(sb.batch_norm, dtypes)


def numpy_calls():
    cloud, layer = draw_cloud(6), sb.BatchNorm(4)
    x, g = cloud.values, draw((6, 4), 1).astype(np.float32)
    image, xyz, weight = x[:, :, None, None], draw((6, 3)), draw((3, 3, 3, 4, 4))
    mean, variance, scale, bias = vectors = draw_parameters(4)
    result, operator, called = sb.batch_norm(x), dense.BatchNormOperator(), sb.BatchNorm(4)
    operator.mode = "train"
    operator.forward(x)
    called(x)
    points, scaler = sb.read_points(xyz), sb.Scaler().fit(x)
    saved, exact = result[3:5], testing.reference_batch_norm(x)
    level = {"submanifold": True}

    def accumulate(self, y_grad, x_grad, gamma_grad, beta_grad):
        return self.backward(
            y_grad, *(dense.Accumulate(b, 1) for b in (x_grad, gamma_grad, beta_grad))
        )

    def load_state(self, weight, bias, _mean, _variance):
        self.load_state_dict(
            {"weight": weight, "bias": bias, "_mean": _mean, "_variance": _variance}
        )

    return {
        "SparseCOO": call(sb.SparseCOO, cloud.indices, x, cloud.shape),
        "SparseCOO.from_coords": call(sb.SparseCOO.from_coords, cloud.indices.T, x),
        "SparseCOO.from_dense": call(sb.SparseCOO.from_dense, x),
        "SparseCOO.from_scipy": call(sb.SparseCOO.from_scipy, cloud.to_scipy()),
        "SparseCOO.with_values": call(sb.SparseCOO.with_values, cloud, g),
        "SparseCOO.astype": call(sb.SparseCOO.astype, cloud, "float64"),
        "SparseCOO.to_dense": call(sb.SparseCOO.to_dense, cloud, 1 << 20),
        "VoxelGrid": call(sb.VoxelGrid, 0.5),
        "VoxelGrid.centres": call(sb.VoxelGrid.centres, sb.VoxelGrid(0.5), cloud.indices),
        "stack": call(sb.stack, [cloud, cloud]),
        "unstack": call(sb.unstack, cloud),
        "batch_norm": call(sb.batch_norm, x, *vectors, residual=g, out=g.copy()),
        "batch_norm_coo": call(sb.batch_norm_coo, cloud, *vectors, residual=g, out=g.copy()),
        "batch_norm_grad": call(sb.batch_norm_grad, x, g, result),
        "batch_norm_coo_grad": call(sb.batch_norm_coo_grad, cloud, g, sb.batch_norm_coo(cloud)),
        "instance_norm_coo": call(sb.instance_norm_coo, cloud, scale, bias),
        "group_norm_coo": call(sb.group_norm_coo, cloud, 2, scale, bias),
        "instance_norm_coo_grad": call(
            sb.instance_norm_coo_grad, cloud, g, sb.instance_norm_coo(cloud)
        ),
        "group_norm_coo_grad": call(sb.group_norm_coo_grad, cloud, g, sb.group_norm_coo(cloud, 2)),
        "statistics_dtype": call(sb.statistics_dtype, "float16"),
        "BatchNorm": call(sb.BatchNorm, 4),
        "BatchNorm.call": call(sb.BatchNorm.__call__, layer, cloud, g, out=g.copy()),
        "BatchNorm.train": call(sb.BatchNorm.train, layer),
        "BatchNorm.backward": call(called.backward, g),
        "BatchNorm.fit": call(sb.BatchNorm.fit, layer, [x, cloud]),
        "BatchNorm.state_dict": call(sb.BatchNorm.state_dict, layer),
        "BatchNorm.load_state_dict": call(sb.BatchNorm.load_state_dict, layer, layer.state_dict()),
        "BatchNorm.state": call(load_state, layer, scale, bias, mean, variance),
        "Moments.of": call(sb.Moments.of, x),
        "Moments.over": call(sb.Moments.over, [x, g]),
        "Scaler": call(
            lambda features=None, by=None, shared=(), dtype=None: sb.Scaler(
                features, by=by, shared=shared, dtype=dtype
            ).fit_transform(points)
        ),
        "Scaler.fit": call(lambda self, data: self.fit(data), scaler, x),
        "Scaler.partial_fit": call(lambda self, data: self.partial_fit(data), scaler, x),
        "Scaler.transform": call(sb.Scaler.transform, scaler, x),
        "Scaler.inverse_transform": call(sb.Scaler.inverse_transform, scaler, x),
        "PointCloud": call(sb.PointCloud, points.fields),
        "PointCloud.features": call(sb.PointCloud.features, points, ["z"]),
        "PointCloud.getitem": call(sb.PointCloud.__getitem__, points, "z"),
        "PointCloud.with_fields": call(
            lambda self, label: self.with_fields(label=label), points, x[:, 0]
        ),
        "PointCloud.voxelize": call(sb.PointCloud.voxelize, points, 0.5),
        "read_points": call(sb.read_points, xyz),
        "simulate_scan": call(lambda seed: sb.simulate_scan(seed), 0),
        "voxelize": call(sb.voxelize, xyz, x, 0.5, origin=(-50, -50, -50)),
        "KernelMap.of": call(sb.KernelMap.of, cloud, 3, 2, 1, 1),
        "sparse_conv": call(sb.sparse_conv, cloud, weight, bias, **level),
        "sparse_conv_grad": call(sb.sparse_conv_grad, cloud, g, weight[:1, :1, :1]),
        "fold_batch_norm": call(
            sb.fold_batch_norm, weight, bias, sb.BatchNorm(4).eval(), out_axis=-1
        ),
        "dense.native_batch_norm": call(
            dense.native_batch_norm, x, scale, bias, mean, variance, True, 0.1, 1e-5
        ),
        "dense.native_batch_norm_backward": call(
            dense.native_batch_norm_backward, g, x, scale, mean, variance, *saved, True, 1e-5
        ),
        "dense.batchnorm2d_fwd": call(
            dense.batchnorm2d_fwd, image, scale, bias, mean, variance, 0, 0.1, True
        ),
        "dense.batchnorm2d_bwd": call(
            dense.batchnorm2d_bwd, -image, 2 * image, image, scale, *saved, 1e-5
        ),
        "dense.batch_moments": call(dense.batch_moments, x),
        "dense.batch_moments_gradient": call(dense.batch_moments_gradient, mean, scale, x),
        "dense.BatchNormConfig": call(dense.BatchNormConfig),
        "dense.BatchNormConfig.from_json": call(dense.BatchNormConfig.from_json, "{}"),
        "dense.BatchNormOperator": call(dense.BatchNormOperator),
        "dense.BatchNormOperator.forward": call(dense.BatchNormOperator.forward, operator, x),
        "dense.BatchNormOperator.backward": call(accumulate, operator, g, g.copy(), scale, bias),
        "testing.reference_batch_norm": call(testing.reference_batch_norm, x, *vectors, True),
        "testing.Reference.error": call(exact.error, x),
        "testing.Reference.gradients": call(exact.gradients, g),
        "testing.registration": call(testing.registration, "float16"),
        "testing.paddle_registration": call(testing.paddle_registration, "cpu", "float32"),
        "testing.promotion_cases": call(testing.promotion_cases, ["float32"]),
        "testing.assert_dtype_promotion": call(promotion_kit),
    }


def file_calls():
    """In the working directory."""
    figure = pytest.importorskip("matplotlib.figure").Figure
    cloud, points = draw_cloud(6), sb.read_points(draw((6, 3)))
    sb.save("layer.npz", cloud, sb.BatchNorm(4))
    sb.save("scaler.npz", sb.Scaler().fit(cloud))
    np.savetxt("points.txt", points.xyz)
    return {
        "save": call(sb.save, "saved.npz", cloud, sb.BatchNorm(4)),
        "load": call(sb.load, "layer.npz"),
        "load_layer": call(sb.load_layer, "layer.npz"),
        "load_scaler": call(sb.load_scaler, "scaler.npz"),
        "read_points.file": call(sb.read_points, "points.txt"),
        "write_points": call(sb.write_points, "points.ply", points, overwrite=True),
        "plot_cloud": call(
            lambda x, channel: sb.plot_cloud(x, channel, figure().subplots()), cloud, 0
        ),
        "plot_distributions": call(
            lambda before, after: sb.plot_distributions(before, after, figure().subplots()),
            cloud,
            cloud,
        ),
    }


def torch_calls():
    torch = pytest.importorskip("torch")
    ours, spconv = import_module("sparsebn.torch"), import_module("sparsebn.spconv")
    x, vectors = torch.randn(6, 4), [torch.tensor(vector) for vector in draw_parameters(4)]
    batch, cloud = torch.arange(6) // 2, draw_cloud(6)
    sites = torch.tensor(cloud.indices.T).int()
    tensor, model = spconv.SparseConvTensor(x, sites, [9] * 3, 2), torch.nn.BatchNorm1d(4)

    def norm(cls, *inner):
        def build_and_run(num_features=4, eps=1e-5, momentum=0.1):
            return cls(num_features, eps, momentum)(x.reshape(6, 4, *inner))

        return call(build_and_run)

    def convolution(cls):
        def build(in_channels=4, out_channels=4, kernel_size=3, indice_key="a", bias=True):
            return cls(in_channels, out_channels, kernel_size, indice_key=indice_key, bias=bias)

        return call(build)

    kinds = [
        f"{kind}{rank}d"
        for kind in ("SubMConv", "SparseConv", "SparseInverseConv")
        for rank in (2, 3)
    ]
    return {
        "batch_norm.tensors": call(sb.batch_norm, x, *vectors, out=-x),
        "SparseCOO.from_torch": call(sb.SparseCOO.from_torch, cloud.to_torch()),
        "SparseCOO.from_spconv": call(sb.SparseCOO.from_spconv, tensor),
        "torch.batch_norm": call(ours.batch_norm, x, *vectors, True),
        "torch.BatchNorm": norm(ours.BatchNorm),
        "torch.BatchNorm2d": norm(ours.BatchNorm2d, 1, 1),
        "torch.BatchNorm3d": norm(ours.BatchNorm3d, 1, 1, 1),
        "torch.SyncBatchNorm": norm(ours.SyncBatchNorm),
        "torch.BatchNorm.forward": call(ours.BatchNorm.forward, ours.BatchNorm(4), x, -x, "relu"),
        "torch.InstanceNorm": call(ours.InstanceNorm, 4),
        "torch.GroupNorm": call(ours.GroupNorm, 2, 4),
        "torch.GroupNorm.forward": call(ours.GroupNorm.forward, ours.GroupNorm(2, 4), x, batch),
        "torch.convert": call(ours.convert, model),
        "torch.revert": call(ours.revert, model),
        "torch.fold": call(ours.fold, model),
        "torch.register_container": call(partial(ours.register_container, Snapshot), len, max),
        **{f"spconv.{kind}": convolution(getattr(spconv, kind)) for kind in kinds},
        "spconv.SparseConv3d.strides": call(
            lambda stride=2, padding=1, dilation=1: spconv.SparseConv3d(
                4, 4, 3, stride, padding, dilation
            )
        ),
        "spconv.SparseConv3d.forward": call(spconv.SparseConv3d(4, 4, 3).forward, tensor),
        "spconv.SparseConvTensor": call(
            lambda features, indices, spatial_shape, batch_size: spconv.SparseConvTensor(
                features, indices, spatial_shape, batch_size
            ).dense(),
            *(x, sites, [9] * 3, 2),
        ),
        "spconv.SparseConvTensor.replace_feature": call(tensor.replace_feature, x),
        "spconv.SparseSequential": call(lambda module: spconv.SparseSequential(module), model),
        "spconv.ToDense": call(spconv.ToDense().forward, tensor),
    }


def paddle_calls():
    paddle = pytest.importorskip("paddle")
    ours, x = import_module("sparsebn.paddle"), draw_cloud(6).to_paddle()
    return {
        "SparseCOO.from_paddle": call(
            lambda tensor=None: sb.SparseCOO.from_paddle(x if tensor is None else tensor)
        ),
        "paddle.BatchNorm": call(
            lambda num_features=4, momentum=0.9, epsilon=1e-5, data_format="NDHWC": ours.BatchNorm(
                num_features, momentum, epsilon, data_format=data_format
            )(x)
        ),
        "paddle.BatchNorm.forward": call(
            lambda input=None: ours.BatchNorm(4)(x if input is None else input)
        ),
        "paddle.convert": call(
            lambda model=None: ours.convert(paddle.nn.ReLU() if model is None else model)
        ),
    }


def dask_calls():
    da, ours = pytest.importorskip("dask.array"), import_module("sparsebn.dask")
    x = da.from_array(draw((6, 4)), (3, 4))
    return {
        "dask.batch_norm": call(ours.batch_norm, x, *draw_parameters(4), residual=-x),
        "dask.moments": call(ours.moments, x),
    }


TABLES = [numpy_calls, file_calls, torch_calls, paddle_calls, dask_calls]


class Snapshot(pickle.Pickler):
    """Equal for equal contents, which a tensor's own pickle is not."""

    def __init__(self, contents):
        super().__init__(file := io.BytesIO())
        self.dump(contents)
        self.bytes = file.getvalue()

    def persistent_id(self, value):
        return str(value.detach().to_dense().tolist()) if hasattr(value, "detach") else None


def swapped(arguments, wrong):
    """Each wrong value or other argument in each place, then pairs, with the names to blame."""
    names, rng = [name for name in arguments if name != "self"], np.random.default_rng(0)
    values = [*wrong, *(arguments[name] for name in names)]
    swaps = [{name: n} for name in names for n in range(len(values))]
    swaps += [
        dict(zip(pair, rng.choice(len(values), 2), strict=True)) for pair in combinations(names, 2)
    ]
    for swap in swaps:
        given = copy.deepcopy(arguments | {name: values[n] for name, n in swap.items()})
        yield given, list(swap) if max(swap.values()) < len(JUNK) else names


def answer(function, arguments):
    """The result or the refusal, which must have changed nothing."""
    before = Snapshot(arguments).bytes
    try:
        with warnings.catch_warnings(action="ignore"):
            result = function(**arguments)
            lazy = result[0] if isinstance(result, sb.BatchNormResult) else result
            return lazy.compute(scheduler="sync") if hasattr(lazy, "dask") else result
    except (ValueError, TypeError, KeyError, FileNotFoundError) as error:
        assert Snapshot(arguments).bytes == before
        return error


def vague_refusals(function, arguments, wrong):
    function(**copy.deepcopy(arguments))
    for given, names in swapped(arguments, wrong):
        try:
            error = answer(function, given)
        except Exception as crash:
            error, names = crash, ["a ValueError or a TypeError"]
        # A file's or a field's name stands for the argument that gave it.
        words = [
            *names,
            *(given[n] for n in ("path", "source", "key") if isinstance(given.get(n), str)),
        ]
        if isinstance(error, Exception) and not re.search(rf"\b({'|'.join(words)})\b", str(error)):
            yield f"{'/'.join(names[:3])}: {error!r:.110}"


@pytest.mark.parametrize("table", TABLES)
def test_a_refusal_names_the_argument(table, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    calls, wrong = table(), wrong_values()
    if table is torch_calls:
        torch = import_module("torch")
        arrays = (a for a in wrong if isinstance(a, np.ndarray) and a.dtype.kind in "bifc")
        wrong += [*map(torch.tensor, arrays), torch.eye(6, 4).to_sparse()]
    vague = {f"{name}: {text}" for name in calls for text in vague_refusals(*calls[name], wrong)}
    assert not vague, "\n".join(sorted(vague))


def test_every_public_name_is_tried(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tried = RECORDS.union(*(table() for table in TABLES))
    for package in ("", "torch.", "spconv.", "paddle.", "dense.", "dask.", "testing."):
        module = import_module(f"sparsebn.{package}".rstrip("."))
        public = {package + name for name in module.__all__ if callable(getattr(module, name))}
        assert public <= tried


@pytest.mark.parametrize("is_test", [False, True])
def test_whatever_batch_norm_accepts_it_gets_right(is_test):
    x, residual, out = (draw((6, 4), seed).astype(np.float32) for seed in range(3))
    vectors = dict(zip(("mean", "variance", "scale", "bias"), draw_parameters(4), strict=True))
    options, answers = {"is_test": is_test, "activation": "relu"}, 0
    arguments = {"x": x, "residual": residual, "out": out, **vectors}
    for given, _ in swapped(arguments, wrong_values(finite=True)):
        inputs = {name: value for name, value in copy.deepcopy(given).items() if name != "out"}
        if not isinstance(result := answer(sb.batch_norm, given | options), Exception):
            assert testing.reference_batch_norm(**inputs, **options).error(result.y) <= 1
            answers += 1
    assert answers > 20
