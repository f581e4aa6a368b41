"""spconv's `SparseSequential` skips dense modules when a tensor has no rows.

A rank that skipped a synchronized layer would leave the others waiting, so a sequence that holds
one gets a forward that skips nothing. Declaring the layer a `SparseModule` instead would make
Pointcept's containers hand it the wrong features.
"""

import sys
from functools import partial
from typing import Any

from torch import nn


def skips_empty_tensors(module: nn.Module) -> bool:
    sequential = getattr(sys.modules.get("spconv.pytorch.modules"), "SparseSequential", None)
    return sequential is not None and type(module).forward is sequential.forward


def stop_skipping(sequence: nn.Module) -> None:
    sequence.forward = partial(_call_every_module, sequence)


def _call_every_module(sequence: nn.Module, input: Any) -> Any:
    spconv = sys.modules["spconv.pytorch"]
    for module in sequence._modules.values():
        assert module is not None
        if isinstance(input, spconv.SparseConvTensor) and not spconv.modules.is_spconv_module(
            module
        ):
            input = input.replace_feature(module(input.features))
        else:
            input = module(input)
    return input
