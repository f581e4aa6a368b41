"""Runs `points` and `networks`, and draws the README's chart of them to docs/speed.png."""

from pathlib import Path
from statistics import geometric_mean

from matplotlib.figure import Figure

from benchmarks import networks, points
from benchmarks.harness import SUMMARIES, Contender
from benchmarks.peers import threads

MODES = {
    "train+relu": "training",
    "train+relu+backward": "with the backward",
    "infer+relu": "inference",
}


def bars() -> list[tuple[str, str, list[float]]]:
    """(label, colour, each cell's ratio)."""
    wanted = [
        (f"{group.capitalize()}: {label}", colour, f"{group}, float32, {mode}")
        for group, colour in (("raw features", "C0"), ("network layers", "C1"))
        for mode, label in MODES.items()
    ]
    for peer in ("spconv, one thread", f"spconv, {threads()} threads"):
        wanted.append((f"Whole networks: {peer}", "C2", f"against {peer}"))
    return [(label, colour, SUMMARIES[key]) for label, colour, key in wanted if key in SUMMARIES]


def main(peers: dict[str, Contender], seed: int, quick: bool) -> None:
    points.main(peers, seed, quick)
    networks.main(peers, seed, quick)
    figure, rows = Figure((8, 3.6), layout="constrained"), bars()
    ax = figure.subplots()
    for row, (_, colour, ratios) in enumerate(rows):
        mean = geometric_mean(ratios)
        ax.barh(row, mean, 0.7, color=colour, alpha=0.5)
        ax.plot(ratios, [row] * len(ratios), "|", color="0.15")
        ax.text(1.01, row, f"{mean:.1f}x", va="center", transform=ax.get_yaxis_transform())
    ax.axvline(1, color="0.15", linewidth=0.8)
    ax.set_yticks(range(len(rows)), [label for label, _, _ in rows])
    ax.set_xlabel("Times as fast as the fastest peer. A bar is a mean, and a tick is one case.")
    ax.invert_yaxis()
    if not quick:
        figure.savefig(Path(__file__).parents[1] / "docs" / "speed.png", dpi=110)
