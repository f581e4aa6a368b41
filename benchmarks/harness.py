"""Times contenders against each other: a process each, in interleaved rounds, by medians.

Idle thread pools spin, and would steal the cores of whoever is timed next. So every process but
the one being timed is stopped.
"""

import multiprocessing
import os
import re
import signal
import statistics
import time
import traceback
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, Self

import numpy as np

ROUNDS = 5
ROUND_SECONDS = 0.02
LONG_SECONDS = 0.1


class Trial(NamedTuple):
    """One contender, set up for one case."""

    run: Callable[[], Any]
    error: Callable[[Any], float] = lambda result: 0.0


class Timed(NamedTuple):
    """What a trial returns if only a part of its run counts."""

    seconds: float
    result: Any


class Score(NamedTuple):
    seconds: float
    error: float


Contender = Callable[[Any], Trial | None]
"""Sets up a case in the contender's own process. None if it has no kernel for that case."""


class Race:
    def __init__(self, contenders: dict[str, Contender]) -> None:
        self._workers = {name: _Worker(contender) for name, contender in contenders.items()}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for worker in self._workers.values():
            worker.close()

    def run(self, case: Any) -> dict[str, Score]:
        errors = {name: worker.ask(case) for name, worker in self._workers.items()}
        times: dict[str, list[float]] = {n: [] for n, error in errors.items() if error is not None}
        for _ in range(ROUNDS):
            for name, rounds in times.items():
                rounds.append(self._workers[name].ask(None))
        return {name: Score(statistics.median(times[name]), errors[name]) for name in times}


def wanted(label: str) -> bool:
    """Whether `--only` selects the cell with this label."""
    return re.search(os.environ.get("SPARSEBN_BENCHMARK_ONLY", ""), label) is not None


def fastest(scores: dict[str, Score], names: Iterable[str]) -> str:
    return min((name for name in names if name in scores), key=lambda name: scores[name].seconds)


SUMMARIES: dict[str, list[float]] = {}
"""The ratios behind each summary of this run, for the chart."""


def summarize(title: str, ratios: dict[str, float], target: float) -> None:
    """One line: the geometric mean against its target, and the worst cell."""
    if ratios:
        SUMMARIES[title] = list(ratios.values())
        mean, worst = (
            statistics.geometric_mean(ratios.values()),
            min(ratios, key=ratios.__getitem__),
        )
        slower = sum(ratio < 1 for ratio in ratios.values())
        print(
            f"{title:44} {mean:5.2f}x (target {target:g}x{'' if mean >= target else ', MISSED'}); "
            f"{slower} of {len(ratios)} below 1x; worst {ratios[worst]:.2f}x at {worst}"
        )


class _Worker:
    def __init__(self, contender: Contender) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, far_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(contender, far_end))
        self.process.start()
        far_end.close()

    def close(self) -> None:
        self._pipe.close()
        self._signal(signal.SIGCONT)
        self.process.join()

    def ask(self, case: Any) -> Any:
        self._signal(signal.SIGCONT)
        self._pipe.send(case)
        failure, answer = self._pipe.recv()
        self._signal(signal.SIGSTOP)
        if failure:
            raise RuntimeError(f"a contender failed:\n{failure}")
        return answer

    def _signal(self, number: int) -> None:
        if self.process.pid and self.process.is_alive():
            os.kill(self.process.pid, number)


def _serve(contender: Contender, pipe: Connection) -> None:
    """A case is answered with the contender's error on it, and None with one round's time."""
    # glibc hands freed blocks back to the system until it has seen a larger one freed, as it has
    # in any real network. Without this, page faults would outweigh every contender's work.
    np.empty(31 << 20, np.uint8)
    trial = None
    while True:
        try:
            case = pipe.recv()
        except EOFError:
            return
        try:
            if case is not None:
                trial = None  # Frees the last case first.
                trial = contender(case)
                pipe.send((None, trial and trial.error(trial.run())))
            elif trial is not None:
                pipe.send((None, _time_round(trial.run)))
        except Exception:
            pipe.send((traceback.format_exc(), None))


def _time_round(run: Callable[[], Any]) -> float:
    # The first run wakes the threads and refills the caches, which a long one does not notice.
    if (first := _time_once(run)) > LONG_SECONDS:
        return first
    times: list[float] = []
    deadline = time.perf_counter() + ROUND_SECONDS
    while len(times) < 2 or time.perf_counter() < deadline:
        times.append(_time_once(run))
    return statistics.median(times)


def _time_once(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    result = run()
    own_time = result.seconds if isinstance(result, Timed) else None
    del result  # Freeing it is part of the cost.
    return own_time or time.perf_counter() - start
