"""What the per-channel kernels share. A program takes a block of channels, and all their parts."""

from typing import Any

import triton
import triton.language as tl

from sparsebn.backends.gpu.launch import Dtypes, Step, form_of

PARTS_TILE = tl.constexpr(256)

_PART_ROWS = tl.constexpr(4)  # Of moments and of gradient sums alike.
_THREADS = 64


def for_each_channel(
    kernel: Any,
    dtypes: Dtypes,
    constants: tuple[Any, ...],
    numbers: tuple[Any, ...],
    processors: int | None = None,
) -> Step:
    """`numbers` start with the channels. Merging is float64 work, so it goes to all processors."""
    channels, block = numbers[0], _THREADS
    if processors:
        block = min(triton.next_power_of_2(triton.cdiv(channels, processors)), block)
    form = form_of(kernel, dtypes, (*constants, block), _THREADS)
    return form, triton.cdiv(channels, block), numbers


def with_parts(part_count: int, merging: Step) -> Step:
    form, programs, numbers = merging
    return form, programs, (part_count, *numbers)


@triton.jit
def own_channels(channels: tl.tensor, block: tl.constexpr) -> Any:
    """(channel, which exist, the count). Those that do not repeat the last, so loads are safe."""
    channel = tl.program_id(0) * block + tl.arange(0, block)
    return tl.minimum(channel, channels - 1), channel < channels, channels.to(tl.int64)


@triton.jit
def load_parts(parts: tl.tensor, first: tl.tensor, part_count: tl.tensor, own: tl.tuple) -> Any:
    """The four rows of a tile of parts, each [parts, block], with zeros past the last part."""
    channel = own[0]
    part = (first + tl.arange(0, PARTS_TILE // channel.shape[0]))[:, None]
    start, mask = parts + (channel[None, :] * part_count + part) * _PART_ROWS, part < part_count
    return (
        tl.load(start, mask, 0),
        tl.load(start + 1, mask, 0),
        tl.load(start + 2, mask, 0),
        tl.load(start + 3, mask, 0),
    )


@triton.jit
def load_row(matrix: tl.tensor, row: tl.constexpr, own: tl.tuple) -> Any:
    return tl.load(matrix + row * own[2] + own[0])


@triton.jit
def store_rows(matrix: tl.tensor, own: tl.tuple, rows: tl.tuple) -> None:
    channel, exists, channels = own
    for row in tl.static_range(len(rows)):
        tl.store(matrix + row * channels + channel, rows[row].to(matrix.dtype.element_ty), exists)
