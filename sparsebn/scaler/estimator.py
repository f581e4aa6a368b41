"""What scikit-learn asks of a transformer, without needing scikit-learn."""

import inspect
import sys
from typing import Any, Self

from sparsebn.extras import require

_OUTPUTS = ("default", "pandas")


def not_fitted(message: str) -> ValueError:
    """A ValueError: scikit-learn's own kind, if the program uses scikit-learn."""
    exceptions = sys.modules.get("sklearn.exceptions")
    kind: type[ValueError] = exceptions.NotFittedError if exceptions else ValueError
    return kind(message)


class Transformer:
    """Its constructor only stores its arguments under their own names, so it can be cloned."""

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The constructor's arguments.

        Parameters
        ----------
        deep : bool
            Has no effect, since no argument is an estimator.

        Returns
        -------
        dict

        Examples
        --------
        >>> from sparsebn import Scaler
        >>> Scaler(["z"]).get_params()
        {'features': ['z'], 'by': None, 'shared': (), 'dtype': None, 'with_mean': True}
        """
        return {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}

    def set_params(self, **params: Any) -> Self:
        """Change the constructor's arguments for the next `fit`.

        Parameters
        ----------
        **params
            Any of them, by name.

        Returns
        -------
        self

        Examples
        --------
        >>> from sparsebn import Scaler
        >>> Scaler().set_params(by="flight")
        Scaler(by='flight')
        """
        if unknown := sorted(params.keys() - (known := self.get_params())):
            raise ValueError(f"params has {unknown}, which are not among {list(known)}")
        vars(self).update(params)
        return self

    def set_output(self, *, transform: str | None = None) -> Self:
        """Choose what `transform` returns for a matrix.

        Parameters
        ----------
        transform : {"default", "pandas"}, optional
            "pandas" makes it a DataFrame. Left out, the choice stays as it is.

        Returns
        -------
        self

        Examples
        --------
        >>> from sparsebn import Scaler
        >>> Scaler().set_output(transform="pandas").fit_transform([[1], [3]])
            x0
        0 -1.0
        1  1.0
        """
        if transform is not None:
            # scikit-learn's `clone` copies the attribute of this name.
            self._sklearn_output_config = {"transform": _checked_output(transform)}
        return self

    def __sklearn_tags__(self) -> Any:
        utils = require("sklearn.utils", "test")
        return utils.Tags(
            estimator_type=None,
            target_tags=utils.TargetTags(required=False),
            transformer_tags=utils.TransformerTags(["float64", "float32", "float16"]),
            input_tags=utils.InputTags(allow_nan=True),
        )

    def __repr__(self) -> str:
        defaults = inspect.signature(type(self)).parameters
        changed = [
            f"{name}={value!r}"
            for name, value in self.get_params().items()
            if repr(value) != repr(defaults[name].default)
        ]
        return f"{type(self).__name__}({', '.join(changed)})"

    def _wants_frames(self) -> bool:
        sklearn = sys.modules.get("sklearn")
        everywhere = sklearn.get_config()["transform_output"] if sklearn else "default"
        chosen = getattr(self, "_sklearn_output_config", {}).get("transform", everywhere)
        return _checked_output(chosen) == "pandas"


def _checked_output(transform: Any) -> str:
    if not isinstance(transform, str) or transform not in _OUTPUTS:
        raise ValueError(f"set_output's transform is {transform!r}, but must be one of {_OUTPUTS}")
    return transform
