"""One cell's data in every form that an interface or its peer takes, each made on first use."""

import tempfile
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import sparsebn as sb
import sparsebn.torch
from sparsebn import dense
from sparsebn.backends.torch_arrays import as_tensor
from sparsebn.dtypes import numpy_dtype


class Cell(NamedTuple):
    rows: int
    channels: int
    dtype: str = "float32"
    layout: str = "contiguous"
    """Or "slice", for some columns of a wider matrix, or "Fortran"."""

    def __str__(self) -> str:
        return f"({self.rows}, {self.channels}) {self.dtype} {self.layout}".replace(
            " contiguous", ""
        )


class Operands:
    def __init__(self, cell: Cell) -> None:
        self.cell, self.rng = cell, np.random.default_rng(0)
        self.x, self.y_grad = self._matrix(cell.layout), self._matrix("contiguous")
        self.tensor, self.tensor_grad = as_tensor(self.x), as_tensor(self.y_grad)
        self.vectors = self.rng.uniform(0.5, 2, (4, cell.channels))
        self.vectors = self.vectors.astype(sb.statistics_dtype(self.x.dtype))
        self.mean, self.variance, self.scale, self.bias = self.vectors
        self.running = tuple(map(as_tensor, self.vectors[:2]))
        self.affine = tuple(map(as_tensor, self.vectors[2:]))

    @cached_property
    def cloud(self) -> sb.SparseCOO:
        """Sites in no order, a tenth of them repeated, on a grid of five for each row."""
        side = round((5 * self.cell.rows) ** (1 / 3))
        indices = self.rng.integers(0, [[1], [side], [side], [side]], (4, self.cell.rows))
        return sb.SparseCOO(indices, self.x)

    @cached_property
    def sites(self) -> sb.SparseCOO:
        """Each site once."""
        return self.cloud.coalesce()

    @cached_property
    def batch(self) -> sb.SparseCOO:
        return sb.stack([self.cloud, self.cloud])

    @cached_property
    def pairs(self) -> Any:
        return sb.KernelMap.of(self.sites, 3, submanifold=True).pairs

    @cached_property
    def weight(self) -> Any:
        return self.rng.standard_normal((3, 3, 3, *[self.cell.channels] * 2), np.float32)

    @cached_property
    def kernel(self) -> Any:
        """The same in PyTorch's layout."""
        return torch.from_numpy(self.weight).permute(4, 3, 0, 1, 2).contiguous()

    @cached_property
    def sparse_tensor(self) -> Any:
        return self.cloud.to_torch()

    @cached_property
    def sparse_leaf(self) -> Any:
        """Each site once, in no order."""
        sites = self.rng.permutation(self.cell.rows)[None]
        return sb.SparseCOO(sites, self.x).to_torch().requires_grad_()

    @cached_property
    def scipy_array(self) -> Any:
        return self.cloud.to_scipy()

    @cached_property
    def grid(self) -> Any:
        return self.cloud.to_dense()

    @cached_property
    def leaf(self) -> Any:
        return self.tensor.detach().requires_grad_()

    @cached_property
    def layer(self) -> sb.BatchNorm:
        return sb.BatchNorm(self.cell.channels)

    @cached_property
    def operator(self) -> dense.BatchNormOperator:
        operator = dense.BatchNormOperator()
        operator.mode = "train"
        return operator

    @cached_property
    def module(self) -> Any:
        return sparsebn.torch.BatchNorm(self.cell.channels, dtype=self.affine[0].dtype)

    @cached_property
    def stock(self) -> Any:
        return torch.nn.BatchNorm1d(self.cell.channels, dtype=self.affine[0].dtype)

    @cached_property
    def frozen_module(self) -> Any:
        return self.module.eval().requires_grad_(False)

    @cached_property
    def frozen_stock(self) -> Any:
        return self.stock.eval().requires_grad_(False)

    @cached_property
    def file(self) -> Path:
        self._folder = tempfile.TemporaryDirectory()
        sb.save(path := Path(self._folder.name, "cloud.npz"), self.cloud)
        return path

    def _matrix(self, layout: str) -> Any:
        rows, channels, dtype, _ = self.cell
        numbers = self.rng.normal(1, 2, min(2 * rows * channels, 1_000_003))
        matrix = np.resize(numbers.astype(numpy_dtype(dtype)), (rows, channels))
        if layout == "slice":
            return np.concatenate([matrix[:, :3], matrix], axis=1)[:, -channels:]
        return np.asfortranarray(matrix) if layout == "Fortran" else matrix
