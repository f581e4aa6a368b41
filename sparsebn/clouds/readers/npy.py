"""NumPy's `.npy`: a structured array, or a matrix that starts with x, y and z."""

from pathlib import Path
from tokenize import TokenError

import numpy as np

from sparsebn.clouds.npy_header import claimed_bytes
from sparsebn.clouds.readers.columns import Columns, columns_of


def read_npy(path: Path, names: list[str] | None) -> Columns:
    try:
        with path.open("rb") as file:
            if (claimed := claimed_bytes(file) or 0) > (size := path.stat().st_size):
                raise ValueError(f"it has {size:,} of {claimed:,} bytes")
            table = np.lib.format.read_array(file, allow_pickle=False)
    except (ValueError, OverflowError, SyntaxError, TokenError, TypeError) as error:
        raise ValueError(f"it is truncated, pickled or not .npy ({error})") from error
    return columns_of(table, names)
