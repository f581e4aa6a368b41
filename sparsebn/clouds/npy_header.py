"""The size that an `.npy` says it has, to be checked before any memory is taken for it."""

from math import prod
from typing import IO

from numpy.lib import format as npy


def claimed_bytes(file: IO[bytes]) -> int | None:
    """None for pickled objects, which `read_array` refuses. It leaves the file at its start."""
    short = npy.read_magic(file) == (1, 0)
    shape, _, dtype = (npy.read_array_header_1_0 if short else npy.read_array_header_2_0)(file)
    size = file.tell() + prod(shape) * dtype.itemsize
    file.seek(0)
    return None if dtype.hasobject else size
