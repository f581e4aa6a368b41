"""Fast, exact batch norm over sparse COO point clouds.

Each name is imported when it is first used, so the command can answer without loading Numba.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

__version__ = "0.2.0"

__all__ = [
    "BatchNorm",
    "BatchNormResult",
    "Gradients",
    "KernelMap",
    "Moments",
    "PointCloud",
    "Scaler",
    "SparseCOO",
    "VoxelGrid",
    "batch_norm",
    "batch_norm_coo",
    "batch_norm_coo_grad",
    "batch_norm_grad",
    "fold_batch_norm",
    "group_norm_coo",
    "group_norm_coo_grad",
    "instance_norm_coo",
    "instance_norm_coo_grad",
    "load",
    "load_layer",
    "load_scaler",
    "plot_cloud",
    "plot_distributions",
    "read_points",
    "save",
    "simulate_scan",
    "sparse_conv",
    "sparse_conv_grad",
    "stack",
    "statistics_dtype",
    "unstack",
    "voxelize",
    "write_points",
]

_NAMES_BY_MODULE = {
    "clouds.cloud": ["PointCloud"],
    "clouds.plot": ["plot_cloud", "plot_distributions"],
    "clouds.readers": ["read_points"],
    "clouds.simulate": ["simulate_scan"],
    "clouds.voxels": ["voxelize"],
    "clouds.writers": ["write_points"],
    "conv.convolution": ["sparse_conv", "sparse_conv_grad"],
    "conv.kernel_map": ["KernelMap"],
    "coo": ["SparseCOO"],
    "coo.stacking": ["stack", "unstack"],
    "core": ["Gradients"],
    "dtypes": ["statistics_dtype"],
    "folding": ["fold_batch_norm"],
    "functional": [
        "BatchNormResult",
        "batch_norm",
        "batch_norm_coo",
        "batch_norm_coo_grad",
        "batch_norm_grad",
    ],
    "grid": ["VoxelGrid"],
    "layer": ["BatchNorm"],
    "moments": ["Moments"],
    "per_cloud": [
        "group_norm_coo",
        "group_norm_coo_grad",
        "instance_norm_coo",
        "instance_norm_coo_grad",
    ],
    "scaler": ["Scaler"],
    "storage": ["load", "load_layer", "load_scaler", "save"],
}

if TYPE_CHECKING:
    from sparsebn.clouds.cloud import PointCloud
    from sparsebn.clouds.plot import plot_cloud, plot_distributions
    from sparsebn.clouds.readers import read_points
    from sparsebn.clouds.simulate import simulate_scan
    from sparsebn.clouds.voxels import voxelize
    from sparsebn.clouds.writers import write_points
    from sparsebn.conv.convolution import sparse_conv, sparse_conv_grad
    from sparsebn.conv.kernel_map import KernelMap
    from sparsebn.coo import SparseCOO
    from sparsebn.coo.stacking import stack, unstack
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
    from sparsebn.per_cloud import (
        group_norm_coo,
        group_norm_coo_grad,
        instance_norm_coo,
        instance_norm_coo_grad,
    )
    from sparsebn.scaler import Scaler
    from sparsebn.storage import load, load_layer, load_scaler, save

else:  # Hidden from type checkers, which would otherwise accept any name.

    def __getattr__(name: str) -> object:
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                value = globals()[name] = getattr(import_module(f"sparsebn.{module}"), name)
                return value
        if name.isidentifier() and not name.startswith("_") and find_spec(f"sparsebn.{name}"):
            return import_module(f"sparsebn.{name}")
        raise AttributeError(f"module 'sparsebn' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
