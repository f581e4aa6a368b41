"""The forward that `convert` gives spconv's `SparseSequential`.

spconv skips dense modules when a tensor has no rows. A rank that skipped a synchronized layer
would leave the others waiting, so a sequence that holds one skips nothing. Declaring the layer a
`SparseModule` instead would make Pointcept's containers hand it the wrong features.
"""

import sys
from functools import cache
from itertools import groupby
from typing import Any

from torch import nn

from sparsebn.torch.base import Layer, Unscriptable
from sparsebn.torch.blending import become, blend, class_of
from sparsebn.torch.fusion import run_modules
from sparsebn.torch_internals import children_of


class SparseFusing(Unscriptable, nn.Module):
    def forward(self, input: Any) -> Any:
        return _call_every_module(self, input)


def is_spconv_sequence(module: nn.Module) -> bool:
    """Whether the module still has the forward of spconv's `SparseSequential`."""
    sequential = getattr(sys.modules.get("spconv.pytorch.modules"), "SparseSequential", None)
    return sequential is not None and type(module).forward is sequential.forward


def takes_sparse_tensors(model: nn.Module) -> bool:
    modules = sys.modules.get("spconv.pytorch.modules")
    return modules is not None and any(map(modules.is_spconv_module, model.modules()))


def is_synchronized(model: nn.Module) -> bool:
    return any(isinstance(module, Layer) and module.synchronized for module in model.modules())


def expect_sequences() -> None:
    """Look out for a sequence that a loose synchronized layer is put into later.

    A layer that is skipped never runs, so it cannot see to that itself. This takes a global hook,
    which only a process with both spconv and such a layer gets.
    """
    if "spconv" in sys.modules:
        _add_hook()


@cache
def _add_hook() -> None:
    nn.modules.module.register_module_module_registration_hook(_keep_synchronized)


def _keep_synchronized(parent: nn.Module, _name: str, child: nn.Module | None) -> None:
    if child is not None and is_spconv_sequence(parent) and is_synchronized(child):
        become(parent, blend(SparseFusing, class_of(parent)))


def _call_every_module(sequence: nn.Module, input: Any) -> Any:
    """Version 0.1 pickled this, by name, as the `forward` of a sequence."""
    spconv = sys.modules["spconv.pytorch"]
    for sparse, modules in groupby(children_of(sequence).values(), spconv.modules.is_spconv_module):
        if sparse:
            for module in modules:
                input = module(input)
        elif not isinstance(input, spconv.SparseConvTensor):
            input = run_modules(modules, input)
        elif len(input.indices) or is_synchronized(sequence):
            input = input.replace_feature(run_modules(modules, input.features))
    return input
