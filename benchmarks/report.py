"""One line for each cell: speed and error, side by side."""

from collections.abc import Collection

from benchmarks.harness import Score, fastest


def print_row(
    cell: str, mode: str, scores: dict[str, Score], peers: Collection[str], note: str = ""
) -> float:
    """Print the cell, and give our speed as a multiple of the fastest peer's."""
    best = fastest(scores, peers)
    ours, theirs = scores["sparsebn"], scores[best]
    ratio = theirs.seconds / ours.seconds
    others = ", ".join(
        f"{name} {scores[name].seconds * 1e6:.0f}"
        for name in peers
        if name in scores.keys() - {best}
    )
    print(
        f"{cell:30} {mode:20} {ratio:5.2f}x  {ours.seconds * 1e6:8.1f} us, error {ours.error:7.1e}"
        f" | {best:7} {theirs.seconds * 1e6:8.1f} us, error {theirs.error:7.1e}"
        f" | {note:24} | {others}",
        flush=True,
    )
    return ratio
