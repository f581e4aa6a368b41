"""Folds a model's norms into the layers before them, for inference."""

import copy
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from sparsebn.backends.torch_arrays import as_tensor
from sparsebn.folding import fold_batch_norm
from sparsebn.torch.blending import original_of
from sparsebn.torch.conversion import Model, is_plain, modules_of, refit_sequence
from sparsebn.torch_internals import children_of, is_called_plainly, traceable_assert

_DENSE: dict[type, type[nn.Module]] = {
    nn.Linear: nn.BatchNorm1d,
    nn.Conv1d: nn.BatchNorm1d,
    nn.Conv2d: nn.BatchNorm2d,
    nn.Conv3d: nn.BatchNorm3d,
    nn.ConvTranspose1d: nn.BatchNorm1d,
    nn.ConvTranspose2d: nn.BatchNorm2d,
    nn.ConvTranspose3d: nn.BatchNorm3d,
}
"""Each layer, and the norm whose channels are that layer's."""


def fold(model: Model) -> Model:
    """Make a copy for inference in which each norm is folded into the layer before it.

    A norm is folded where it follows a linear layer or a dense, transposed or sparse convolution
    in an `nn.Sequential` or a `SparseSequential`. An identity takes its place. The other norms are
    left as they are, and so are those that use each batch's own statistics or have a hook.

    Parameters
    ----------
    model : nn.Module
        Converted or not. It is left unchanged.

    Returns
    -------
    nn.Module
        The copy, in eval mode.

    Examples
    --------
    >>> fold(nn.Sequential(nn.Conv1d(4, 32, 1, bias=False), nn.BatchNorm1d(32), nn.ReLU()))
    Sequential(
      (0): Conv1d(4, 32, kernel_size=(1,), stride=(1,))
      (1): Identity()
      (2): ReLU()
    )
    """
    groups = (vars(module).get("process_group") for module in modules_of(model))
    folded = copy.deepcopy(model, {id(group): group for group in groups})  # They have no copies.
    folded.eval()
    for sequence in filter(_is_sequence, modules_of(folded)):
        children = children_of(sequence)
        for first, second in pairwise(list(children)):
            if pair := _folded(children[first], children[second]):
                children[first], children[second] = pair[0], pair[1].eval()
    for module in modules_of(folded):
        refit_sequence(module)
    return folded


class RowsOnly(nn.Identity):
    """Stands where a norm was folded into a linear layer, which is right only for [N, C] input."""

    def forward(self, input: Tensor) -> Tensor:
        traceable_assert(
            input.dim() == 2,
            "a norm that takes [N, C, L] input cannot be folded into nn.Linear, whose channels "
            "are last: use the model from before fold()",
        )
        return input


class Shift(nn.Module):
    """Holds the bias for spconv's convolution, which cannot add one in eval mode on a CPU."""

    def __init__(self, bias: nn.Parameter) -> None:
        super().__init__()
        self.bias = bias

    def forward(self, input: Tensor) -> Tensor:
        return input + self.bias.to(input.dtype)


def _folded(layer: Any, norm: Any) -> tuple[nn.Module, nn.Module] | None:
    """The modules that replace these two, if they can be folded."""
    if not is_plain(norm) or norm.training or norm.running_mean is None:
        return None
    found = _output_channels(layer, norm)
    if found is None or not (is_called_plainly(layer) and is_called_plainly(norm)):
        return None
    view, axis, channels = found
    if channels != norm.num_features:
        return None
    weight, bias = map(as_tensor, fold_batch_norm(view, layer.bias, norm, out_axis=axis))
    if not (weight.isfinite().all() and bias.isfinite().all()):
        return None

    # The layer or its weight may be used elsewhere too, so it is replaced rather than changed.
    twin = copy.deepcopy(layer)
    twin.weight.detach().copy_(weight.reshape(layer.weight.shape))
    twin.bias = nn.Parameter(bias, layer.weight.requires_grad)
    if type(layer).__module__.startswith("spconv.") and weight.is_cpu and not layer.conv1x1:
        shift, twin.bias = Shift(twin.bias), None
        return twin, shift
    return twin, RowsOnly() if type(layer) is nn.Linear else nn.Identity()


def _output_channels(layer: Any, norm: nn.Module) -> tuple[Tensor, int, int] | None:
    """The layer's weight as it reads it, the axis of its output channels, and their number."""
    cls = type(layer)
    sparse = _is_spconvs(cls, "SparseConvolution")
    fitting = nn.BatchNorm1d if sparse else _DENSE.get(cls)
    if fitting is None or not isinstance(norm, fitting | nn.SyncBatchNorm):
        return None
    if cls is nn.Linear:
        return layer.weight, 0, layer.out_features
    if not sparse and layer.transposed:
        return layer.weight, 1, layer.out_channels
    if int(getattr(layer, "act_type", 0)):  # The norm comes after an activation.
        return None
    if sparse and layer.conv1x1:  # The same memory is read the other way round.
        return layer.weight.view(layer.in_channels, layer.out_channels), 1, layer.out_channels
    return layer.weight.flatten(1), 0, layer.out_channels


def _is_sequence(module: nn.Module) -> bool:
    cls = original_of(module)
    return cls.forward is nn.Sequential.forward or any(
        _is_spconvs(base, "SparseSequential") and cls.forward is base.forward
        for base in cls.__mro__
    )


def _is_spconvs(cls: type, name: str) -> bool:
    """Whether spconv or our stand-in defines this class, under a base of that name."""
    packaged = cls.__module__.startswith(("spconv.", "sparsebn.spconv."))
    return packaged and any(base.__name__ == name for base in cls.__mro__)
