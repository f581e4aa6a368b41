"""Batch norm for Paddle's sparse networks, in Paddle's convention.

`momentum` weights the old running value, and the running variance is biased.
"""

from sparsebn.extras import require

require("paddle", "paddle")

from sparsebn.paddle.layers import BatchNorm, convert  # noqa: E402

__all__ = ["BatchNorm", "convert"]
