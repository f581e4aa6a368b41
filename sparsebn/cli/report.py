"""What the command prints and draws."""

import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO, TypeVar

import sparsebn as sb
from sparsebn.extras import require
from sparsebn.files import replacing

Item = TypeVar("Item")

_INCHES_PER_CHANNEL = 0.7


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


def printable(text: str) -> str:
    """Names come from files: they may hold a terminal's escape codes, or bytes that are no text."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def say(text: str, stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    lines, encoding = "\n".join(map(printable, text.split("\n"))), stream.encoding or "utf-8"
    print(lines.encode(encoding, "backslashreplace").decode(encoding), file=stream)


def note(message: str) -> None:
    say(f"note: {message}", sys.stderr)


def fail(message: str) -> None:
    say(f"sparsebn: {message}", sys.stderr)


def with_progress(tiles: Sequence[Item], title: str) -> Iterable[Item]:
    if len(tiles) == 1:
        return tiles
    return require("tqdm", "io").tqdm(tiles, title, unit="tile")  # type: ignore[no-any-return]


def print_left_out(reasons: Mapping[str, str]) -> None:
    for reason in dict.fromkeys(reasons.values()):
        say(f"left out ({reason}): {', '.join(n for n, why in reasons.items() if why == reason)}")


def print_channels(before: "sb.Scaler", after: "sb.Scaler") -> None:
    names = [printable(str(name)) for name in before.features_]
    width = max(map(len, ("channel", *names)))
    say(f"\n{'':{width}}{'before':>34}{'after':>26}")
    say(f"{'channel':{width}}{'mean':>20}{'deviation':>14}{'mean':>14}{'deviation':>12}")
    columns = before.mean_, before.var_**0.5, after.mean_, after.var_**0.5
    for name, *row in zip(names, *columns, strict=True):
        say("{:{}}{:20.10g}{:14.6g}{:14.1e}{:12.6f}".format(name, width, *row))
    if missing := [
        f"{n:,} in {name}" for name, n in zip(names, before.n_missing_, strict=True) if n
    ]:
        say(f"missing values, which stay missing: {', '.join(missing)}")


def draw(title: str, before: Any, after: Any, features: Sequence[str]) -> Any:
    """A figure of two sparse tensors, or of two clouds."""
    size = 13, max(4.8, _INCHES_PER_CHANNEL * len(features))
    figure = require("matplotlib.figure", "plot").Figure(size, layout="constrained")
    left, right = figure.subplots(1, 2)
    shown = "z" if "z" in features else features[0]
    if isinstance(after, sb.PointCloud):  # Its scaled x and y would distort the map.
        sb.plot_cloud(before.with_fields(normalized=after[shown]), "normalized", left)
    else:
        sb.plot_cloud(after, shown, left)
    left.set_title(printable(f"{title}: {shown}, normalized"), parse_math=False)
    sb.plot_distributions(before, after, right)
    return figure


def save_figure(figure: Any, path: Path, overwrite: bool) -> None:
    with replacing(path, overwrite=overwrite) as file:
        figure.savefig(file, format=path.suffix[1:].lower() or "png")
