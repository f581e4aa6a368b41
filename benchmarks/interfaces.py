"""Each public call beside what a user would otherwise write, on cells that nothing was tuned to."""

import os
from collections.abc import Callable
from functools import partial
from math import isclose
from typing import Any

import numpy as np
import torch
from torch.nn.functional import batch_norm as stock_batch_norm

import sparsebn as sb
import sparsebn.torch
from benchmarks.harness import Contender, Race, Trial, fastest, summarize, wanted
from benchmarks.operands import Cell, Operands
from benchmarks.peers import threads
from sparsebn import dense
from sparsebn.coo.casting import as_float64
from sparsebn.coo.conversions.torch import sparse_like

NORMS = [
    *(Cell(100, channels) for channels in (1, 7, 33, 100, 2048)),
    *(Cell(100_000, channels) for channels in (1, 7, 33, 100, 2048)),
    *(Cell(10_000_000, channels) for channels in (1, 7)),
    *(
        Cell(*shape, layout=layout)
        for shape in [(100, 7), (100_000, 33), (10_000_000, 7)]
        for layout in ("slice", "Fortran")
    ),
    *(
        Cell(*shape, dtype)
        for shape in [(100, 7), (100_000, 33)]
        for dtype in ("bfloat16", "float64")
    ),
]
FEW = [Cell(100, 7), Cell(100, 2048), Cell(100_000, 33), Cell(10_000_000, 1)]
WEIGHTS = [Cell(100, 7), Cell(100, 256)]
CONVOLUTIONS = [Cell(100, 7), Cell(100_000, 33)]
LEVEL: dict[str, Any] = {"submanifold": True, "key": "level"}

# Past this NumPy's temporaries take seconds, and it is far from the fastest peer.
_MAX_NUMPY_ELEMENTS = 20_000_000

Call = Callable[[Operands], Any]


def numpy_training(d: Operands) -> Any:
    return (d.x - d.x.mean(0)) * (d.scale / np.sqrt(d.x.var(0) + 1e-5)) + d.bias


def numpy_inference(d: Operands) -> Any:
    return (d.x - d.mean) * (d.scale / np.sqrt(d.variance + 1e-5)) + d.bias


def stock_training(d: Operands) -> Any:
    return stock_batch_norm(d.tensor, *d.running, *d.affine, True)


def stock_inference(d: Operands) -> Any:
    return stock_batch_norm(d.tensor, *d.running, *d.affine)


def coo_step(d: Operands) -> Any:
    return sb.batch_norm_coo_grad(d.cloud, d.y_grad, sb.batch_norm_coo(d.cloud)).x_grad


def layer_step(d: Operands) -> Any:
    d.layer(d.x)
    return d.layer.backward(d.y_grad)


def operator_step(d: Operands) -> Any:
    d.operator.forward(d.x)
    return d.operator.backward(d.y_grad)[0]


def module_step(d: Operands, ours: bool = False) -> Any:
    layer = d.module if ours else d.stock
    return torch.autograd.grad(layer(d.leaf), (d.leaf, layer.weight, layer.bias), d.tensor_grad)[0]


def native_step(d: Operands, library: Any = torch.ops.aten) -> Any:
    x, (weight, bias), running = d.tensor, d.affine, d.running
    _, *saved = library.native_batch_norm(x, weight, bias, *running, True, 0.1, 1e-5)
    arguments = d.tensor_grad, x, weight, *running, *saved, True, 1e-5, [True] * 3
    return library.native_batch_norm_backward(*arguments)[0]


def adept_step(d: Operands) -> Any:
    x, y_grad, x_grad = (a[:, :, None, None] for a in (d.x, d.y_grad, np.empty_like(d.x)))
    _, *saved = dense.batchnorm2d_fwd(x, d.scale, d.bias, d.mean, d.variance, 1e-5, 0.1, True)
    dense.batchnorm2d_bwd(x_grad, y_grad, x, d.scale, *saved, 1e-5)
    return x_grad


def numpy_stack(d: Operands) -> Any:
    shift = np.array([[1], [0], [0], [0]])
    indices = np.concatenate([d.cloud.indices, d.cloud.indices + shift], axis=1)
    return np.concatenate([d.x, d.x]), indices


def numpy_from_dense(d: Operands) -> Any:
    sites = d.grid.any(axis=-1).nonzero()
    return d.grid[sites], np.stack(sites)


def scipy_sites(d: Operands) -> Any:
    """SciPy's own way to the occupied sites' rows."""
    matrix = d.scipy_array.reshape(-1, d.cell.channels).tocsr()
    return matrix[np.diff(matrix.indptr).nonzero()[0]].toarray()


def sparse_step(d: Operands, ours: bool = False) -> Any:
    x = d.sparse_leaf
    if ours:
        y = d.module(x)
    else:
        x = x.coalesce()
        y = sparse_like(x, d.stock(x.values()))
    return torch.autograd.grad(y.sum(), (d.module if ours else d.stock).bias)[0]


def numpy_save(d: Operands) -> None:
    with d.file.open("wb") as file:
        np.savez(file, indices=d.cloud.indices, values=d.x)
        file.flush()
        os.fsync(file.fileno())


def numpy_load(d: Operands) -> Any:
    with np.load(d.file) as arrays:
        return arrays["values"], arrays["indices"]


def stock_container(d: Operands) -> Any:
    indices, shape = d.sparse_tensor._indices(), d.cloud.shape
    return torch.sparse_coo_tensor(indices, d.tensor, shape, check_invariants=True)._values()


def stock_conversion(d: Operands) -> Any:
    arrays = map(torch.from_numpy, (d.cloud.indices, d.x))
    return torch.sparse_coo_tensor(*arrays, d.cloud.shape, check_invariants=False)._values()


def spconv_container(d: Operands) -> Any:
    from spconv.pytorch import SparseConvTensor

    indices = torch.from_numpy(d.cloud.indices).T.int().contiguous()
    return SparseConvTensor(torch.from_numpy(d.x), indices, d.cloud.shape[1:-1], 1).features


def paddle_container(d: Operands) -> Any:
    import paddle

    return paddle.sparse.sparse_coo_tensor(d.cloud.indices, d.x, d.cloud.shape).values().numpy()


def scipy_entries(d: Operands) -> Any:
    from scipy.sparse import coo_array

    rows, channels = d.x.shape
    coords = *d.cloud.indices.repeat(channels, axis=1), np.tile(np.arange(channels), rows)
    return coo_array((d.x.flatten(), coords), d.cloud.shape).data


def numpy_unstack(d: Operands) -> Any:
    masks = [d.batch.indices[0] == cloud for cloud in range(2)]
    return [(d.batch.values[mask], d.batch.indices[:, mask]) for mask in masks][0]  # noqa: RUF015


def stock_folding(d: Operands) -> Any:
    norm = d.frozen_stock
    vectors = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
    return torch.nn.utils.fuse_conv_bn_weights(d.kernel, None, *vectors)


def numpy_conv(d: Operands) -> Any:
    x, y = d.sites.values, np.zeros_like(d.sites.values)
    for tap, (inputs, outputs) in zip(
        d.weight.reshape(27, *d.weight.shape[3:]), d.pairs, strict=True
    ):
        y[outputs] += x[inputs] @ tap
    return y


def numpy_conv_grad(d: Operands) -> Any:
    x, x_grad, weight_grad = d.sites.values, np.zeros_like(d.sites.values), []
    for tap, (inputs, outputs) in zip(
        d.weight.reshape(27, *d.weight.shape[3:]), d.pairs, strict=True
    ):
        y_grad = x[outputs]
        x_grad[inputs] += y_grad @ tap.T
        weight_grad.append(x[inputs].T @ y_grad)
    return x_grad, np.stack(weight_grad), x.sum(0)


# name: (cells, ours, PyTorch's, NumPy's)
INTERFACES: dict[str, tuple[list[Cell], Call, Call | None, Call | None]] = {
    "batch_norm, training": (
        NORMS,
        lambda d: sb.batch_norm(d.x, d.mean, d.variance, d.scale, d.bias).y,
        stock_training,
        numpy_training,
    ),
    "batch_norm, inference": (
        NORMS,
        lambda d: sb.batch_norm(d.x, d.mean, d.variance, d.scale, d.bias, True).y,
        stock_inference,
        numpy_inference,
    ),
    "batch_norm_coo and its gradient": (NORMS, coo_step, module_step, None),
    "BatchNorm and backward": (FEW, layer_step, module_step, None),
    "Moments.of": (
        NORMS,
        lambda d: sb.Moments.of(d.x).variance,
        lambda d: torch.var_mean(d.tensor, 0, correction=0)[0],
        lambda d: (d.x.var(0, np.float64), d.x.mean(0, np.float64)),
    ),
    "torch.batch_norm, training": (
        FEW,
        lambda d: sparsebn.torch.batch_norm(d.tensor, *d.running, *d.affine, True),
        stock_training,
        None,
    ),
    "torch.BatchNorm, inference": (
        NORMS,
        lambda d: d.frozen_module(d.tensor),
        lambda d: d.frozen_stock(d.tensor),
        None,
    ),
    "torch.BatchNorm and backward": (NORMS, partial(module_step, ours=True), module_step, None),
    "the same on a sparse tensor": (FEW[:3], partial(sparse_step, ours=True), sparse_step, None),
    "native_batch_norm and backward": (FEW, partial(native_step, library=dense), native_step, None),
    "batchnorm2d_fwd and _bwd": (FEW, adept_step, native_step, None),
    "BatchNormOperator and backward": (FEW, operator_step, module_step, None),
    "batch_moments": (
        FEW,
        lambda d: dense.batch_moments(d.x),
        lambda d: (d.tensor.mean(0), d.tensor.square().mean(0)),
        lambda d: (d.x.mean(0), np.square(d.x).mean(0)),
    ),
    "batch_moments_gradient": (
        FEW,
        lambda d: dense.batch_moments_gradient(d.bias, d.scale, d.x),
        lambda d: torch.addcmul(d.affine[1] / len(d.x), d.tensor, d.affine[0] * (2 / len(d.x))),
        lambda d: d.bias / len(d.x) + d.x * (d.scale * (2 / len(d.x))),
    ),
    "SparseCOO": (FEW, lambda d: sb.SparseCOO(d.cloud.indices, d.x), stock_container, None),
    "astype": (
        FEW,
        lambda d: d.cloud.astype(np.float16),
        lambda d: d.sparse_tensor.half()._values(),
        lambda d: d.x.astype(np.float16),
    ),
    "coalesce": (
        FEW,
        lambda d: d.cloud.coalesce(),
        lambda d: d.sparse_tensor.coalesce().values(),
        None,
    ),
    "to_dense": (FEW, lambda d: d.cloud.to_dense(), lambda d: d.sparse_tensor.to_dense(), None),
    "from_dense": (
        FEW,
        lambda d: sb.SparseCOO.from_dense(d.grid),
        None,  # PyTorch's to_sparse takes seconds for a hundred rows.
        numpy_from_dense,
    ),
    "from_scipy": (
        FEW[:3],
        lambda d: sb.SparseCOO.from_scipy(d.scipy_array),
        None,
        scipy_sites,
    ),
    "to_scipy": (FEW[:3], lambda d: d.cloud.to_scipy().data, None, scipy_entries),
    "to_torch": (FEW, lambda d: d.cloud.to_torch()._values(), stock_conversion, None),
    "from_torch": (FEW, lambda d: sb.SparseCOO.from_torch(d.sparse_tensor), stock_container, None),
    "to_spconv": (FEW, lambda d: d.cloud.to_spconv().features, spconv_container, None),
    "to_paddle": (FEW, lambda d: d.cloud.to_paddle().values().numpy(), None, paddle_container),
    "unstack": (FEW, lambda d: sb.unstack(d.batch)[0], None, numpy_unstack),
    "fold_batch_norm": (
        WEIGHTS,
        lambda d: sb.fold_batch_norm(d.kernel, None, d.frozen_stock, out_axis=0),
        stock_folding,
        None,
    ),
    "sparse_conv": (
        CONVOLUTIONS,
        lambda d: sb.sparse_conv(d.sites, d.weight, **LEVEL),
        None,
        numpy_conv,
    ),
    "sparse_conv_grad": (
        CONVOLUTIONS,
        lambda d: sb.sparse_conv_grad(d.sites, d.sites.values, d.weight, **LEVEL),
        None,
        numpy_conv_grad,
    ),
    "stack": (FEW, lambda d: sb.stack([d.cloud, d.cloud]), None, numpy_stack),
    "save": (FEW, lambda d: sb.save(d.file, d.cloud), None, numpy_save),
    "load": (FEW, lambda d: sb.load(d.file), None, numpy_load),
}
CONTENDERS = "sparsebn", "PyTorch", "NumPy"


def trial(contender: str, case: tuple[str, Cell]) -> Trial | None:
    name, cell = case
    call = INTERFACES[name][1:][CONTENDERS.index(contender)]
    too_slow = cell.rows * cell.channels > _MAX_NUMPY_ELEMENTS or cell.dtype == "bfloat16"
    if call is None or (contender == "NumPy" and too_slow):
        return None
    torch.set_num_threads(threads())
    return Trial(partial(call, Operands(cell)), fingerprint)


def fingerprint(result: Any) -> float:
    """The mean size of the first result's first numbers, on which contenders must agree."""
    first = result[0] if isinstance(result, tuple) else result
    values = first.values if isinstance(first, sb.SparseCOO) else first
    return 0.0 if values is None else float(abs(as_float64(values[:1000])).mean())


def main(peers: dict[str, Contender], seed: int, quick: bool) -> None:
    ratios: dict[str, dict[str, float]] = {}
    with Race({name: partial(trial, name) for name in CONTENDERS}) as race:
        for name in list(INTERFACES)[: 1 if quick else None]:
            ratios[name] = {}
            for cell in INTERFACES[name][0][: 1 if quick else None]:
                if not wanted(f"{name} {cell}"):
                    continue
                scores = race.run((name, cell))
                best = fastest(scores, CONTENDERS[1:])
                ours, theirs = scores["sparsebn"], scores[best]
                ratios[name][str(cell)] = ratio = theirs.seconds / ours.seconds
                verdict = "" if isclose(ours.error, theirs.error, rel_tol=0.02) else "; they differ"
                print(
                    f"{name:32} {cell!s:30} {ratio:6.2f}x {ours.seconds * 1e6:9.1f} us"
                    f" | {best:7} {theirs.seconds * 1e6:9.1f} us{verdict}",
                    flush=True,
                )
    print()
    for name, cells in ratios.items():
        summarize(name, cells, 1)
