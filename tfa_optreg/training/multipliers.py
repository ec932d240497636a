"""Multipliers for fine-tuning."""

from typing import Any

from tfa_optreg.rules.arguments import Number


def layerwise_decay(layers: Any, factor: float) -> dict[Any, float]:
    """`lr_multipliers` that give the last layer the full rate, and each earlier one `factor` times the next one's.

    Args:
        layers: A model, or a list from input to output of layers, nested models, patterns, or lists of layers that
            share a rate. Built layers without weights do not count.
        factor: Usually 0.65 to 0.95.
    """
    factor = Number(0, 1).clean("factor", factor)
    if isinstance(layers, str) or not hasattr(
        given := getattr(layers, "layers", layers), "__iter__"
    ):
        raise TypeError(f"layers must be a model or a list of layers. Received: layers={layers!r}")
    levels = [level for level in given if not getattr(level, "built", False) or level.weights]
    keys = [tuple(level) if isinstance(level, list | tuple) else level for level in levels]
    return {key: factor ** (len(keys) - 1 - index) for index, key in enumerate(keys)}
