"""A stand-in for `spconv.pytorch` on a CPU: write `import sparsebn.spconv as spconv`.

The layers have spconv's constructors, attributes, initialization and state keys, so its checkpoints
load as they are. spconv itself is not needed.
"""

from types import SimpleNamespace

from sparsebn.extras import require

require("torch", "torch")

from sparsebn.spconv import conv, modules  # noqa: E402
from sparsebn.spconv.conv import (  # noqa: E402
    ConvAlgo,
    SparseConv2d,
    SparseConv3d,
    SparseInverseConv2d,
    SparseInverseConv3d,
    SubMConv2d,
    SubMConv3d,
)
from sparsebn.spconv.modules import Identity, SparseModule, SparseSequential, ToDense  # noqa: E402
from sparsebn.spconv.tensor import SparseConvTensor  # noqa: E402

# Model code reads the version of the interface, and sets options here that tune spconv's GPU code.
__version__ = "2.3.8"
constants = SimpleNamespace()

__all__ = [
    "ConvAlgo",
    "Identity",
    "SparseConv2d",
    "SparseConv3d",
    "SparseConvTensor",
    "SparseInverseConv2d",
    "SparseInverseConv3d",
    "SparseModule",
    "SparseSequential",
    "SubMConv2d",
    "SubMConv3d",
    "ToDense",
    "conv",
    "modules",
]
