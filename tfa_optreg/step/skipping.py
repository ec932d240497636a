"""The option `skip_nonfinite`: finding the steps to skip, counting them, and raising alarms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from tfa_optreg import ops
from tfa_optreg.ops import Array
from tfa_optreg.rules.base import Rule
from tfa_optreg.step import tasks
from tfa_optreg.step.formula import Formula
from tfa_optreg.step.options import SKIPPED_STEPS, SKIPS_IN_A_ROW, Options
from tfa_optreg.step.param import Param, with_gradients

if TYPE_CHECKING:
    from tfa_optreg.step.step import Step

SKIPS_THAT_WARN = 10

_NO_RULE = Formula(Rule())


class Alarm(NamedTuple):
    is_due: Array
    message: str
    is_error: bool


def are_gradients_finite(step: Step, params: Sequence[Param]) -> Array:
    """`params` are the step's, with their gradients checked."""
    as_given = [param.gradient for param in with_gradients(step.params)]
    known = step.backend.known_finite(as_given)
    if known is not None:
        return known
    gradients_alone = [_gradient_alone(param) for param in with_gradients(params)]
    sums = step.summed(tasks.zero_if_finite, gradients_alone, {"step": 0.0, "done": 0.0})
    total = sums.get("total", step.backend.read(0.0))
    return step.backend.scalar(ops.equal(total, 0.0))


def _gradient_alone(param: Param) -> Param:
    return Param(_NO_RULE, param.variable, param.dtype, gradient=param.gradient, reads_weight=False)


def count_skip(step: Step, is_skipped: Array) -> None:
    backend = step.backend
    one_if_skipped = ops.cast(is_skipped, ops.dtype(step.shared[SKIPPED_STEPS]))
    backend.increment(step.shared[SKIPPED_STEPS], one_if_skipped)
    if SKIPS_IN_A_ROW not in step.shared:
        return
    in_a_row = (backend.scalar(step.shared[SKIPS_IN_A_ROW]) + 1) * one_if_skipped
    backend.assign(step.shared[SKIPS_IN_A_ROW], in_a_row)
    for alarm in alarms(step.options, in_a_row):
        backend.alarm(alarm.is_due, alarm.message, alarm.is_error)


def alarms(options: Options, in_a_row: Array, steps_since_last_look: int = 1) -> list[Alarm]:
    """What may have to be said after this many skips in a row."""
    cause = (
        "steps in a row were skipped: their gradients hold NaN or infinity. "
        "Check the data, loss and rate."
    )
    was_below = in_a_row - steps_since_last_look < SKIPS_THAT_WARN
    has_just_reached = (in_a_row >= SKIPS_THAT_WARN) & was_below
    found = [Alarm(has_just_reached, f"{SKIPS_THAT_WARN} {cause}", is_error=False)]
    limit = options.max_consecutive_skips
    if limit:
        message = f"max_consecutive_skips: {limit} {cause}"
        found.append(Alarm(in_a_row >= limit, message, is_error=True))
    return found
