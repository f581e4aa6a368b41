"""Whole models, converted and not, and the Paddle layer beside Paddle's.

Each cell is a training step without the optimizer, or an inference pass. Whether glibc returns
freed tensors to the system varies from process to process, and can double a cell's time. To rule
that out, set MALLOC_MMAP_MAX_=0 and MALLOC_TRIM_THRESHOLD_=8000000000.
"""

import warnings
from collections import defaultdict
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks.harness import Contender, Race, Score, Trial, summarize, wanted
from benchmarks.peers import threads

DENSE = ("PointNet++", "PointNet++, F.relu", "pillars", "pillars, dynamic", "PointNet", "small MLP")
PADDLE_SHAPES = [
    (126000, 16), (136000, 32), (62929, 64), (143042, 64), (100000, 96), (25000, 96),
    (6000, 128), (1500, 256), (400, 256), (100, 16),
]  # fmt: skip


class Cell(NamedTuple):
    subject: Any
    training: bool


def dense_trial(cell: Cell, prepare: str) -> Trial:
    import torch

    import sparsebn.torch
    from benchmarks.encoders import build

    torch.set_num_threads(threads())
    torch.manual_seed(0)
    model, x = build(cell.subject)
    with torch.no_grad():
        expected = model.train(cell.training)(x)
    if prepare == "compile":
        torch.compiler.reset()
    model = {"convert": sparsebn.torch.convert, "compile": torch.compile}.get(prepare, _same)(model)

    def run() -> Any:
        with torch.set_grad_enabled(cell.training):
            y = model(x)
        if cell.training:
            torch.autograd.grad(y.square().mean(), list(model.parameters()))
        return y.detach()

    return Trial(run, lambda y: float((y - expected).abs().max() / expected.abs().max()))


def paddle_trial(cell: Cell, ours: bool) -> Trial:
    import paddle

    import sparsebn as sb
    import sparsebn.paddle

    warnings.filterwarnings("ignore", "When training")
    rows, channels = cell.subject
    values, y_grad = np.random.default_rng(0).standard_normal((2, rows, channels), np.float32)
    indices = np.int32(np.unravel_index(np.arange(rows), (1, 100, 100, 100)))
    cloud = sb.SparseCOO(indices, values)
    x, incoming = cloud.to_paddle(), cloud.with_values(y_grad).to_paddle()
    x.stop_gradient = not cell.training
    layer = (sparsebn.paddle if ours else paddle.sparse.nn).BatchNorm(channels)
    layer.train() if cell.training else layer.eval()
    statistics = np.zeros(channels), np.ones(channels)
    expected = sb.batch_norm(values, *statistics, is_test=not cell.training).y

    def run() -> Any:
        with paddle.set_grad_enabled(cell.training):
            y = layer(x)
        if cell.training:
            paddle.grad([y], [x, layer.weight, layer.bias], [incoming])
        return y

    return Trial(run, lambda y: float(np.abs(y.values().numpy() - expected).max()))


def _same(model: Any) -> Any:
    return model


def race(contenders: dict[str, Contender], subjects: list[Any], title: str, target: float) -> None:
    cells = {
        f"{title} {subject}, {'training' if training else 'inference'}": Cell(subject, training)
        for subject in subjects
        for training in (True, False)
    }
    cells = {label: cell for label, cell in cells.items() if wanted(label)}
    if not cells:
        return
    ratios: dict[str, dict[str, float]] = defaultdict(dict)
    with Race(contenders) as racing:
        for label, cell in cells.items():
            scores: dict[str, Score] = racing.run(cell)
            ours = scores.pop("sparsebn")
            assert ours.error < 1e-2, f"{label} is off by {ours.error}"
            line = f"{label:46} {1e3 * ours.seconds:9.3f} ms"
            for name, score in scores.items():
                mode = "training" if cell.training else "inference"
                ratio = ratios[f"{title}, {mode}, against {name}"][label] = (
                    score.seconds / ours.seconds
                )
                line += f"   {ratio:5.2f}x {name}"
            print(line, flush=True)
    for name, group in ratios.items():
        summarize(name, group, target)


def main(peers: dict[str, Contender], seed: int, quick: bool) -> None:
    dense = {"sparsebn": "convert", "eager": "nothing"}
    if "compile" in peers and not quick:
        dense["compile"] = "compile"
    contenders = {name: partial(dense_trial, prepare=how) for name, how in dense.items()}
    race(contenders, list(DENSE[-1:] if quick else DENSE), "model", 1.5)
    if "Paddle" in peers:
        layers = {"sparsebn": partial(paddle_trial, ours=True)}
        layers["paddle"] = partial(paddle_trial, ours=False)
        race(layers, PADDLE_SHAPES[-1:] if quick else PADDLE_SHAPES, "Paddle", 2)
