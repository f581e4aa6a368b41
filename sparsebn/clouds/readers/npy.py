"""NumPy's `.npy`: a structured array, or a matrix that starts with x, y and z."""

from pathlib import Path
from tokenize import TokenError

import numpy as np

from sparsebn.clouds.readers.columns import Columns, columns_of


def read_npy(path: Path, names: list[str] | None) -> Columns:
    # Mapping checks the header's claims against the file before any memory is taken. The map gets
    # no name, or a traceback would keep it, and Windows would not let the file be changed.
    try:
        table = np.array(np.lib.format.open_memmap(path, "r"))
    except (ValueError, OverflowError, SyntaxError, TokenError, TypeError) as error:
        raise ValueError(f"it is truncated, pickled or not .npy ({error})") from error
    return columns_of(table, names)
