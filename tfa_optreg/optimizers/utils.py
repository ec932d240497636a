"""Helpers for averaged weights and for patterns."""

from collections.abc import Iterable
from typing import Any

from tfa_optreg.core.runtime import path_of
from tfa_optreg.rules.arguments import Patterns, clean, matches
from tfa_optreg.training import batch_norm

__all__ = ["fit_bn", "get_variable_name", "is_variable_matched_by_regexes"]


def fit_bn(model: Any, *fit_args: Any, **fit_kwargs: Any) -> None:
    """Recomputes batch normalization's statistics, which go stale when weights are averaged.

    They become the mean of the batches' own over the data, which is given as to `fit`. Nested layers
    count too, and frozen ones do not. The weights and the model's optimizer stay as they are.
    """
    batch_norm.refit(model, fit_args, fit_kwargs)


def get_variable_name(variable: Any) -> str:
    """The path in which patterns are searched, such as "dense/bias"."""
    return path_of(variable)


def is_variable_matched_by_regexes(variable: Any, regexes: Iterable[str] | str | None) -> bool:
    """Whether any of the patterns is found in the variable's path."""
    return matches(clean("regexes", regexes, Patterns), path_of(variable))
