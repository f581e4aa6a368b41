"""What the command prints and draws."""

import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import sparsebn as sb
from sparsebn.extras import require
from sparsebn.files import replacing

Item = TypeVar("Item")


class Stopwatch:
    def __init__(self) -> None:
        self._seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def __call__(self, step: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._seconds[step] += time.perf_counter() - start

    def __str__(self) -> str:
        steps = ", ".join(f"{step} {1000 * spent:.0f} ms" for step, spent in self._seconds.items())
        return f"{steps} (with loading or compiling the kernels)"


def note(message: str) -> None:
    print(f"note: {message}", file=sys.stderr)


def with_progress(tiles: Sequence[Item], title: str) -> Iterable[Item]:
    if len(tiles) == 1:
        return tiles
    return require("tqdm", "io").tqdm(tiles, title, unit="tile")  # type: ignore[no-any-return]


def print_channels(names: Sequence[str], before: sb.Moments, after: sb.Moments) -> None:
    width = max(map(len, ("channel", *names)))
    print(f"\n{'':{width}}{'before':>34}{'after':>26}")
    print(f"{'channel':{width}}{'mean':>20}{'deviation':>14}{'mean':>14}{'deviation':>12}")
    columns = before.mean, before.variance**0.5, after.mean, after.variance**0.5
    for name, *row in zip(names, *columns, strict=True):
        print("{:{}}{:20.10g}{:14.6g}{:14.1e}{:12.6f}".format(name, width, *row))


def save_plot(path: Path, title: str, before: sb.SparseCOO, after: sb.SparseCOO) -> None:
    figure = require("matplotlib.figure", "plot").Figure((12, 4.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    sb.plot_cloud(after, "z" if "z" in (after.channel_names or ()) else 0, left)
    left.set_title(f"{title}, normalized", parse_math=False)
    sb.plot_distributions(before, after, right)
    with replacing(path, overwrite=True) as file:
        figure.savefig(file, format=path.suffix[1:] or "png")
