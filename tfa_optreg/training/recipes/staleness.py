"""The warning about a model that has got further variables since its recipe was made."""

import weakref
from collections.abc import Hashable, Sequence

from tfa_optreg.hosts import holders
from tfa_optreg.hosts.internals import stepper_of
from tfa_optreg.paths import path_of
from tfa_optreg.protocols import Model
from tfa_optreg.steppers.base import Stepper
from tfa_optreg.training.recipes.survey import Part

_surveyed: weakref.WeakKeyDictionary[Stepper, set[Hashable]] = weakref.WeakKeyDictionary()


def note_parts(stepper: Stepper, parts: Sequence[Part]) -> None:
    _surveyed[stepper] = {stepper.runtime.key(part.variable) for part in parts}


def warn_of_new_variables(model: Model) -> None:
    """Only for the model's own optimizer, because a GAN's are each for a part of it."""
    for optimizer in holders.ours(holders.optimizers_in(getattr(model, "optimizer", None))):
        for stepper in stepper_of(optimizer).steppers():
            _warn_if_stale(stepper, model)


def _warn_if_stale(stepper: Stepper, model: Model) -> None:
    if stepper not in _surveyed:
        return
    key = stepper.runtime.key
    new = [each for each in model.trainable_variables if key(each) not in _surveyed[stepper]]
    if new:
        stepper.warn_once(
            "stale recipe",
            f"The recipe has not seen {list(map(path_of, new[:5]))}, so their rates may be far "
            "off. Call it on this very model, after enable_lora and any other change.",
        )
