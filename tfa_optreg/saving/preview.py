"""Lets the step count and the arguments be read while their load still waits for variables."""

from typing import NamedTuple

import numpy as np

from tfa_optreg.protocols import Variable
from tfa_optreg.saving import applying, inventory
from tfa_optreg.saving.saved import ArrayKey, SavedArray, SavedState
from tfa_optreg.steppers.base import Stepper


class _Shown(NamedTuple):
    variable: Variable
    before: np.ndarray
    shown: np.ndarray


class Preview:
    """Assigns the saved counts and arguments at once, although the plan may not restore them."""

    def __init__(self, root: Stepper, saved: SavedState) -> None:
        self._runtime = root.runtime
        self._shown: dict[ArrayKey, _Shown] = {}
        for key, listed in inventory.take(root).scalars.items():
            if key in saved.arrays:
                before = self._runtime.numpy(listed.variable)
                applying.assign(self._runtime, listed.variable, saved.arrays[key])
                shown = self._runtime.numpy(listed.variable)
                self._shown[key] = _Shown(listed.variable, before, shown)

    def take_back(self) -> set[ArrayKey]:
        """Puts the earlier values back, except where the user has set one since. Gives those."""
        set_by_user = set()
        for key, (variable, before, shown) in self._shown.items():
            if self._runtime.numpy(variable) != shown:
                set_by_user.add(key)
            else:
                applying.assign(self._runtime, variable, SavedArray.of(before))
        return set_by_user
