"""The values that the core and the backends hand each other."""

from dataclasses import dataclass
from math import inf, prod
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

Array = Any
"""A NumPy array or a PyTorch tensor."""

Layout = tuple[int, int, int]
"""(outer, channels, inner): the sizes before, along and after the channel axis, in memory."""

Order = tuple[int, ...] | None
"""An array's axes from the outermost in memory to the innermost. None is row-major."""

Parameters = tuple[Array | None, Array | None, Array | None, Array | None]
"""(mean, variance, scale, bias). Left out, nothing is tracked, scale is 1 and bias is 0."""


def layout_of(shape: tuple[int, ...], axis: int) -> Layout:
    """Of a row-major array."""
    axis %= len(shape)
    return prod(shape[:axis]), shape[axis], prod(shape[axis + 1 :])


class Update(NamedTuple):
    """running = keep * running + take * batch."""

    keep: float
    take: float
    unbiased: bool
    in_place: bool
    largest: float = inf
    """Set if the running statistics are copies of narrower ones."""


NO_UPDATE = Update(keep=0.0, take=1.0, unbiased=False, in_place=False)


class Activation(NamedTuple):
    """A function applied after the norm. Each backend has its formula and derivative by name."""

    name: str
    """One of relu, leaky_relu, gelu, gelu_tanh and silu."""
    slope: float = 0.0
    """A leaky ReLU's, below zero."""

    @property
    def is_smooth(self) -> bool:
        return self.name not in ("relu", "leaky_relu")


RELU = Activation("relu")


class Signature(NamedTuple):
    """What picks a forward's kernels, and its backward's. The dtypes are names."""

    x: str
    y: str
    residual: str | None = None
    activation: Activation | None = None

    @property
    def is_wide(self) -> bool:
        """Whether the arithmetic is float64 throughout."""
        return "float64" in (self.x, self.y)

    @property
    def kept(self) -> str | None:
        """What the backward needs besides x to know the activation's input: "y" or "residual"."""
        if self.residual is None or self.activation is None:
            return None
        return "y" if self.activation == RELU else "residual"

    @property
    def kept_dtype(self) -> str | None:
        return {None: None, "y": self.y, "residual": self.residual}[self.kept]


class Peers(Protocol):
    """The other holders of the batch's rows."""

    def gather(self, moments: Any) -> Any:
        """Everyone's moments, stacked."""

    def add(self, sums: Any) -> Any:
        """The total of everyone's gradient sums."""


class Clouds(NamedTuple):
    """Which rows and channels share statistics, in instance and group norm."""

    labels: Array
    """Each row's cloud."""
    groups: int
    epsilon: float
    bounds: Array | None = None
    """On a CPU: where each cloud's rows start once they are sorted, and where the last end."""
    places: Array | None = None
    """Where each row goes in that order, unless it is there already."""


@dataclass(slots=True, eq=False, repr=False)
class Reserve:
    """What a backward needs to know about its forward. Opaque to users."""

    signature: Signature
    table: Array
    shape: tuple[int, ...]
    axis: int
    layout: Layout
    batch_statistics: bool
    peers: Peers | None = None
    order: Order = None
    kept: Array | None = None
    """The array that `signature.kept` names."""
    overwritten: str | None = None
    """The name of an input that the backward needs, if `out` was that input."""
    clouds: Clouds | None = None

    def keeping(self, kept: Array | None) -> "Reserve":
        """`dataclasses.replace`, in a quarter of the time."""
        other = Reserve(*_fields_of(self))
        other.kept = kept
        return other

    def __repr__(self) -> str:
        return "<reserve space>"

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        fields = state[1]
        if "precision" in fields:  # Version 0.1 pickled these with a dense.BatchNormOperator.
            old, name = fields, fields["precision"].name
            relu, residual = old["relu_precision"], old["residual_precision"]
            fields = {key: old[key] for key in ("table", "shape", "axis", "batch_statistics")}
            fields["signature"] = Signature(
                name, relu.name if relu else name, residual and residual.name, relu and RELU
            )
            fields["layout"] = layout_of(old["shape"], old["axis"])
            fields["overwritten"] = "x" if old["overwrote_x"] else None
        Reserve.__init__(self, **fields)


_fields_of = attrgetter(*Reserve.__match_args__)
