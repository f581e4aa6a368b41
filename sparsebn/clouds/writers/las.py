"""LAS and LAZ, through laspy."""

import copy
from typing import IO, Any

import numpy as np

from sparsebn.clouds.cloud import PointCloud
from sparsebn.clouds.crs import as_wkt
from sparsebn.clouds.fields import AXES, COLOURS, Column
from sparsebn.clouds.las_records import (
    BLOCK_ROWS,
    DESCRIPTOR,
    EXTRA_BYTES,
    HAS_LIMITS,
    PROJECTION,
    TYPES,
    WKT,
    LasSource,
    Records,
    Slot,
    differs,
    opaque_format,
    reserved_names,
    size_of,
    slots_of,
)
from sparsebn.extras import require

_MOST_DECIMALS, _DECIMALS_OF_ENDLESS = 12, 6
_PLACE_OF_MINOR_VERSION = 25
_ALL = slice(None)


def write_las(file: IO[bytes], cloud: PointCloud, compress: bool) -> None:
    laspy = require("laspy", "io")
    source = _new_source(cloud) if cloud._las is None else cloud._las
    if source.header.global_encoding.waveform_data_packets_internal:
        raise ValueError("the cloud's source holds waveforms, which would be lost")
    slots, descriptors = source.slots(), source.descriptors()
    width = source.records.shape[1]
    added = _descriptors_for(cloud, {slot.name for slot in slots}, source.header.point_format)
    if added:  # Bytes without a description need one now, to place those after them.
        spare = (
            width - source.header.point_format.num_standard_bytes - sum(map(size_of, descriptors))
        )
        descriptors += [
            _descriptor(f"undescribed_{at}", 0, min(spare - at, 255)) for at in range(0, spare, 255)
        ]

    records = np.empty((len(cloud), width + sum(map(size_of, added))), np.uint8)
    rows = None if cloud._las is None else cloud._rows
    kept = source.records if rows is None else source.records.take(rows, axis=0)
    records[:, :width] = kept
    changed = _store_changes(cloud, kept, slots, records)
    for descriptor in descriptors:
        if any(slot.name in changed for slot in slots_of(descriptor, 0)):
            descriptor["options"] &= ~np.uint8(HAS_LIMITS)
    for descriptor in added:
        (slot,) = slots_of(descriptor, width)
        slot.stored(records)[:] = cloud[slot.name]
        width += slot.dtype.itemsize

    header = _header(source, cloud.crs, [*descriptors, *added], width)
    layout, minor = header.point_format, header.version.minor
    header.version = laspy.header.Version(1, max(minor, 1))  # laspy refuses 1.0, laid out as 1.1.
    # Text in the header that is not ASCII passes through as it came.
    with laspy.LasWriter(file, header, compress, closefd=False, encoding_errors="ignore") as writer:
        writer.write_points(
            laspy.PackedPointRecord(records.reshape(-1).view(layout.dtype()), layout)
        )
        if header.evlrs:
            writer.write_evlrs(header.evlrs)
    file.seek(_PLACE_OF_MINOR_VERSION)
    file.write(bytes([minor]))


def _store_changes(
    cloud: PointCloud, kept: Records, slots: list[Slot], records: Records
) -> set[str]:
    """Encode the values that the `kept` records do not hold already, and name their fields."""
    changed = set()
    # A field that is still a view of the records cannot differ from them.
    suspects = [
        slot
        for slot in slots
        if slot.name in cloud
        and cloud[slot.name].__array_interface__ != slot.stored(kept).__array_interface__
    ]
    for start in range(0, len(records), BLOCK_ROWS):
        block = records[start : start + BLOCK_ROWS]
        for slot in suspects:
            values = cloud[slot.name][start : start + BLOCK_ROWS]
            rows: Any = _ALL if cloud._las is None else differs(slot.read(block), values)
            if rows is _ALL or rows.any():
                changed.add(slot.name)
                is_checked = cloud._las is None and slot.name in AXES  # By `_scaling`.
                if not slot.write(block, rows, values[rows]) and not is_checked:
                    raise ValueError(_does_not_fit(slot))
    return changed


def _does_not_fit(slot: Slot) -> str:
    if slot.dtype.kind == "f":
        room = f"{slot.dtype} numbers"
    else:
        limits = np.iinfo(slot.dtype)
        ends = (limits.min, limits.max) if slot.bits is None else (0, 2 ** len(slot.bits) - 1)
        low, high = (end * slot.scale + slot.offset for end in ends)
        room = f"steps of {slot.scale:g} from {low:.12g} to {high:.12g}"
    return (
        f"the cloud's field {slot.name!r} does not fit its place in LAS, which holds {room}: "
        "round it, put these values under a new name, or write PLY"
    )


def _new_source(cloud: PointCloud) -> LasSource:
    """LAS 1.4 with room for the cloud's colours, whose points are each a pulse's only return."""
    has_colours = any(colour in cloud for colour in COLOURS)
    number = 8 if has_colours and "nir" in cloud else 7 if has_colours else 6
    header = require("laspy", "io").LasHeader(version="1.4", point_format=number)
    header.generating_software, header.global_encoding.wkt = "sparsebn", True
    header.scales, header.offsets = np.array([_scaling(axis, cloud[axis]) for axis in AXES]).T
    blank = LasSource(header, np.zeros((1, header.point_format.size), np.uint8))
    for slot in blank.slots():
        if slot.name in ("return_number", "number_of_returns"):
            slot.write(blank.records, _ALL, np.ones(1, np.uint8))
    return LasSource(header, np.broadcast_to(blank.records, (len(cloud), blank.records.size)))


def _scaling(axis: str, values: Column) -> tuple[float, float]:
    """The coarsest scale from 0.01 on that holds the values exactly, and an offset."""
    low, high = (float(values.min()), float(values.max())) if len(values) else (0.0, 0.0)
    offset = float(np.rint(low / 2 + high / 2))
    reach = max(high - offset, offset - low)
    possible = [n for n in range(_MOST_DECIMALS + 1) if reach * 10**n < 2**31 - 1]
    scratch = np.empty((BLOCK_ROWS, 4), np.uint8)
    blocks = [values[start : start + BLOCK_ROWS] for start in range(0, len(values), BLOCK_ROWS)]
    for decimals in possible[2:] or possible[-1:]:
        slot = Slot(axis, 0, np.dtype("<i4"), None, float(f"1e-{decimals}"), offset)
        if all(slot.write(scratch[: len(block)], _ALL, block) for block in blocks):
            return slot.scale, offset
    if len(possible) <= _DECIMALS_OF_ENDLESS:
        raise ValueError(
            f"the cloud's {axis} spans {high - low:g}, too far for LAS to hold all its decimals: "
            f"round it to {max(len(possible) - 1, 0)} of them, or write PLY"
        )
    return slot.scale, offset


def _descriptors_for(cloud: PointCloud, known: set[str], layout: Any) -> list[Any]:
    descriptors, reserved = [], reserved_names(layout)
    for name in (name for name in cloud.fields if name not in known):
        if name in reserved or not 0 < len(name.encode()) <= 32 or not name.isprintable():
            raise ValueError(
                f"LAS cannot call an extra field of the cloud {name!r}: "
                "a name takes 1 to 32 bytes, and must not be one of the format's own"
            )
        kinds = [n for n, kind in enumerate(TYPES) if np.can_cast(cloud[name].dtype, kind)]
        if cloud[name].dtype in TYPES:
            kinds = [TYPES.index(cloud[name].dtype)]
        if not kinds:
            raise ValueError(f"LAS has no {cloud[name].dtype}, which the cloud's {name!r} is")
        descriptors.append(_descriptor(name, kinds[0] + 1))
    return descriptors


def _descriptor(name: str, kind: int, options: int = 0) -> Any:
    descriptor = np.zeros(1, DESCRIPTOR)[0]
    descriptor["name"], descriptor["type"], descriptor["options"] = name.encode(), kind, options
    return descriptor


def _header(source: LasSource, crs: str | None, descriptors: list[Any], row_bytes: int) -> Any:
    """The source's, with one Extra Bytes record, and no index of where its points lay."""
    laspy, header = require("laspy", "io"), copy.deepcopy(source.header)
    header.point_format.dimensions = opaque_format(header, row_bytes).dimensions
    has_new_crs = crs != source.crs()

    def is_kept(record: Any) -> bool:
        key = record.user_id, record.record_id
        if record.user_id in (PROJECTION, "liblas"):
            return not has_new_crs
        return record.user_id != "copc" and key not in (EXTRA_BYTES, ("LAStools", 30))

    for records in (header.vlrs, header.evlrs or []):
        records[:] = filter(is_kept, records)
    if descriptors:
        content = b"".join(descriptor.tobytes() for descriptor in descriptors)
        header.vlrs.append(laspy.VLR(*EXTRA_BYTES, "Extra Bytes Record", content))
    if has_new_crs and crs and header.version.minor < 4:  # Before 1.4, it takes GeoTIFF keys.
        header.add_crs(require("pyproj", "io").CRS(as_wkt(crs)))
    elif has_new_crs and crs:
        header.vlrs.append(laspy.VLR(PROJECTION, WKT, "OGC WKT", as_wkt(crs).encode() + b"\0"))
        header.global_encoding.wkt = True
    return header
