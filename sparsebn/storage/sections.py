"""How a tensor, a layer and a scaler each become a section of a file, and come back."""

from dataclasses import asdict
from typing import Any

import numpy as np

from sparsebn.conv.kernel_map import KernelMap
from sparsebn.coo import SparseCOO
from sparsebn.coo.checks import checked_names, checked_shape
from sparsebn.dtypes import dtype_name, numpy_dtype
from sparsebn.grid import VoxelGrid
from sparsebn.layer import BatchNorm
from sparsebn.messages import warn
from sparsebn.scaler import Scaler
from sparsebn.scaler.fitted import Fitted
from sparsebn.scaler.settings import Channels, result_dtype
from sparsebn.scaler.statistics import ROWS, Statistics
from sparsebn.storage.archive import Archive, Section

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


def sections_of(*items: SparseCOO | BatchNorm | Scaler) -> dict[str, Section]:
    sections = {}
    for item in items:
        if isinstance(item, SparseCOO):
            sections["cloud"] = _pack_cloud(item)
        elif isinstance(item, BatchNorm):
            sections["layer"] = _pack_layer(item)
        else:
            sections["scaler"] = _pack_scaler(item)
    return sections


def unpack(archive: Archive, name: str) -> Any:
    unpackers = {"cloud": _unpack_cloud, "layer": _unpack_layer, "scaler": _unpack_scaler}
    if name not in archive.header:
        others = [f"a {other}" for other in unpackers if other in archive.header]
        raise ValueError(f"it holds no {name}, only {' and '.join(others)}")
    return unpackers[name](archive.header[name], archive)


def _pack_cloud(x: SparseCOO) -> Section:
    indices, values = x.on_host("save")
    checked_shape(x.shape, indices, values.shape[1])  # The indices may have been edited in place.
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
    return Section(header, {"indices": indices, "values": stored})


def _unpack_cloud(header: dict[str, Any], arrays: Archive) -> SparseCOO:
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
    names = *_LAYER_SETTINGS, "training", "channel_names"
    arrays = {key.lstrip("_"): array for key, array in layer.state_dict().items()}
    return Section({name: getattr(layer, name) for name in names}, arrays)


def _unpack_layer(header: dict[str, Any], arrays: Archive) -> BatchNorm:
    mean = arrays["mean"]
    if mean.shape != (header["num_features"],):
        raise ValueError(f"its layer has {header['num_features']} channels but {mean.size} means")
    settings = {name: header[name] for name in _LAYER_SETTINGS}
    if isinstance(settings["activation"], list):  # JSON has no tuples.
        settings["activation"] = tuple(settings["activation"])
    layer = BatchNorm(**settings, dtype=mean.dtype.name)
    layer.load_state_dict({key: arrays[key.lstrip("_")] for key in layer.state_dict()})
    layer.channel_names = checked_names(header.get("channel_names"), mean.size)
    return layer.train(bool(header["training"]))


def _pack_scaler(scaler: Scaler) -> Section:
    channels, (groups, table), itemsizes = scaler._state()
    if odd := [group for group in groups if not isinstance(group, str | int | float | None)]:
        raise TypeError(f"by's values must be numbers or text to be saved, not {odd[0]!r}")
    dtype = result_dtype(scaler.dtype)
    header = channels._asdict() | {
        "columns": [name if isinstance(name, int) else str(name) for name in channels.columns],
        "default_features": scaler.features is None,
        "dtype": None if dtype is None else dtype.name,
        "frames": hasattr(scaler, "_sklearn_output_config") and scaler._wants_frames(),
        "with_mean": scaler.with_mean,
        "groups": groups,
        "itemsizes": itemsizes,
    }
    arrays = {"mean": scaler.mean_, "scale": scaler.scale_, "statistics": table}
    return Section(header, {f"scaler_{name}": array for name, array in arrays.items()})


def _unpack_scaler(header: dict[str, Any], arrays: Archive) -> Scaler:
    channels = Channels(*(header[name] for name in Channels._fields))
    features, groups, table = channels.features, header["groups"], arrays["scaler_statistics"]
    if table.shape != (ROWS, len(groups), len(features)) or table.dtype != np.float64:
        raise ValueError(f"its scaler's statistics do not fit the features {features}")
    scaler = Scaler(
        None if header["default_features"] else features,  # type: ignore[arg-type]
        by=header["by"],
        shared=[tuple(header["features"][n] for n in places) for places in channels.shared] or (),
        dtype=header["dtype"],
        with_mean=header["with_mean"],
    )._adopt(Fitted(channels, Statistics(groups, table), header["itemsizes"]))
    scaler.mean_[:], scaler.scale_[:] = arrays["scaler_mean"], arrays["scaler_scale"]
    return scaler.set_output(transform="pandas" if header["frames"] else None)
