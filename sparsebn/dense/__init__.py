"""Four dense batch-norm interfaces, as translations onto the core.

The convention is PyTorch's: channels are axis 1, `momentum` weights the new batch, the running
variance is unbiased, and running statistics are updated in place.
"""

from sparsebn.dense.adept import batchnorm2d_bwd, batchnorm2d_fwd
from sparsebn.dense.aten import native_batch_norm, native_batch_norm_backward
from sparsebn.dense.caffe2 import batch_moments, batch_moments_gradient
from sparsebn.dense.dlprimitives import Accumulate, BatchNormConfig, BatchNormOperator

__all__ = [
    "Accumulate",
    "BatchNormConfig",
    "BatchNormOperator",
    "batch_moments",
    "batch_moments_gradient",
    "batchnorm2d_bwd",
    "batchnorm2d_fwd",
    "native_batch_norm",
    "native_batch_norm_backward",
]
