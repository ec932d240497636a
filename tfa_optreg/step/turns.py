"""Params whose rule has a period: each does its costly work at its own turn, and rests between.

The rule is right by itself, because it branches on `is_turn`. A step settles that branch
beforehand where it can, so that a resting param is plain elementwise maths, which any engine takes.
"""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tfa_optreg.ops import Array
from tfa_optreg.step import tasks
from tfa_optreg.step.formula import Numbers
from tfa_optreg.step.options import WAIT
from tfa_optreg.step.param import Param

if TYPE_CHECKING:
    from tfa_optreg.step.step import Step


class Rota:
    """Shares out the turns, so that the steps of a period have about the same work."""

    def __init__(self) -> None:
        self._work: collections.Counter[tuple[int, int]] = collections.Counter()

    def first_wait(self, param: Param) -> int:
        """How many steps a new param rests before its first turn."""
        period = param.formula.period
        wait = min(range(period), key=lambda wait: self._work[period, wait])
        self._work[period, wait] += _multiplications(param.formula.rule.variable_shape)
        return wait


def _multiplications(shape: tuple[int, ...]) -> int:
    """Roughly, in the product of a kernel with itself."""
    weights = math.prod(shape)
    columns = max(shape[-1], 1)
    return weights * min(columns, weights // columns)


def update(step: Step, params: Sequence[Param], numbers: Numbers) -> None:
    """Runs `tasks.update` for the params, of which any may have a period."""
    backend = step.backend
    periodic = [param for param in params if param.formula.period > 1]
    ready = [param for param in params if param.formula.period == 1]
    if backend.has_stateless_steps or not periodic:  # There, only the rule's branch skips work.
        ready += periodic
    elif backend.is_eager():
        ready += [_settled(param, bool(_is_turn(step, param))) for param in periodic]
    else:
        for param in periodic:
            _update_in_branches(step, param, numbers)
    step.run(tasks.update, ready, numbers)


def _update_in_branches(step: Step, param: Param, numbers: Numbers) -> None:
    def run(is_turn: bool) -> None:
        step.run(tasks.update, [_settled(param, is_turn)], numbers)

    is_turn = _is_turn(step, param)
    step.backend.when(is_turn, functools.partial(run, True))
    step.backend.when(~is_turn, functools.partial(run, False))


def _is_turn(step: Step, param: Param) -> Array:
    return tasks.is_turn_after(step.backend.scalar(param.slots[WAIT]))


def _settled(param: Param, is_turn: bool) -> Param:
    return param._replace(formula=param.formula.by_turn[is_turn])
