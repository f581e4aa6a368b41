"""What the core asks of a backend, and the per-channel tables that pass between them.

    moments > finalize > normalize          gradient_sums > input_gradient

Every array that reaches a pass has been checked and is contiguous, with shape (outer, C, inner)
up to a reshape. Per-channel data is a matrix with one column a channel and the rows named here.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple, Protocol

from sparsebn.dtypes import Precision, precision_of

Array = Any
"""A NumPy array or a PyTorch tensor."""

Layout = tuple[int, int, int]
"""(outer, channels, inner): the sizes before, along and after the channel axis, in memory."""

Order = tuple[int, ...] | None
"""An array's axes from the outermost in memory to the innermost. None is row-major."""

# Moments, float64. The mean is PIVOT + OFFSET: in two parts it survives any number of merges.
COUNT, PIVOT, OFFSET, VARIANCE = range(MOMENT_ROWS := 4)

# A forward's table, float64: the moments it used, then these. It is all that backward needs.
INVSTD, SCALE, BIAS = range(MOMENT_ROWS, TABLE_ROWS := 7)

# A forward's report, in the statistics dtype.
MEAN_OUT, VARIANCE_OUT, USED_MEAN, USED_INVSTD, USED_VARIANCE = range(REPORT_ROWS := 5)

# Gradient sums, float64, of 1, d = x - mean, the gated y_grad g, and g * d. Shards add up.
SUM_1, SUM_D, SUM_G, SUM_GD = range(SUM_ROWS := 4)


class Parameters(NamedTuple):
    """Per-channel vectors. Left out, scale is 1, bias is 0 and nothing is tracked."""

    mean: Array | None = None
    variance: Array | None = None
    scale: Array | None = None
    bias: Array | None = None


class PlainParameters(Parameters):
    """Those given are contiguous float32 or float64, as they nearly always are."""

    __slots__ = ()


class Update(NamedTuple):
    """running = keep * running + take * batch."""

    keep: float
    take: float
    unbiased: bool
    in_place: bool


NO_UPDATE = Update(keep=0.0, take=1.0, unbiased=False, in_place=False)


class Gate(NamedTuple):
    """A ReLU, which lets the gradient pass where the stored output was positive."""

    output: Array | None
    """None to recompute the output from x."""
    precision: Precision
    """The output's."""


class Peers(Protocol):
    """The other holders of the batch's rows."""

    def gather(self, moments: Any) -> Any:
        """Everyone's moments, stacked."""

    def add(self, sums: Any) -> Any:
        """The total of everyone's gradient sums."""


@dataclass(slots=True, eq=False, repr=False)
class Reserve:
    """What a backward needs to know about its forward. Opaque to users."""

    table: Array
    shape: tuple[int, ...]
    axis: int
    precision: Precision
    batch_statistics: bool
    relu_precision: Precision | None = None
    """The output's precision, if a ReLU was fused."""
    residual_precision: Precision | None = None
    overwrote_x: bool = False
    peers: Peers | None = None

    def __repr__(self) -> str:
        return "<reserve space>"


Finished = tuple[Array, Reserve, Callable[..., Any]]
"""A forward's output, its reserve, and the core's `backward`."""

Recorder = Callable[[Array, Any, Any, Any, Finished], Array]
"""Takes x, scale, bias and residual, and gives the output as autograd knows it."""


class Overlap(Enum):
    NONE = "none"
    EXACT = "exact"
    PARTIAL = "partial"


class Arrays(Protocol):
    """How a backend holds arrays."""

    def adopt(self, array: Any, role: str) -> Array:
        """The caller's array as the passes take it, without a copy where there is one to share."""

    def adopt_vector(self, vector: Any, role: str) -> Array:
        """The same for a parameter, which may be a list."""

    def adopt_table(self, table: Any, role: str) -> Array:
        """The same for a table that the passes made."""

    def adopt_target(self, array: Any, role: str) -> Array:
        """The same for an array that will be written to, so never a copy."""

    def are_plain(self, vectors: Sequence[Any], channels: int, written: bool) -> bool:
        """Whether each is None or needs no adopting. `written` is about the first two."""

    def recorder(self, x: Array, scale: Any, bias: Any, residual: Any) -> Recorder | None:
        """None unless autograd expects to hear of a forward on these."""

    def release(self, array: Array) -> Array:
        """A table, or a part of one, as the kind of array that the caller passed."""

    def memory_order(self, array: Array) -> Order: ...

    def permute(self, array: Array, order: tuple[int, ...]) -> Array: ...

    def is_packed(self, array: Array) -> bool:
        """Whether a pass can take the array as it is."""

    def pack(self, array: Array) -> Array:
        """A packed copy."""

    def empty_like(self, array: Array, dtype: Any) -> Array:
        """A packed array of the same shape, with the dtype of an adopted one."""

    def dtype_for(self, precision: Precision) -> Any: ...

    def stack_rows(self, tables: Sequence[Array]) -> Array: ...

    def overlap(self, first: Array, second: Array) -> Overlap: ...


class Backend(Arrays, Protocol):
    """The four passes and the per-channel step between them."""

    def moments(self, x: Array, layout: Layout, exact: bool) -> Array:
        """One or more parts' moments, stacked. `exact` rules out float32 partial sums."""

    def finalize(
        self,
        channels: int,
        parts: Array | None,
        parameters: Parameters,
        epsilon: float | None,
        update: Update | None,
        precision: Precision,
    ) -> tuple[Array, Array]:
        """Merge `parts`, guard, update the running statistics, and give (table, report).

        Without parts the parameters' statistics are used. Without epsilon their `variance` is
        already an inverse standard deviation. Without an update nothing is guarded.
        """

    def normalize(
        self, x: Array, layout: Layout, table: Array, residual: Array | None, relu: bool, out: Array
    ) -> None: ...

    def gradient_sums(
        self,
        x: Array,
        layout: Layout,
        table: Array,
        y_grad: Array,
        gate: Gate | None,
        recentre: bool,
    ) -> tuple[Array, Array]:
        """The sums, and the gradients of scale and bias as two rows in the statistics dtype.

        `recentre` says that the table's mean stands for the mean of this very x.
        """

    def input_gradient(
        self,
        x: Array,
        layout: Layout,
        table: Array,
        y_grad: Array,
        gate: Gate | None,
        sums: Array | None,
        x_grad: Array,
        residual_grad: Array | None,
    ) -> None:
        """Fill the gradients. Without sums the statistics are constants."""


def largest_statistic(parameters: Parameters, in_place: bool, precision: Precision) -> float:
    """The largest number that fits wherever the updated statistics go."""
    if in_place and parameters.mean is not None and parameters.variance is not None:
        first, second = precision_of(parameters.mean.dtype), precision_of(parameters.variance.dtype)
        return first.largest if first.largest < second.largest else second.largest
    return precision_of(precision.statistics).largest


def order_by_strides(strides: tuple[int, ...]) -> Order:
    """The axis order in which an array with these strides is closest to contiguous."""
    if 0 in strides:  # A broadcast axis is nowhere in memory.
        return None
    order = tuple(sorted(range(len(strides)), key=lambda axis: -abs(strides[axis])))
    return None if order == tuple(range(len(strides))) else order
