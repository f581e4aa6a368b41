"""Each contender's error on georeferenced LiDAR in float32, in standard deviations."""

import numpy as np
import paddle
import torch

import sparsebn as sb
from benchmarks import scans
from benchmarks.harness import Contender
from sparsebn.testing import reference_batch_norm


def main(peers: dict[str, Contender], seed: int, quick: bool) -> None:
    (name,) = scans.available("autzen_trim.laz")
    cloud = scans.read(name)
    fields = [field for field in ("x", "y", "z", "intensity", "gps_time") if field in cloud.fields]
    values = cloud.features(fields).astype(np.float32)
    x = sb.SparseCOO(np.arange(len(values))[None], values)
    results = {
        "sparsebn": sb.batch_norm_coo(x).y.values,
        "PyTorch": torch.nn.BatchNorm1d(len(fields))(torch.tensor(values)).numpy(force=True),
        "Paddle": paddle.sparse.nn.BatchNorm(len(fields))(x.to_paddle()).values().numpy(),
    }
    exact = reference_batch_norm(values).y
    print(f"{name:16}", *(f"{field:>9}" for field in fields))
    for label, y in results.items():
        print(f"{label:16}", *(f"{error:9.2g}" for error in abs(y - exact).max(axis=0)))
