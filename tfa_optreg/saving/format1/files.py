"""Tells a stock optimizer's part of a `.keras` or `.weights.h5` file from one of ours."""

import re
from collections.abc import Iterable


def is_of_stock_optimizer(saved_name: str, own_name: str, stock_classes: Iterable[str]) -> bool:
    """Its state can have our shapes in another order, but the file has its automatic name."""
    if saved_name == own_name:
        return False
    unnumbered = re.sub(r"_\d+$", "", saved_name)
    is_automatic = unnumbered.islower() or unnumbered == "SGD"
    return is_automatic and unnumbered.replace("_", "").lower() in map(str.lower, stock_classes)
