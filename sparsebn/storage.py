"""Sparse tensors and layers in `.npz` files, without pickle. docs/files.md gives the format."""

import json
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from tokenize import TokenError
from typing import Any

import numpy as np

from sparsebn.conv.kernel_map import KernelMap
from sparsebn.coo import SparseCOO
from sparsebn.dtypes import dtype_name, numpy_dtype
from sparsebn.files import PathLike, replacing
from sparsebn.grid import VoxelGrid
from sparsebn.layer import BatchNorm
from sparsebn.messages import warn

FORMAT_VERSION = 1

Section = tuple[dict[str, Any], dict[str, Any]]
"""What goes in the JSON header, and the arrays."""

_LAYER_SETTINGS = (
    "num_features",
    "momentum",
    "epsilon",
    "affine",
    "data_format",
    "use_global_stats",
    "activation",
    "unbiased",
)
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, TokenError, EOFError, SyntaxError, RuntimeError, OSError),
    *(ArithmeticError, AttributeError, LookupError, MemoryError, TypeError, ValueError),
)


def save(path: PathLike, x: SparseCOO | BatchNorm, layer: BatchNorm | None = None) -> None:
    """Store a sparse tensor, a layer, or a tensor with the layer that normalized it.

    The file appears whole or not at all.
    """
    sections: dict[str, Section] = {}
    if isinstance(x, SparseCOO):
        sections["cloud"] = _pack_cloud(x)
    elif isinstance(x, BatchNorm) and layer is None:
        layer = x
    else:
        raise TypeError(f"save takes a SparseCOO, a BatchNorm, or both in that order, not {x!r}")
    if layer is not None:
        sections["layer"] = _pack_layer(layer)

    header = {"version": FORMAT_VERSION} | {name: part for name, (part, _) in sections.items()}
    arrays = {key: array for _, part in sections.values() for key, array in part.items()}
    with replacing(path, overwrite=True) as file:
        np.savez(file, sparsebn=json.dumps(header, default=np.generic.item), **arrays)


def load(path: PathLike) -> Any:
    """The SparseCOO in a file from `save`, or its BatchNorm if it holds nothing else."""
    with _opened(path) as (header, arrays):
        if "cloud" in header:
            return _unpack_cloud(header["cloud"], arrays)
        return _unpack_layer(header["layer"], arrays)


def load_layer(path: PathLike) -> BatchNorm:
    """The BatchNorm in a file from `save` or from the command."""
    with _opened(path) as (header, arrays):
        if "layer" not in header:
            raise ValueError("it holds no layer")
        return _unpack_layer(header["layer"], arrays)


@contextmanager
def _opened(path: PathLike) -> Iterator[tuple[dict[str, Any], Mapping[str, Any]]]:
    with open(path, "rb") as file:
        try:
            with np.lib.npyio.NpzFile(file) as arrays:
                if "sparsebn" not in arrays:
                    raise ValueError("it was not written by sparsebn.save")
                header = json.loads(arrays["sparsebn"].item())
                if header["version"] != FORMAT_VERSION:
                    raise ValueError(f"its format {header['version']!r} needs a newer sparsebn")
                yield header, arrays
        except _DAMAGE as error:
            cause = error if type(error) is ValueError else f"it is damaged ({error!r})"
            raise ValueError(f"cannot load {path}: {cause}") from error


def _pack_cloud(x: SparseCOO) -> Section:
    indices, values = x.on_host("save")
    header: dict[str, Any] = {
        "shape": x.shape,
        "dtype": dtype_name(values.dtype),
        "channel_names": x.channel_names,
        "grid": x.grid and asdict(x.grid),
        # A map follows from its geometry and the indices, so loading rebuilds it, safe to use.
        "kmaps": [
            (key, kmap.geometry)
            for key, kmap in x.kmaps.items()
            if isinstance(kmap, KernelMap) and isinstance(key, str | int) and kmap.fits(x)
        ],
    }
    if unsaved := len(x.kmaps) + len(x.indices_dict) - len(header["kmaps"]):
        warn(
            f"{unsaved} cached maps are not saved: only x's own KernelMaps with str or int keys are"
        )
    stored = values.view(np.uint16) if header["dtype"] == "bfloat16" else values
    return header, {"indices": indices, "values": stored}


def _unpack_cloud(header: dict[str, Any], arrays: Mapping[str, Any]) -> SparseCOO:
    values = arrays["values"]
    if header["dtype"] == "bfloat16" and values.dtype == np.uint16:
        values = values.view(numpy_dtype("bfloat16"))
    if dtype_name(values.dtype) != header["dtype"]:
        raise ValueError(f"its values are {values.dtype}, but its header says {header['dtype']}")
    x = SparseCOO(
        arrays["indices"],
        values,
        header["shape"],
        grid=header["grid"] and VoxelGrid(**header["grid"]),
        channel_names=header["channel_names"],
    )
    for key, (kernel, stride, padding, dilation, submanifold) in header["kmaps"]:
        KernelMap.of(x, kernel, stride, padding, dilation, submanifold, key)
    return x


def _pack_layer(layer: BatchNorm) -> Section:
    if not isinstance(layer, BatchNorm):
        raise TypeError(f"layer must be a sparsebn.BatchNorm, not {type(layer).__name__}")
    header = {name: getattr(layer, name) for name in (*_LAYER_SETTINGS, "training")}
    return header, {key.lstrip("_"): array for key, array in layer.state_dict().items()}


def _unpack_layer(header: dict[str, Any], arrays: Mapping[str, Any]) -> BatchNorm:
    mean = arrays["mean"]
    if mean.shape != (header["num_features"],):
        raise ValueError(f"its layer has {header['num_features']} channels but {mean.size} means")
    layer = BatchNorm(**{name: header[name] for name in _LAYER_SETTINGS}, dtype=mean.dtype.name)
    layer.load_state_dict({key: arrays[key.lstrip("_")] for key in layer.state_dict()})
    return layer.train(bool(header["training"]))
