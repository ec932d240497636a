"""How an optimizer, ours or a stock one, lists the variables of its state."""

import enum
from typing import NamedTuple

from tfa_optreg.protocols import Variable


class Purpose(enum.Enum):
    """What a variable of the state is for. The values are part of the saved format."""

    COUNT = "count"  # The optimizer's steps.
    RATE = "rate"  # The rate, where the host lists it among `variables`.
    SLOT = "slot"  # A weight's, or shared by all.
    TALLY = "tally"  # A count or a random stream that a load can do without.
    CHANGE = "change"  # A change to an `Adjustable` argument.
    HYPER = "hyper"  # A held argument that the host does not list among `variables`.
    ADDED = "added"  # Made by a user's subclass.


class StateVariable(NamedTuple):
    """One variable of an optimizer's state.

    Attributes:
        owner: The weight that it belongs to, or None if it is common to all.
    """

    purpose: Purpose
    name: str
    variable: Variable
    owner: Variable | None = None
