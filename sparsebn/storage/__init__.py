"""Tensors, layers and scalers in `.npz` files, without pickle. docs/command.md gives the format."""

from sparsebn.coo import SparseCOO
from sparsebn.files import PathLike
from sparsebn.layer import BatchNorm
from sparsebn.scaler import Scaler
from sparsebn.storage.archive import opened, write
from sparsebn.storage.sections import sections_of, unpack


def save(
    path: PathLike, x: SparseCOO | BatchNorm | Scaler, layer: BatchNorm | Scaler | None = None
) -> None:
    """Store a sparse tensor, a layer or a scaler, or a tensor with what normalized it.

    The file appears whole or not at all.

    Parameters
    ----------
    path : str or Path
        Usually ends in ".npz". A file of that name is replaced. A point cloud's suffix, such as
        ".laz", is refused: `write_points` writes those.
    x : SparseCOO, BatchNorm or Scaler
    layer : BatchNorm or Scaler, optional
        Stored beside a SparseCOO, for `load_layer` or `load_scaler`.

    Returns
    -------
    None

    Examples
    --------
    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(f"{folder}/x.npz", SparseCOO([[0, 3]], [[1.0], [5.0]]))
    ...     load(f"{folder}/x.npz")
    SparseCOO(shape=(4, 1), nnz=2, dtype=float64)
    """
    if not isinstance(x, SparseCOO | BatchNorm | Scaler):
        advice = ": write_points takes a PointCloud" if hasattr(x, "xyz") else ""
        raise TypeError(
            f"x must be a SparseCOO, a BatchNorm or a Scaler, not {type(x).__name__}{advice}"
        )
    if layer is not None and not isinstance(x, SparseCOO):
        raise TypeError(f"x must be a SparseCOO if layer is given, not a {type(x).__name__}")
    if layer is not None and not isinstance(layer, BatchNorm | Scaler):
        raise TypeError(f"layer must be a BatchNorm or a Scaler, not {type(layer).__name__}")
    write(path, sections_of(x) if layer is None else sections_of(x, layer), overwrite=True)


def load(path: PathLike) -> SparseCOO | Scaler | BatchNorm:
    """Open a file from `save` or from the command.

    Parameters
    ----------
    path : str or Path
        A damaged file is a ValueError.

    Returns
    -------
    SparseCOO, Scaler or BatchNorm
        The first of these that the file holds.

    Examples
    --------
    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(f"{folder}/scaler.npz", Scaler().fit([[1], [5]]))
    ...     load(f"{folder}/scaler.npz").transform([[7]]).tolist()
    [[2.0]]
    """
    with opened(path) as archive:
        first = next((name for name in ("cloud", "scaler") if name in archive.header), "layer")
        stored: SparseCOO | Scaler | BatchNorm = unpack(archive, first)
        return stored


def load_layer(path: PathLike) -> BatchNorm:
    """Open the layer in a file from `save` or from the command.

    Parameters
    ----------
    path : str or Path

    Returns
    -------
    BatchNorm
        With its settings, its mode and the names of the channels that it was fitted on.

    Examples
    --------
    >>> import tempfile
    >>> x = SparseCOO([[0, 3]], [[1.0], [5.0]], channel_names=["z"])
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(f"{folder}/x.npz", x, BatchNorm(1).fit(x))
    ...     layer = load_layer(f"{folder}/x.npz")
    >>> layer.channel_names, layer.running_mean.tolist()
    (('z',), [3.0])
    """
    with opened(path) as archive:
        layer: BatchNorm = unpack(archive, "layer")
        return layer


def load_scaler(path: PathLike) -> Scaler:
    """Open the scaler in a file from `save` or from the command, even one that holds a tensor too.

    Parameters
    ----------
    path : str or Path

    Returns
    -------
    Scaler

    Examples
    --------
    >>> import tempfile
    >>> x, scaler = SparseCOO([[0, 3]], [[1.0], [5.0]]), Scaler()
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(path := f"{folder}/y.npz", scaler.fit_transform(x), scaler)
    ...     load_scaler(path).inverse_transform(load(path)).values.tolist()
    [[1.0], [5.0]]
    """
    with opened(path) as archive:
        scaler: Scaler = unpack(archive, "scaler")
        return scaler
