"""What every batch-norm layer does when it is called."""

from functools import update_wrapper
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from sparsebn.backends.interface import Activation, Parameters
from sparsebn.coo.containers import BARE
from sparsebn.core.arguments import checked_count
from sparsebn.torch.activations import ActivationLike, activation_from
from sparsebn.torch.containers import unwrap
from sparsebn.torch.distributed import Peers
from sparsebn.torch.eager import Settings
from sparsebn.torch.functional import Input, normalize
from sparsebn.torch_internals import BatchNormBase, state_for

RUNNING = ("running_mean", "running_var")

_STRIDED = torch.strided


class Unscriptable:
    def __prepare_scriptable__(self) -> NoReturn:
        raise TypeError(
            "torch.jit.script cannot compile sparsebn's layers: "
            "call sparsebn.torch.revert(model) first"
        )


class Layer(Unscriptable, BatchNormBase):
    """The layers' base. Its state is exactly PyTorch's, so a class swap converts a layer."""

    stock: ClassVar[type[nn.Module]]
    """The class of PyTorch's that this one stands in for."""
    synchronized: ClassVar[bool] = False
    on_gpus: ClassVar[bool] = True
    """Whether our kernels are the choice on a GPU too."""

    def __init__(self, num_features: int, *arguments: Any, **options: Any) -> None:
        super().__init__(checked_count(num_features, "num_features"), *arguments, **options)

    update_wrapper(__init__, BatchNormBase.__init__)  # To show the installed PyTorch's signature.

    def forward(
        self,
        input: Input,
        residual: Input | Tensor | None = None,
        activation: ActivationLike = None,
    ) -> Input:
        """Compute `activation(norm(input) + residual)` in one pass.

        Parameters
        ----------
        input : Tensor or container
            A tensor with its channels on axis 1, or a sparse container of [N, C] features.
        residual : Tensor or container, optional
            Added before the activation. A container must hold the sites of `input`, in order.
        activation : str, tuple or nn.Module, optional
            "relu", "leaky_relu", ("leaky_relu", slope), "gelu", "gelu_tanh" or "silu", or an
            instance of `nn.ReLU`, `nn.LeakyReLU`, `nn.GELU` or `nn.SiLU`.

        Returns
        -------
        Tensor or container
            Of the same kind and dtype as `input`.

        Examples
        --------
        >>> from sparsebn.torch import BatchNorm
        >>> x = torch.randn(100, 16)
        >>> BatchNorm(16)(x, residual=x, activation=nn.GELU()).shape
        torch.Size([100, 16])
        """
        peers = self._peers() if self.synchronized else None
        return run_layer(self, input, residual, activation, peers, self.on_gpus)  # type: ignore[no-any-return]

    def reset_running_stats(self) -> None:  # The constructor calls this too.
        super().reset_running_stats()
        self._moved(dict(self.named_buffers(recurse=False)))

    def _moved(self, buffers: dict[str, Any]) -> None:
        """Make 16-bit running statistics float32, from the values they had before rounding."""
        for name in RUNNING:
            buffer = getattr(self, name)
            if buffer is not None and not is_lazy(buffer) and buffer.itemsize < 4:
                setattr(self, name, buffers.get(name, buffer).to(buffer.device, torch.float32))

    def _peers(self) -> Peers | None:
        return None


def run_layer(
    layer: Any,
    input: Any,
    residual: Any,
    activation: Any,
    peers: Peers | None = None,
    on_gpus: bool = True,
) -> Any:
    """The forward of one of our layers, or of a stock one."""
    if residual is None and type(input) is Tensor and input.layout is _STRIDED:
        container, x = BARE, input
    else:
        container, x, residual = unwrap(input, residual)
    own, buffers = state_for(layer, x)
    if activation is not None and type(activation) is not Activation:
        activation = activation_from(activation)
    try:  # Module.__getattr__ would take a microsecond for each.
        parameters = buffers["running_mean"], buffers["running_var"], own["weight"], own["bias"]
    except KeyError:  # Pruned or parametrized.
        parameters = layer.running_mean, layer.running_var, layer.weight, layer.bias

    steps, training, momentum = None, layer.training, layer.momentum
    if training and layer.track_running_stats:
        steps = buffers.get("num_batches_tracked")
    elif training or parameters[0] is None:
        training, parameters = True, (None, None, parameters[2], parameters[3])
    settings = training, 0.0 if momentum is None else momentum, layer.eps, activation, peers
    try:
        if momentum is None and steps is not None:
            y = _average(steps, x, parameters, residual, settings, on_gpus)
        else:
            y = normalize(x, parameters, residual, settings, on_gpus, steps)
    except ValueError as error:
        if x.shape[1] != layer.num_features:
            error.args = (f"num_features is {layer.num_features}: {error}",)
        raise
    return y if container is BARE else container.replace(input, y)


def _average(
    steps: Tensor,
    x: Tensor,
    parameters: Parameters,
    residual: Any,
    settings: Settings,
    on_gpus: bool,
) -> Any:
    """A training step that makes the running statistics the plain average of all batches'."""
    mean, variance, weight, bias = parameters
    if mean is None or variance is None:
        return normalize(x, parameters, residual, settings, on_gpus, steps)
    if steps.is_cpu and not torch.compiler.is_compiling():
        settings = True, 1 / (int(steps) + 1), *settings[2:]
        return normalize(x, parameters, residual, settings, on_gpus, steps)

    # Reading the count would make the host wait, and a captured graph would repeat its value.
    latest, settings = (mean.clone(), variance.clone()), (True, 1.0, *settings[2:])
    try:
        return normalize(x, (*latest, weight, bias), residual, settings, on_gpus, steps)
    finally:
        share = steps.clamp(min=1).to(mean.dtype).reciprocal()  # A refused first batch leaves 0.
        mean.lerp_(latest[0], share)
        variance.lerp_(latest[1], share)
