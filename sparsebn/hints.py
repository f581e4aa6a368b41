"""Types for public signatures."""

from typing import TYPE_CHECKING, Any, TypeAlias

from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor

    Dense: TypeAlias = NDArray[Any] | Tensor
    """A NumPy array or a PyTorch tensor."""
else:
    Dense = NDArray[Any]
