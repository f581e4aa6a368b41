"""Fast, exact batch norm over sparse COO point clouds."""

from sparsebn.coo import SparseCOO
from sparsebn.core import Gradients
from sparsebn.dtypes import statistics_dtype
from sparsebn.functional import (
    BatchNormResult,
    batch_norm,
    batch_norm_coo,
    batch_norm_coo_grad,
    batch_norm_grad,
)
from sparsebn.grid import VoxelGrid
from sparsebn.layer import BatchNorm
from sparsebn.moments import Moments

__version__ = "0.1.0"

__all__ = [
    "BatchNorm",
    "BatchNormResult",
    "Gradients",
    "Moments",
    "SparseCOO",
    "VoxelGrid",
    "batch_norm",
    "batch_norm_coo",
    "batch_norm_coo_grad",
    "batch_norm_grad",
    "statistics_dtype",
]
