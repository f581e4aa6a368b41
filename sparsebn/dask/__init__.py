"""Batch norm on Dask arrays: a tree of merged moments, then one pass over the blocks.

The convention is Paddle's: `momentum` weights the old running value, and the running variance is
biased. Each task runs on one thread, since Dask already has one task on each core.
"""

from sparsebn.extras import require

require("dask.array", "dask")

from sparsebn.dask.functional import batch_norm, moments  # noqa: E402

__all__ = ["batch_norm", "moments"]
