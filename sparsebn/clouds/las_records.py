"""Where each field lies in the point records of LAS, for reading and for writing.

The records are kept as bytes, so that whatever is not changed is written back bit for bit.
"""

import struct
from collections.abc import Iterator
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sparsebn.clouds.fields import AXES, Column
from sparsebn.extras import require

Records = NDArray[np.uint8]
"""A row of bytes for each point."""

BLOCK_ROWS = 1 << 15
"""So many records stay in the cache from one field to the next."""

EXTRA_BYTES = ("LASF_Spec", 4)
PROJECTION, WKT, GEO_KEYS = "LASF_Projection", 2112, 34735

# One entry of an Extra Bytes record. Types 1 to 10 are these, and 11 to 30 their pairs and triples.
# Type 0 is undescribed bytes, as many as `options` says.
TYPES = [
    np.dtype(f"<{code}") for code in ("u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f4", "f8")
]
DESCRIPTOR = np.dtype(
    [
        *(("reserved", "V2"), ("type", "u1"), ("options", "u1"), ("name", "S32"), ("unused", "V4")),
        *(("no_data", "<u8", 3), ("limits", "V48"), ("scale", "<f8", 3), ("offset", "<f8", 3)),
        ("description", "S32"),
    ]
)
HAS_NO_DATA, HAS_LIMITS, HAS_SCALE, HAS_OFFSET = 0b1, 0b110, 0b1000, 0b10000

_MODEL_KEY, _GEOGRAPHIC_KEY, _PROJECTED_KEY, _VERTICAL_KEY = 1024, 2048, 3072, 4096


class Slot(NamedTuple):
    """One field's place in a record, and how its number is stored."""

    name: str
    start: int
    dtype: np.dtype[Any]
    bits: range | None = None
    scale: float = 1.0
    offset: float = 0.0
    no_data: float | None = None

    def stored(self, records: Records) -> Column:
        return records[:, self.start : self.start + self.dtype.itemsize].view(self.dtype)[:, 0]

    def read(self, records: Records, out: Column | None = None) -> Column:
        return self._decoded(self.stored(records), out)

    def write(self, records: Records, rows: Any, values: Column) -> bool:
        """Store `values` in some rows. Says whether they all come back as they were."""
        stored = self.stored(records)
        with np.errstate(all="ignore"):
            numbers = values
            if self._is_scaled():
                numbers = (values.astype(np.float64) - self.offset) / self.scale
            if is_rounded := numbers.dtype.kind == "f" and self.dtype.kind != "f":
                numbers = np.rint(numbers)
            if self.no_data is not None:
                numbers = np.where(np.isnan(values), self.no_data, numbers)
            numbers = numbers.astype(self.dtype)
            if self.bits is not None:
                mask = np.uint8((1 << self.bits.stop) - (1 << self.bits.start))
                numbers = stored[rows] & ~mask | (numbers << self.bits.start) & mask
            stored[rows] = numbers
            back = self._decoded(numbers)
            wrong = differs(back, values)
            if (is_rounded or self._is_scaled()) and wrong.any():
                # 0.01 times 7 is not the float nearest to 0.07, nor is 7 scaled and restored 7.
                rounding = 2.0**-50 * (abs(back) + abs(self.offset) + 2**20 * self.scale)
                wrong &= ~(abs(back - values) <= rounding)
                wrong &= values.dtype.kind != "f" or back.astype(values.dtype) != values
        return not wrong.any()

    def _is_scaled(self) -> bool:
        return self.name in AXES or (self.scale, self.offset) != (1, 0)

    def _decoded(self, stored: Column, out: Column | None = None) -> Column:
        if self.bits is not None:
            shifted = stored.copy() >> self.bits.start  # Contiguous bytes are much faster.
            return np.asarray(np.bitwise_and(shifted, (1 << len(self.bits)) - 1, out))
        values = stored
        with np.errstate(all="ignore"):
            if self._is_scaled():
                values = np.multiply(stored, self.scale, out, dtype=np.float64)
                values += self.offset
            if self.no_data is not None and (missing := stored == self.no_data).any():
                values = np.where(missing, np.float32("nan"), values)
        return values


class LasSource(NamedTuple):
    """A file's `laspy.LasHeader`, and all its point records."""

    header: Any
    records: Records

    def fields(self) -> dict[str, Column]:
        """Views of the records, but for the fields that must be unpacked or scaled."""
        fields, unpacked = {}, []
        for slot in self.slots():
            if slot.bits is not None or slot.name in AXES:
                fields[slot.name] = np.empty(len(self.records), "u1" if slot.bits else "f8")
                unpacked.append(slot)
            else:
                fields[slot.name] = slot.read(self.records)
        for start in range(0, len(self.records), BLOCK_ROWS):
            rows = slice(start, start + BLOCK_ROWS)
            for slot in unpacked:
                slot.read(self.records[rows], fields[slot.name][rows])
        return fields

    def slots(self) -> list[Slot]:
        """The standard fields, then the extra ones. Undescribed bytes have no slot."""
        slots, bit = [], 0
        for place, field in enumerate(self.header.point_format.standard_dimensions):
            if place < 3:
                scale, offset = float(self.header.scales[place]), float(self.header.offsets[place])
                slots.append(Slot(AXES[place], bit // 8, field.dtype, None, scale, offset))
            elif field.num_bits < 8:
                bits = range(bit % 8, bit % 8 + field.num_bits)
                slots.append(Slot(field.name, bit // 8, TYPES[0], bits))
            else:
                slots.append(Slot(field.name, bit // 8, field.dtype))
            bit += field.num_bits
        start = bit // 8
        for descriptor in self.descriptors():
            slots += slots_of(descriptor, start)
            start += size_of(descriptor)
        return slots

    def descriptors(self) -> list[Any]:
        """The entries of all Extra Bytes records that the points have room for, named apart."""
        layout = self.header.point_format
        room, taken = self.records.shape[1] - layout.num_standard_bytes, reserved_names(layout)
        descriptors: list[Any] = []
        for record in self._variable_records(*EXTRA_BYTES):
            data = bytearray(record.record_data_bytes())
            for descriptor in np.frombuffer(data, DESCRIPTOR, len(data) // DESCRIPTOR.itemsize):
                room -= size_of(descriptor)
                if room < 0:
                    return descriptors
                stem = descriptor["name"].partition(b"\0")[0]
                for repeat in count(2):
                    names = {_name_of(descriptor), *(slot.name for slot in slots_of(descriptor, 0))}
                    if taken.isdisjoint(names):
                        break
                    descriptor["name"] = stem[:27] + b"_%d" % repeat
                taken |= names
                descriptors.append(descriptor)
        return descriptors

    def crs(self) -> str | None:
        """The WKT, or else the EPSG code among the GeoTIFF keys."""
        for record in self._variable_records(PROJECTION, WKT):
            if wkt := record.record_data_bytes().decode(errors="replace").strip("\0' \n"):
                return str(wkt)
        for record in self._variable_records(PROJECTION, GEO_KEYS):
            data = record.record_data_bytes()
            entries = struct.iter_unpack("<H4xH", data[8 : len(data) // 8 * 8])
            keys: dict[int, int] = dict(entries)
            projected = keys.get(_MODEL_KEY, int(_PROJECTED_KEY in keys)) == 1
            plan, height = (
                keys.get(_PROJECTED_KEY if projected else _GEOGRAPHIC_KEY, 0),
                keys.get(_VERTICAL_KEY, 0),
            )
            if 1024 <= plan < 32767:  # The rest mean undefined or user-defined.
                return f"EPSG:{plan}+{height}" if 5600 <= height < 32767 else f"EPSG:{plan}"
        return None

    def _variable_records(self, user: str, number: int) -> list[Any]:
        records = [*self.header.vlrs, *(self.header.evlrs or ())]
        return [r for r in records if (r.user_id, r.record_id) == (user, number)]


def slots_of(descriptor: Any, start: int) -> Iterator[Slot]:
    """One slot, or `name_0`, `name_1` and so on for a pair or a triple."""
    if descriptor["type"] == 0:
        return
    more, kind = divmod(int(descriptor["type"]) - 1, 10)
    dtype, options, name = TYPES[kind], descriptor["options"], _name_of(descriptor)
    no_data = descriptor["no_data"].view(f"<{dtype.kind}8").tolist()
    for part in range(more + 1):
        yield Slot(
            f"{name}_{part}" if more else name,
            start + part * dtype.itemsize,
            dtype,
            scale=float(descriptor["scale"][part]) if options & HAS_SCALE else 1.0,
            offset=float(descriptor["offset"][part]) if options & HAS_OFFSET else 0.0,
            no_data=no_data[part] if options & HAS_NO_DATA else None,
        )


def size_of(descriptor: Any) -> int:
    if descriptor["type"] > 30:
        raise ValueError(f"its extra field {_name_of(descriptor)!r} has an unknown type")
    return sum(s.dtype.itemsize for s in slots_of(descriptor, 0)) or int(descriptor["options"])


def reserved_names(layout: Any) -> set[str]:
    """Those that an extra field cannot have, or laspy could not open the file."""
    standard = require("laspy", "io").PointFormat(layout.id)
    return {*AXES, *standard.dimension_names, *standard.dtype().names}


def opaque_format(header: Any, row_bytes: int) -> Any:
    """The header's point format, with all extra bytes as one field that laspy passes through."""
    laspy = require("laspy", "io")
    layout = laspy.PointFormat(header.point_format.id)
    if extra := row_bytes - layout.size:
        kind = laspy.DimensionKind.UnsignedInteger
        layout.dimensions.append(laspy.DimensionInfo("bytes", kind, 8 * extra, extra, False))
    return layout


def differs(first: Column, second: Column) -> NDArray[np.bool_]:
    """Where two columns do. NaN equals NaN."""
    unequal: NDArray[np.bool_] = first != second
    return unequal & ~(np.isnan(first) & np.isnan(second)) if unequal.any() else unequal


def _name_of(descriptor: Any) -> str:
    return str(descriptor["name"].partition(b"\0")[0].decode(errors="replace"))
