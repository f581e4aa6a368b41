"""Fast, exact batch norm over sparse COO point clouds."""

from sparsebn.clouds.cloud import PointCloud
from sparsebn.clouds.plot import plot_cloud, plot_distributions
from sparsebn.clouds.readers import read_points
from sparsebn.clouds.simulate import simulate_scan
from sparsebn.clouds.voxels import voxelize
from sparsebn.conv.convolution import sparse_conv, sparse_conv_grad
from sparsebn.conv.kernel_map import KernelMap
from sparsebn.coo import SparseCOO
from sparsebn.coo.stacking import stack
from sparsebn.core import Gradients
from sparsebn.dtypes import statistics_dtype
from sparsebn.folding import fold_batch_norm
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
from sparsebn.storage import load, load_layer, save

__version__ = "0.1.0"

__all__ = [
    "BatchNorm",
    "BatchNormResult",
    "Gradients",
    "KernelMap",
    "Moments",
    "PointCloud",
    "SparseCOO",
    "VoxelGrid",
    "batch_norm",
    "batch_norm_coo",
    "batch_norm_coo_grad",
    "batch_norm_grad",
    "fold_batch_norm",
    "load",
    "load_layer",
    "plot_cloud",
    "plot_distributions",
    "read_points",
    "save",
    "simulate_scan",
    "sparse_conv",
    "sparse_conv_grad",
    "stack",
    "statistics_dtype",
    "voxelize",
]
