"""Multipliers of the rate for fine-tuning."""

from collections.abc import Hashable
from typing import Any

from tfa_optreg.checks import InRange


def layerwise_decay(layers: Any, factor: float) -> dict[Hashable, float]:
    """`lr_multipliers` with the full rate for the last layer, and less for each earlier one.

    Args:
        layers: A model, or a list from input to output of layers, nested models, patterns, or
            lists of layers that share a rate. Built layers without weights do not count.
        factor: Each layer's rate over the next one's, usually 0.65 to 0.95.
    """
    factor = InRange(0, 1).clean("factor", factor)
    given = getattr(layers, "layers", layers)
    if isinstance(layers, str) or not hasattr(given, "__iter__"):
        raise TypeError(f"layers must be a model or a list of layers. Received: layers={layers!r}")
    levels = [level for level in given if not _is_without_weights(level)]
    multipliers: dict[Hashable, float] = {}
    for index, level in enumerate(levels):
        key = tuple(level) if isinstance(level, list | tuple) else level
        later_levels = len(levels) - 1 - index
        multipliers[key] = factor**later_levels
    return multipliers


def _is_without_weights(level: Any) -> bool:
    return getattr(level, "built", False) and not level.weights
