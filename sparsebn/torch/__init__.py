"""Batch norm for PyTorch models, in PyTorch's convention.

Channels are axis 1, `momentum` weights the new batch, and the running variance is unbiased.
"""

from sparsebn.extras import require

require("torch", "torch")

from sparsebn.torch.containers import register_container  # noqa: E402
from sparsebn.torch.conversion import convert, revert  # noqa: E402
from sparsebn.torch.folding import fold  # noqa: E402
from sparsebn.torch.functional import batch_norm  # noqa: E402
from sparsebn.torch.layers import BatchNorm, BatchNorm2d, BatchNorm3d, SyncBatchNorm  # noqa: E402
from sparsebn.torch.per_cloud import GroupNorm, InstanceNorm  # noqa: E402

__all__ = [
    "BatchNorm",
    "BatchNorm2d",
    "BatchNorm3d",
    "GroupNorm",
    "InstanceNorm",
    "SyncBatchNorm",
    "batch_norm",
    "convert",
    "fold",
    "register_container",
    "revert",
]
