"""The containers, and the marker by which they tell sparse layers from dense ones."""

from collections import OrderedDict, deque
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from sparsebn.spconv.tensor import SparseConvTensor, check_sparse
from sparsebn.torch.fusion import run_modules
from sparsebn.torch_internals import children_of


class SparseModule(nn.Module):
    """The base of modules that take a whole `SparseConvTensor`, rather than its features.

    Parameters
    ----------
    name : str, optional

    Examples
    --------
    >>> class Doubled(SparseModule):
    ...     def forward(self, x):
    ...         return x + x
    >>> is_spconv_module(Doubled())
    True
    """

    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        self.name = name

    def _run_before(self, x: SparseConvTensor, following: deque[nn.Module]) -> Any:
        """Run in a sequence. A layer that also does the next modules' work removes them."""
        return self(x)


def is_spconv_module(module: nn.Module) -> bool:
    """Whether a container hands a module the whole sparse tensor.

    Parameters
    ----------
    module : nn.Module

    Returns
    -------
    bool

    Examples
    --------
    >>> is_spconv_module(SparseSequential()), is_spconv_module(nn.ReLU())
    (True, False)
    """
    return isinstance(module, SparseModule)


class SparseSequential(SparseModule):
    """Runs modules in turn: sparse ones on the tensor, and all others on its features.

    A `BatchNorm1d` and the activation after it run together on sparsebn's kernels. Every module is
    called even when the tensor has no rows, so that all processes reach a synchronized norm.

    Parameters
    ----------
    *args : nn.Module, or one OrderedDict of them
    **kwargs : nn.Module
        More modules, by name.

    Examples
    --------
    >>> import torch
    >>> block = SparseSequential(nn.Linear(1, 8), nn.BatchNorm1d(8), relu=nn.ReLU())
    >>> block(SparseConvTensor.from_dense(torch.rand(1, 3, 1) + 1))
    SparseConvTensor[shape=torch.Size([3, 8])]
    """

    def __init__(self, *args: Any, **kwargs: nn.Module) -> None:
        super().__init__()
        named = len(args) == 1 and isinstance(args[0], OrderedDict)
        for name, module in [*(args[0].items() if named else enumerate(args)), *kwargs.items()]:
            if str(name) in children_of(self):
                raise ValueError(f"two modules are named {name!r}")
            self.add(module, str(name))

    def add(self, module: nn.Module, name: str | None = None) -> None:
        """Append a module.

        Parameters
        ----------
        module : nn.Module
        name : str, optional
            By default, its position.

        Examples
        --------
        >>> block = SparseSequential()
        >>> block.add(nn.ReLU())
        >>> block[0]
        ReLU()
        """
        if not isinstance(module, nn.Module):
            raise TypeError(f"module must be a torch.nn.Module, not {type(module).__name__}")
        if name is None:
            name = str(len(self))
            if name in children_of(self):
                raise KeyError(f"a module is already named {name!r}: pass another name")
        self.add_module(name, module)

    def forward(self, input: Any) -> Any:
        """Run the modules.

        Parameters
        ----------
        input : SparseConvTensor, or whatever the first module takes

        Returns
        -------
        SparseConvTensor, or whatever the last module gives

        Examples
        --------
        >>> import torch
        >>> x = SparseConvTensor.from_dense(-torch.ones(1, 2, 1))
        >>> SparseSequential(nn.ReLU(), ToDense())(x)
        tensor([[[0., 0.]]])
        """
        waiting = deque(self)
        while waiting:
            module = waiting.popleft()
            if not isinstance(input, SparseConvTensor):
                input = module(input)
            elif isinstance(module, SparseModule):
                input = module._run_before(input, waiting)
            else:
                dense = [module]
                while waiting and not is_spconv_module(waiting[0]):
                    dense.append(waiting.popleft())
                input = input.replace_feature(run_modules(dense, input.features, stock=True))
        return input

    def __getitem__(self, idx: int) -> nn.Module:
        return list(self)[idx]

    def __iter__(self) -> Iterator[nn.Module]:
        return iter(children_of(self).values())

    def __len__(self) -> int:
        return len(children_of(self))


class Identity(nn.Identity):
    """Returns what it is given.

    Examples
    --------
    >>> Identity()("anything")
    'anything'
    """


class ToDense(SparseModule):
    """Gives `x.dense()`, so that dense layers can follow in a `SparseSequential`.

    Parameters
    ----------
    name : str, optional

    Examples
    --------
    >>> import torch
    >>> ToDense()(SparseConvTensor.from_dense(torch.ones(1, 3, 2))).shape
    torch.Size([1, 2, 3])
    """

    def forward(self, x: SparseConvTensor) -> Tensor:
        """Fill the grid.

        Parameters
        ----------
        x : SparseConvTensor

        Returns
        -------
        Tensor of shape [batch, channels, *grid]

        Examples
        --------
        >>> import torch
        >>> ToDense()(SparseConvTensor(torch.ones(1, 1), torch.tensor([[0, 1]]), [3], 1))
        tensor([[[0., 1., 0.]]])
        """
        check_sparse(x, "x")
        return x.dense()
