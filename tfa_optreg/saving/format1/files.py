"""Tells a stock optimizer's part of a `.keras` or `.weights.h5` file from one of ours."""

import re
from collections.abc import Iterable

from tfa_optreg.saving.saved import SavedArray
from tfa_optreg.steppers.base import Stepper

# `create_optimizer` gave Keras 3's classes for these names, and their slots are ours.
_WITH_OUR_SLOTS = ("Adagrad", "RMSprop", "Ftrl")


def is_of_stock_optimizer(saved_name: str, own_name: str, stock_classes: Iterable[str]) -> bool:
    """Its state can have our shapes in another order, but the file has its automatic name."""
    if saved_name == own_name:
        return False
    unnumbered = re.sub(r"_\d+$", "", saved_name)
    is_automatic = unnumbered.islower() or unnumbered == "SGD"
    return is_automatic and unnumbered.replace("_", "").lower() in map(str.lower, stock_classes)


def as_ours(saved_name: str, stepper: Stepper, arrays: list[SavedArray]) -> list[SavedArray]:
    """A stock optimizer's arrays in our order, or none if they are not known to serve this one."""
    is_same_rule = re.sub(r"[_\d]", "", saved_name) == stepper.kind.lower()
    options = stepper.settings.options
    has_other_slots = options.use_ema or options.accumulates
    if stepper.kind not in _WITH_OUR_SLOTS or not is_same_rule or has_other_slots:
        return []
    if stepper.kind != "Ftrl":
        return arrays
    # Keras lists Ftrl's two slots variable by variable, after the count and perhaps the rate.
    scalars = 2 - len(arrays) % 2
    return arrays[:scalars] + arrays[scalars::2] + arrays[scalars + 1 :: 2]
