"""Helpers for averaged weights and for patterns."""

from collections.abc import Iterable
from typing import Any

from tfa_optreg import checks as _checks
from tfa_optreg.parts import paths as _paths
from tfa_optreg.parts import selectors as _selectors
from tfa_optreg.protocols import Model, Variable
from tfa_optreg.training import averages as _averages

__all__ = ["fit_bn", "get_variable_name", "is_variable_matched_by_regexes"]


def fit_bn(model: Model, *fit_args: Any, **fit_kwargs: Any) -> None:
    """Recomputes batch normalization's statistics, which go stale when weights are averaged.

    They become the mean of the batches' own. Nested layers count too, and frozen ones do not. The
    weights and the model's optimizer stay as they are.

    Args:
        model: A built Keras model.
        *fit_args: The data, as for `fit`.
        **fit_kwargs: Further arguments of `fit`, such as `batch_size`.
    """
    _averages.refit_batch_norm(model, fit_args, fit_kwargs)


def get_variable_name(variable: Variable) -> str:
    """The path in which patterns are searched, such as "dense/bias".

    Args:
        variable: One of Keras or of TensorFlow.
    """
    return _paths.path_of(variable)


def is_variable_matched_by_regexes(variable: Variable, regexes: Iterable[str] | str | None) -> bool:
    """Whether any of the patterns is found in the variable's path.

    Args:
        variable: One of Keras or of TensorFlow.
        regexes: One regular expression, several, or None.
    """
    patterns = _checks.clean("regexes", regexes, _selectors.Selectors)
    return _selectors.is_chosen(patterns, variable)
