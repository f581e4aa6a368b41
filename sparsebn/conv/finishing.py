"""What happens to a block's sums on their way to the output: the bias, a norm and an activation.

A norm with running statistics is the same line for every row, so applying it here saves a pass
over the output. The result has the same bits as that pass would give.
"""

from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from sparsebn.backends.cpu.activations import FORMULAS, Function
from sparsebn.backends.cpu.coefficients import CENTRE, INTERCEPT, LINE_ROWS, SLOPE, along, fit_line
from sparsebn.backends.cpu.walk import walk_for
from sparsebn.backends.interface import Activation
from sparsebn.jit import (
    LANES,
    LOOKAHEAD,
    Constant,
    Integers,
    Kernel,
    Matrix,
    Table,
    Values,
    get,
    load,
    prefetch,
    store,
)

Floats = NDArray[np.floating[Any]]

_BIAS = LINE_ROWS


class Finish(NamedTuple):
    terms: Floats
    """For each channel, the norm's line and then the convolution's bias."""
    activation: Activation | None = None

    @classmethod
    def plain(cls, channels: int, dtype: Any, bias: Floats | None = None) -> Self:
        terms = np.zeros((LINE_ROWS + 1, channels), dtype)
        terms[SLOPE], terms[_BIAS] = 1, 0 if bias is None else bias
        return cls(terms)

    def with_norm(self, table: NDArray[np.float64]) -> Self | None:
        """Followed by the norm that made `table`, or None if that needs a wider dtype."""
        terms = self.terms.copy()
        return self._replace(terms=terms) if _fit[terms.dtype](table, terms) else None

    @property
    def address(self) -> int:
        """Of the variant of `_finish` to call."""
        formula, dtype = FORMULAS[self.activation and self.activation.name], self.terms.dtype
        return _finish.address((formula.function, dtype, dtype, dtype))

    @property
    def slope(self) -> float:
        return self.activation.slope if self.activation else 0.0


@Kernel
def _fit(table: Table, terms: Matrix) -> int:
    return fit_line(walk_for((0, terms.shape[1], 1), False), table, terms)


@Kernel
def _finish(
    function: Constant[Function],
    sums: Values,
    block: tuple[int, int],
    panel: tuple[int, int, int],
    rows: Integers,
    terms: Matrix,
    slope: float,
    out: Values,
) -> int:
    first, count = block
    column, columns, width = panel
    for place in range(count):
        start = rows[first + place] * terms.shape[1]
        later = rows[first + min(place + LOOKAHEAD, count - 1)] * terms.shape[1]
        for at in range(column, column + columns, LANES):
            prefetch(out, later + at)
            z = load(sums, place * width + at - column, LANES) + get(terms, _BIAS, at)
            z = along((get(terms, CENTRE, at), get(terms, SLOPE, at), get(terms, INTERCEPT, at)), z)
            store(out, start + at, terms.shape[1] - at, function(z, slope))
    return 0
