"""`Scaler.fit_transform` beside scikit-learn's StandardScaler, and with groups beside pandas."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.preprocessing import StandardScaler

import sparsebn as sb
from benchmarks.harness import Contender, Race, Trial, summarize, wanted
from benchmarks.report import print_row

TARGETS = {"matrix": 15, "DataFrame": 10, "groups in runs": 10, "groups at random": 10}
GROUPS, MISSING = 12, 0.05


class Case(NamedTuple):
    kind: str
    rows: int
    channels: int
    dtype: str
    seed: int


def data_for(case: Case) -> Any:
    rng, shape = np.random.default_rng(case.seed), (case.rows, case.channels)
    values = rng.normal(rng.normal(0, 100, case.channels), 5, shape).astype(case.dtype)
    values[rng.random(shape) < MISSING] = np.nan
    if case.kind == "matrix":
        return values
    frame = pd.DataFrame({f"field_{n}": column for n, column in enumerate(values.T)})
    if case.kind.startswith("groups"):
        lines = rng.integers(0, GROUPS, case.rows)
        frame["line"] = np.sort(lines) if "runs" in case.kind else lines
    return frame


def by_groupby(frame: pd.DataFrame) -> pd.DataFrame:
    groups = frame.groupby("line")
    return (frame.drop(columns="line") - groups.transform("mean")) / groups.transform("std", ddof=0)


def trial(ours: bool, case: Case) -> Trial:
    data, grouped = data_for(case), case.kind.startswith("groups")
    peer = by_groupby if grouped else StandardScaler().fit_transform
    run = sb.Scaler(by="line" if grouped else None).fit_transform if ours else peer

    def error(result: Any) -> float:
        expected = np.asarray(peer(data.astype(np.float64)))
        return float(np.nanmax(abs(np.asarray(result)[:, : case.channels] - expected)))

    return Trial(partial(run, data), error)


def main(peers: dict[str, Contender], seed: int, quick: bool) -> None:
    drawn = int(np.random.default_rng(seed).integers(2, 13))
    shapes = [(1_000_000, 6), (1_000_000, drawn), (1000, 6), (10_000_000, 6)]
    with Race({"sparsebn": partial(trial, True), "peer": partial(trial, False)}) as race:
        for kind, target in TARGETS.items():
            ratios = {}
            for rows, channels in [(1000, 6)] if quick else dict.fromkeys(shapes):
                for dtype in ("float64", "float32"):
                    if wanted(f"{(cell := f'({rows}, {channels}) {dtype}')} {kind}"):
                        scores = race.run(Case(kind, rows, channels, dtype, seed))
                        ratio = print_row(cell, kind, scores, ["peer"])
                        ratios |= {cell: ratio} if rows == 1_000_000 else {}
            summarize(f"{kind}, a million rows", ratios, target)
