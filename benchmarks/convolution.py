"""Single convolutions: beside spconv's and Paddle's, and as a share of dense GEMM's rate.

"layer" cells build their kernel map in every run. "rate" cells have it already, and count
the products of zeros as if they were made. "block" cells show what moving part of a norm into the
convolution saves in inference, and could in training.
"""

from collections.abc import Callable
from functools import partial
from itertools import product
from timeit import repeat
from typing import Any, NamedTuple

import numpy as np

import sparsebn as sb
from benchmarks import scans
from benchmarks.harness import Contender, Race, Trial, fastest, summarize, wanted
from benchmarks.peers import threads
from benchmarks.report import print_row

_MAX_PADDLE_ROWS = 15_000  # Its map takes seconds at this size, and grows quadratically.
_GEMM_SIDE = 2048


class Layer(NamedTuple):
    scan: str
    voxel_size: float
    channels: int
    stride: int = 1
    """1 is submanifold."""
    mode: str = "forward"
    kernel: int = 3
    rectified: bool = False
    """Whether the features come from a ReLU, so that half of them are zero."""

    def input(self, spconv: Any) -> Any:
        import torch

        from benchmarks.architectures import as_input

        x = as_input(spconv, scans.read(self.scan).voxelize(self.voxel_size))
        torch.manual_seed(0)
        features = torch.randn(len(x.indices), self.channels)
        features = features.relu() if self.rectified else features
        return x.replace_feature(features.requires_grad_(self.mode != "forward"))

    def module(self, spconv: Any) -> Any:
        cls = spconv.SubMConv3d if self.stride == 1 else spconv.SparseConv3d
        sizes = self.channels, self.channels, self.kernel, self.stride, 1
        module = cls(*sizes, bias=False, indice_key="key")
        return module.requires_grad_(self.mode != "forward")


def module_trial(name: str, thread_count: int, layer: Layer, mapped: bool = False) -> Trial:
    from benchmarks.architectures import library

    spconv = library(name, thread_count)
    x, module = layer.input(spconv), layer.module(spconv)
    first = module(x)
    x.indice_dict = first.indice_dict if mapped else {}

    def run() -> Any:
        y = module(x)
        if layer.mode != "forward":
            x.features.grad = module.weight.grad = None
            y.features.backward(first.features.detach())
        return y

    def error(y: Any) -> float:
        weight = module.weight.detach()
        weight = weight.view(1, 1, 1, len(weight), -1) if module.conv1x1 else weight.movedim(0, -1)
        ours, exact = (
            sb.SparseCOO.from_spconv(t.replace_feature(t.features.detach())) for t in (y, x)
        )
        exact = _convolve(exact.astype(np.float64), weight, layer.stride)
        return float(abs(ours.coalesce().values - exact.coalesce().values).max())

    return Trial(run, error)


def _convolve(x: sb.SparseCOO, weight: Any, stride: int) -> sb.SparseCOO:
    return sb.sparse_conv(x, weight, stride=stride, padding=1, submanifold=stride == 1)


def _arrays(layer: Layer) -> tuple[sb.SparseCOO, Any]:
    rng, x = np.random.default_rng(0), scans.read(layer.scan).voxelize(layer.voxel_size)
    weight = rng.normal(0, 0.1, (3, 3, 3, layer.channels, layer.channels)).astype(np.float32)
    return x.with_values(rng.standard_normal((x.nnz, layer.channels), np.float32)), weight


def paddle_trial(layer: Layer) -> Trial | None:
    x, weight = _arrays(layer)
    if x.nnz > _MAX_PADDLE_ROWS or layer.channels != 16 or layer.mode != "forward":
        return None
    import paddle
    from paddle.sparse.nn import functional

    paddle.base.core.set_num_threads(threads())
    function = functional.subm_conv3d if layer.stride == 1 else functional.conv3d
    run = partial(function, x.to_paddle(), paddle.to_tensor(weight), stride=layer.stride, padding=1)
    exact = _convolve(x.astype(np.float64), weight, layer.stride).values
    return Trial(run, lambda y: abs(sb.SparseCOO.from_paddle(y).coalesce().values - exact).max())


def gemm_trial(name: str, _layer: Layer) -> Trial:
    square: Any = np.random.default_rng(0).standard_normal((_GEMM_SIDE, _GEMM_SIDE), np.float32)
    if name == "torch":
        import torch

        square = torch.from_numpy(square)
    return Trial(lambda: square @ square)


def _layers(layers: list[Layer]) -> None:
    rivals = {
        "Paddle": paddle_trial,
        "spconv": partial(module_trial, "spconv", threads()),
        "spconv1": partial(module_trial, "spconv", 1),
    }
    ratios = {}
    with Race({"sparsebn": partial(module_trial, "sparsebn", threads()), **rivals}) as race:
        for layer in layers:
            cell, mode = _label("layer", layer).rsplit(", ", 1)
            ratios[f"{cell}, {mode}"] = print_row(cell, mode, race.run(layer), rivals)
    summarize("a layer with its kernel map", ratios, 1)


def _rates(layers: list[Layer]) -> None:
    dense = {name: partial(gemm_trial, name) for name in ("numpy", "torch")}
    ours = partial(module_trial, "sparsebn", threads(), mapped=True)
    with Race({"sparsebn": ours, **dense}) as race:
        for layer in layers:
            scores, kmap = race.run(layer), sb.KernelMap.of(_arrays(layer)[0], 3, submanifold=True)
            products = sum(len(rows) for rows, _ in kmap.pairs) * layer.channels**2
            rate = (2 if layer.mode == "forward" else 6) * products / scores["sparsebn"].seconds
            best = fastest(scores, dense)
            gemm = 2 * _GEMM_SIDE**3 / scores[best].seconds
            print(
                f"{_label('rate', layer):64} {rate / 1e9:4.0f} GFLOP/s, "
                f"{rate / gemm:4.0%} of {best}'s GEMM at {gemm / 1e9:.0f}",
                flush=True,
            )


def _blocks(layers: list[Layer]) -> None:
    import torch

    from benchmarks.architectures import library
    from sparsebn import core
    from sparsebn.torch import BatchNorm

    spconv = library("sparsebn", threads())
    for layer in layers:
        convolution, norm = layer.module(spconv), BatchNorm(layer.channels)
        x = convolution(layer.input(spconv))
        block = spconv.SparseSequential(convolution, norm, torch.nn.ReLU())
        # The norm is in a sequence of its own, so the convolution cannot take it over.
        apart = spconv.SparseSequential(convolution, spconv.SparseSequential(*list(block)[1:]))
        with torch.no_grad():
            moments = partial(core.measure, x.features, -1)
            training, moments = _interleaved(partial(block, x), moments)
            separate, joined = _interleaved(partial(apart, x), partial(block.eval(), x))
        print(
            f"{_label('block', layer):56} the moments are {moments / training:.1%} of training; "
            f"joining gains {separate / joined - 1:.1%} in inference",
            flush=True,
        )


def _interleaved(*runs: Callable[[], Any]) -> list[float]:
    return list(
        np.median([[min(repeat(run, number=1)) for run in runs] for _ in range(21)], axis=0)
    )


def _label(group: str, layer: Layer) -> str:
    kind = "1x1" if layer.kernel == 1 else "subm" if layer.stride == 1 else "stride 2"
    kind += " after a ReLU" * layer.rectified
    return (
        f"{group}: {layer.scan[:5]} {layer.voxel_size} m, {layer.channels} ch, {kind}, {layer.mode}"
    )


def main(peers: dict[str, Contender], seed: int, quick: bool) -> None:
    scan, modes = scans.available("kitti_000000.bin")[0], ("forward", "both ways")
    widths = 3, 16, 66, 5 + seed % 90
    shapes = [*product((0.2, 5.0), widths), (0.8, 128), (3.0, 256)]
    narrow, wide = (
        [(0.125, 16), (0.125, 32)],
        [(0.2, 64), (0.2, 66), (0.2, 96), (0.8, 128), (1.6, 256)],
    )
    layers = [Layer(scan, *shape, *rest) for shape in shapes for rest in product((1, 2), modes)]
    layers += [Layer(scan, 0.2, width, 1, mode, 1) for width in (3, 66, 128) for mode in modes]
    rates = [
        Layer(scan, *shape, mode=mode, rectified=rectified)
        for rectified, shape, mode in product((False, True), wide, modes)
    ]
    groups = {
        "layer": (_layers, layers),
        "rate": (_rates, rates),
        "block": (_blocks, [Layer(scan, *shape) for shape in narrow + wide]),
    }
    for group, (run, cells) in groups.items():
        if chosen := [layer for layer in cells if wanted(_label(group, layer))]:
            run(chosen[:1] if quick else chosen)
