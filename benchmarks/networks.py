"""Whole sparse networks beside spconv: time, peak memory, and time while the cores are taken.

spconv's CPU results are wrong on more than one thread. It is timed there all the same.
"""

import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import scans
from benchmarks.harness import Contender, Race, Trial, summarize, wanted
from benchmarks.peers import threads

VOXEL_SIZES = {
    "kitti_000000.bin": {"detector": 0.125, "segmenter": 0.2},
    "nuscenes_lidar_top.pcd.bin": {"detector": 0.1, "segmenter": 0.2},
    scans.SIMULATED: {"detector": 0.2, "segmenter": 0.3},
}
_STATUS = Path("/proc/self/status")


class Job(NamedTuple):
    scan: str
    network: str
    mode: str

    @property
    def label(self) -> str:
        return f"{self.scan[:5]}, {self.network}, {self.mode}"


def step(name: str, thread_count: int, job: Job, coarser: float = 1) -> Callable[[], Any]:
    """Each run builds its kernel maps anew, as it would for a new scan."""
    import torch

    from benchmarks.architectures import Segmenter, as_input, detector, library

    spconv = library(name, thread_count)
    size = VOXEL_SIZES[job.scan][job.network] * coarser
    x = as_input(spconv, scans.read(job.scan).voxelize(size))
    torch.manual_seed(0)
    model = (detector if job.network == "detector" else Segmenter)(spconv, x.features.shape[1])
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def train() -> None:
        optimizer.zero_grad()
        model(x).features.square().mean().backward()
        optimizer.step()

    model.train(job.mode == "training")
    return train if model.training else torch.no_grad()(partial(model, x))


def trial(name: str, thread_count: int, job: Job) -> Trial:
    return Trial(step(name, thread_count, job))


def peak_megabytes(name: str, job: Job) -> tuple[float, float]:
    """The peak of a process that runs two steps, and how much of that the steps added."""

    def resident(field: str) -> float:
        return int(_STATUS.read_text().partition(field + ":")[2].split()[0]) / 1024

    thread_count = threads() if name == "sparsebn" else 1
    step(name, thread_count, job, coarser=20)()  # Loads the code.
    run = step(name, thread_count, job)
    _STATUS.with_name("clear_refs").write_text("5")  # Resets the peak.
    before = resident("VmRSS")
    run(), run()
    return resident("VmHWM"), resident("VmHWM") - before


def _spin() -> None:
    while True:
        pass


@contextmanager
def cores_taken() -> Iterator[None]:
    spinners = [multiprocessing.Process(target=_spin, daemon=True) for _ in range(threads())]
    for spinner in spinners:
        spinner.start()
    try:
        yield
    finally:
        for spinner in spinners:
            spinner.kill()


def main(peers: dict[str, Contender], seed: int, quick: bool) -> None:
    names = scans.available(*VOXEL_SIZES)
    jobs = [
        Job(*each) for each in product(names, ("detector", "segmenter"), ("inference", "training"))
    ]
    jobs, many = jobs[:1] if quick else jobs, f"spconv, {threads()} threads"
    targets = {many: 2, "spconv, one thread": 3}
    contenders = {
        "sparsebn": partial(trial, "sparsebn", threads()),
        many: partial(trial, "spconv", threads()),
        "spconv, one thread": partial(trial, "spconv", 1),
    }
    ratios: dict[str, dict[str, float]] = {name: {} for name in targets}

    def report(label: str, race: Race, job: Job) -> dict[str, float]:
        times = {name: score.seconds * 1e3 for name, score in race.run(job).items()}
        gains = {name: times[name] / times["sparsebn"] for name in targets}
        others = " | ".join(f"{name} {times[name]:6.0f} ms {gains[name]:5.2f}x" for name in gains)
        print(f"{label:36} {times['sparsebn']:6.1f} ms | {others}", flush=True)
        return gains

    with Race(contenders) as race:
        for job in jobs:
            if wanted(label := f"time: {job.label}"):
                for name, gain in report(label, race, job).items():
                    ratios[name][job.label] = gain
        for job in [] if quick else jobs[:2]:
            if wanted(label := f"busy: {job.label}"):
                with cores_taken():
                    report(label, race, job)
    for name, target in targets.items():
        summarize(f"against {name}", ratios[name], target)

    spawn = multiprocessing.get_context("spawn")
    for job in jobs[:4] if _STATUS.exists() and not quick else []:
        if wanted(label := f"memory: {job.label}"):
            with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
                peaks = {
                    name: pool.submit(peak_megabytes, name, job).result()
                    for name in ("sparsebn", "spconv")
                }
            cells = (
                f"{name} {peak:.0f} MB, {added:.0f} by the steps"
                for name, (peak, added) in peaks.items()
            )
            print(f"{label:36}", " | ".join(cells), flush=True)
