"""Kernel map and convolution beside Paddle's and spconv's CPU paths, and a whole U-Net step."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

import sparsebn as sb
from benchmarks import scans
from benchmarks.harness import Contender, Race, Trial, summarize
from benchmarks.peers import threads
from benchmarks.report import print_row

# Paddle's map takes seconds at this size and grows quadratically, so it runs on few cells.
_MAX_PADDLE_ROWS = 15_000


class Layer(NamedTuple):
    scan: str
    channels: int
    stride: int
    """1 is submanifold."""


def inputs(layer: Layer) -> tuple[sb.SparseCOO, Any]:
    rng, x = np.random.default_rng(0), scans.read(layer.scan).voxelize()
    weight = rng.normal(0, 0.1, (3, 3, 3, layer.channels, layer.channels)).astype(np.float32)
    return x.with_values(rng.standard_normal((x.nnz, layer.channels), np.float32)), weight


def convolve(x: sb.SparseCOO, weight: Any, stride: int) -> sb.SparseCOO:
    return sb.sparse_conv(x, weight, stride=stride, padding=1, submanifold=stride == 1)


def trial(layer: Layer, run: Any, as_coo: Any) -> Trial:
    def error(result: Any) -> float:
        x, weight = inputs(layer)
        expected = convolve(x.astype(np.float64), weight, layer.stride)
        return float(abs(as_coo(result).coalesce().values - expected.values).max())

    return Trial(run, error)


def ours(layer: Layer) -> Trial:
    return trial(layer, partial(convolve, *inputs(layer), layer.stride), lambda y: y)


def paddle_conv(layer: Layer) -> Trial | None:
    x, weight = inputs(layer)
    if x.nnz > _MAX_PADDLE_ROWS or layer.channels != 32:
        return None
    import paddle
    from paddle.sparse.nn import functional

    paddle.base.core.set_num_threads(threads())
    function = functional.subm_conv3d if layer.stride == 1 else functional.conv3d
    run = partial(function, x.to_paddle(), paddle.to_tensor(weight), stride=layer.stride, padding=1)
    return trial(layer, run, sb.SparseCOO.from_paddle)


def spconv_conv(layer: Layer, torch_threads: int) -> Trial:
    import spconv.pytorch as spconv
    import torch

    torch.set_num_threads(torch_threads)
    torch.set_grad_enabled(False)
    x, weight = inputs(layer)
    cls = spconv.SubMConv3d if layer.stride == 1 else spconv.SparseConv3d
    module = cls(layer.channels, layer.channels, 3, layer.stride, 1, bias=False)
    module.weight.copy_(torch.from_numpy(weight).movedim(-1, 0))
    return trial(layer, partial(module, x.to_spconv()), sb.SparseCOO.from_spconv)


def unet_step(scan: str, converted: bool) -> Trial:
    import spconv.pytorch as spconv
    import torch

    from benchmarks.unet import UNet, training_step
    from sparsebn.torch import convert

    # On the CPU, spconv is right only on one thread, and its backward asks for a CUDA stream.
    torch.set_num_threads(1)
    spconv.ops.get_current_stream = lambda: 0
    model = convert(UNet(32)).fuse() if converted else UNet(32)
    return Trial(training_step(model, scans.read(scan).voxelize().to_spconv()))


def main(peers: dict[str, Contender], seed: int, quick: bool) -> None:
    names = scans.available("kitti_000000.bin", "nuscenes_lidar_top.pcd.bin", "sample_c.las")
    widths = 4, 32, 128, 5 + seed % 90
    layers = [Layer(name, width, stride) for name in names for width in widths for stride in (1, 2)]
    rivals = {
        "Paddle": paddle_conv,
        "spconv": partial(spconv_conv, torch_threads=threads()),
        "spconv1": partial(spconv_conv, torch_threads=1),
    }
    ratios = {}
    with Race({"sparsebn": ours, **rivals}) as race:
        for layer in layers[:1] if quick else layers:
            cell = f"{layer.scan[:8]}, {layer.channels} channels"
            mode = "submanifold" if layer.stride == 1 else "stride 2"
            ratios[f"{cell}, {mode}"] = print_row(cell, mode, race.run(layer), rivals)
    steps = {
        "sparsebn": partial(unet_step, converted=True),
        "stock": partial(unet_step, converted=False),
    }
    with Race(steps) as race:
        print_row(f"U-Net on {names[0]}", "training step", race.run(names[0]), ["stock"])
    print()
    summarize("kernel map and convolution", ratios, 1)
