"""Whose turn it is. A rule with a period does a variable's costly work only once in so many steps.

Each such variable has a wait: the number of its steps before its next turn. It is an integer, and
saved with the state, so that a turn never depends on the order of the variables or on rounding.
"""

import collections
import math

from tfa_optreg import ops
from tfa_optreg.ops import Array
from tfa_optreg.step.formula import Formula, Numbers


class Rota:
    """Shares out the turns, so that each step of a period has about as many weights to move."""

    def __init__(self) -> None:
        self._weights: collections.Counter[tuple[int, int]] = collections.Counter()

    def first_wait(self, formula: Formula) -> int:
        period = formula.period
        wait = min(_far_apart(period), key=lambda wait: self._weights[period, wait])
        self._weights[period, wait] += math.prod(formula.rule.variable_shape)
        return wait


def _far_apart(period: int) -> list[int]:
    """The waits in the order 0, 4, 2, 6, 1, ..., so that the model can settle after each turn."""
    return sorted(range(period), key=lambda wait: f"{wait:b}"[::-1])


def is_due(wait: Array) -> Array:
    return wait <= 0


def numbers_for(wait: Array, period: int, done: Array) -> Numbers:
    """What the rule is told, of a variable that has taken `done` steps."""
    is_turn = is_due(wait)
    batches = ops.minimum(done + 1, period)  # The first turn may come early.
    return {"_is_turn": is_turn, "_batches": ops.where(is_turn, batches, 0.0)}


def next_wait(wait: Array, period: int) -> Array:
    shortened = ops.minimum(wait, period)  # A loaded one may be from a longer period.
    return ops.where(is_due(wait), period, shortened) - 1
