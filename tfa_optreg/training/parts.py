"""What users ask about a model's parts: `anatomy_of`, and `layerwise_decay` for fine-tuning."""

from collections.abc import Hashable, Iterator, Mapping
from typing import Any

from tfa_optreg import hosts
from tfa_optreg.checks import InRange
from tfa_optreg.parts.anatomy import Anatomy, role_in_words
from tfa_optreg.parts.paths import path_of
from tfa_optreg.parts.reading import holders_by_depth
from tfa_optreg.parts.selectors import Selection
from tfa_optreg.protocols import Model, Variable, is_variable
from tfa_optreg.text import aligned


class ModelAnatomy(Mapping[Variable, Anatomy]):
    """A mapping from each of a model's weights to its `Anatomy`. It prints as a table.

    Args:
        model: A built model of either Keras.
    """

    def __init__(self, model: Model) -> None:
        host = hosts.of_model(model)
        self._model = model  # The anatomies refer to it only weakly.
        self._key = host.backend.key  # Variables themselves cannot be the keys of a dict.
        self._records = host.anatomy_of(model)
        if not self._records:
            raise ValueError("The model has no weights yet. Build it, or call it on some data.")
        self._variables = list(filter(is_variable, host.weights_of(model)))

    def __getitem__(self, variable: Variable) -> Anatomy:
        return self._records[self._key(variable)]

    def __iter__(self) -> Iterator[Variable]:
        return iter(self._variables)

    def __len__(self) -> int:
        return len(self._variables)

    def __repr__(self) -> str:
        rows = [("Variable", "Shape", "Role", "Axes", "Depth")]
        for variable, record in self.items():
            role = role_in_words(record)
            depth = "" if record.depth is None else str(record.depth)
            shape = str(tuple(variable.shape))
            rows.append((path_of(variable), shape, role, _axes_in_words(record), depth))
        return "\n".join(aligned(rows))


def anatomy_of(model: Model) -> ModelAnatomy:
    """What each of a model's weights is: `tfa.anatomy_of(model)[layer.kernel].role`.

    Print it for a table of the roles, axes and depths.

    Args:
        model: A built model of either Keras.
    """
    return ModelAnatomy(model)


def _axes_in_words(record: Anatomy) -> str:
    axes = record.axes
    if axes is None:
        return ""
    words = f"{list(axes.inputs)} -> {list(axes.outputs)}"
    if axes.batch:
        words += f", for each of {list(axes.batch)}"
    return words if axes.groups == 1 else f"{words}, in {axes.groups} groups"


# Multipliers of the rate


def layerwise_decay(layers: Any, factor: float) -> dict[Hashable, float]:
    """`lr_multipliers` with the full rate for the last level, and less for each earlier one.

    Args:
        layers: A built model, whose levels are its stem, each of its blocks and its head. Or the
            levels as a list from input to output, each a selector. Built layers without weights
            do not count.
        factor: Each level's rate over the next one's, usually 0.65 to 0.95.
    """
    factor = InRange(0, 1).clean("factor", factor)
    levels = _levels_of(layers) if hosts.of_model_if_any(layers) else _listed_levels(layers)
    multipliers: dict[Hashable, float] = {}
    for index, level in enumerate(levels):
        later_levels = len(levels) - 1 - index
        multipliers[level] = factor**later_levels
    return multipliers


def _levels_of(model: Model) -> list[Hashable]:
    if not model.built:
        raise ValueError(
            "The model is not built, so its levels cannot be found. Build it, or call it on some "
            "data, before layerwise_decay. Or list the levels yourself."
        )
    return [_as_key(holders) for holders in holders_by_depth(hosts.of_model(model), model)]


def _as_key(holders: list[Any]) -> Hashable:
    """A level of one layer is that layer, so that a caller can replace its factor."""
    if any(map(is_variable, holders)):  # Those cannot be hashed.
        return Selection(tuple(holders))
    return holders[0] if len(holders) == 1 else tuple(holders)


def _listed_levels(layers: Any) -> list[Hashable]:
    given = getattr(layers, "layers", layers)
    if isinstance(layers, str) or not hasattr(given, "__iter__"):
        raise TypeError(f"layers must be a model or a list of layers. Received: layers={layers!r}")
    levels = [level for level in given if not _is_without_weights(level)]
    return list(map(_as_listed_key, levels))


def _as_listed_key(level: Any) -> Hashable:
    if isinstance(level, list | tuple):
        return tuple(map(_as_listed_key, level))
    return _as_key([level])


def _is_without_weights(level: Any) -> bool:
    return not isinstance(level, type) and getattr(level, "built", False) and not level.weights
