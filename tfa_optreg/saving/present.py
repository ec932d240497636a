"""`PresentState`: what an optimizer has now, as plain data for `plan.py`."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tfa_optreg.saving.identity import Description
from tfa_optreg.saving.saved import ArrayKey


class PresentArray(NamedTuple):
    """A variable of the state. Its key has no owner, since owners are indices of saved variables.

    Attributes:
        is_optional: Whether the rest can be restored without it.
    """

    key: ArrayKey
    shape: tuple[int, ...]
    is_optional: bool = False


@dataclasses.dataclass(frozen=True)
class PresentVariable:
    """A weight, and the state that it has.

    Attributes:
        link: The index of the saved variable that it is, if the file itself says so.
        fingerprint: In the weight's own type. None where it is not needed.
        is_trained: False for one that has state, but is frozen.
    """

    path: str
    description: Description
    link: int | None = None
    fingerprint: np.ndarray | None = None
    arrays: Sequence[PresentArray] = ()
    is_trained: bool = True


@dataclasses.dataclass(frozen=True)
class PresentState:
    """A tree of optimizers.

    Attributes:
        variables: Those that have state.
        others: The model's other variables. They are listed so that their saved slots are not
            matched by name to a variable that looks like them.
        shared: The slots that are common to all variables.
    """

    kinds: Sequence[str]
    variables: Sequence[PresentVariable]
    others: Sequence[PresentVariable] = ()
    shared: Sequence[PresentArray] = ()
    knows_model: bool = True
