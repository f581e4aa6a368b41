import argparse
import os
import platform
import secrets
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from benchmarks.peers import PEERS, threads

SUITES = sorted(
    path.stem
    for path in Path(__file__).parent.glob("[a-z]*.py")
    if "def main(peers" in path.read_text()
)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks", description="Time sparsebn beside its peers."
    )
    parser.add_argument("suite", nargs="?", choices=SUITES, default="points")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--seed", type=int, help="for the random shapes; drawn if left out")
    parser.add_argument("--quick", action="store_true", help="one cell, to see that it runs")
    parser.add_argument("--only", default="", metavar="REGEX", help="time the cells that match")
    options = parser.parse_args()
    os.environ["SPARSEBN_BENCHMARK_ONLY"] = options.only

    seed = secrets.randbelow(10_000) if options.seed is None else options.seed
    versions = ", ".join(f"{name} {version(name)}" for name in ("sparsebn", "numba", "torch"))
    print(f"{platform.machine()}, {threads()} threads, seed {seed}; {versions}")
    peers = {name: PEERS[name] for name in options.peers}
    import_module(f"benchmarks.{options.suite}").main(peers, seed, options.quick)


if __name__ == "__main__":
    main()
