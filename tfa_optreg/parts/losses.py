"""The kind of task that a model was compiled for, as far as the names of its losses tell."""

import re

from tfa_optreg.parts.calls import leaves
from tfa_optreg.protocols import Model

_OF_REGRESSION = re.compile(r"^(mse|mae|mape|msle)$|mean_?(squared|absolute)|huber|log_?cosh")
_OF_SQUARES = re.compile(r"^(mse|mean_?squared_?error)$")
_OF_CLASSIFICATION = re.compile(r"^bce$|crossentropy")


def names_in(model: Model | None) -> list[str]:
    losses = [loss for loss in leaves(getattr(model, "loss", None)) if loss is not None]
    return [_name_of(loss).lower() for loss in losses]


def is_regression(model: Model | None) -> bool:
    return _all_match(model, _OF_REGRESSION)


def is_squared_error(model: Model | None) -> bool:
    return _all_match(model, _OF_SQUARES)


def is_classification(model: Model | None) -> bool:
    return _all_match(model, _OF_CLASSIFICATION)


def _all_match(model: Model | None, pattern: re.Pattern[str]) -> bool:
    names = names_in(model)
    return bool(names) and all(map(pattern.search, names))


def _name_of(loss: object) -> str:
    return loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)
