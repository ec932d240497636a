"""What a wrapper or groups do on one replica, around the steps of their inner optimizers.

They learn from an inner optimizer's count whether it has really stepped. So accumulation and
skipped steps need no code here.
"""

from collections.abc import Sequence
from typing import Protocol

from tfa_optreg import ops
from tfa_optreg.ops import Array
from tfa_optreg.protocols import Variable
from tfa_optreg.rules.base import WrapperRule, defines, delay_of
from tfa_optreg.step import constraints, tasks, weight_copies
from tfa_optreg.step.backends.base import Backend, is_any
from tfa_optreg.step.slots import OWN_COUNT
from tfa_optreg.step.step import Step, entry_point


class Averager(Protocol):
    """A user's subclass of Addons' `AveragedOptimizerWrapper`. Its method takes a rule's place."""

    def average_op(
        self, var: Variable, average_var: Variable, local_apply_state: dict[str, Array], /
    ) -> object: ...


@entry_point
def prepare(step: Step, count_before: Array) -> None:
    """What must happen before the inner optimizer moves the weights."""
    weight_copies.renew_at_first_step(step, step.operands, count_before)


@entry_point
def follow(step: Step, count_before: Array) -> None:
    """Runs the wrapper's rule, if the inner optimizer has stepped and the rule is due."""
    rule = step.rule
    assert isinstance(rule, WrapperRule)
    count = step.backend.scalar(step.count)
    is_due = _advance_own_counts(step, count_before, count)
    done = count - rule.delay()
    if defines(rule, "is_due"):
        is_due = is_due & is_any(rule.is_due(step.own_counts(step.operands, done)))

    def run_rule() -> None:
        numbers = step.numbers(count) | {"done": done}
        step.run(tasks.follow, step.operands, numbers)
        if not defines(rule, "for_evaluation"):  # A rule that only averages moves no weight.
            constraints.apply(step, step.operands, numbers)

    step.backend.when(is_due, run_rule)


@entry_point
def follow_by_method(step: Step, count_before: Array, averager: Averager) -> None:
    """Calls `average_op` for each variable, if the inner optimizer has stepped."""
    count = step.backend.scalar(step.count)
    has_stepped = _advance_own_counts(step, count_before, count)

    def call_method() -> None:
        for operand in step.operands:
            apply_state = {"iterations": step.backend.read(count_before)}
            averager.average_op(operand.variable, operand.slots["average"], apply_state)

    step.backend.when(has_stepped, call_method)


def _advance_own_counts(step: Step, count_before: Array, count: Array) -> Array:
    """Raises the own counts if there was a step after the rule's delay, and gives whether so."""
    has_stepped = (count > count_before) & (count > delay_of(step.rule))
    own_counts = [
        operand.slots[OWN_COUNT] for operand in step.operands if OWN_COUNT in operand.slots
    ]
    if own_counts:
        one_if_stepped = ops.cast(has_stepped, ops.dtype(own_counts[0]))
        for own_count in own_counts:
            step.backend.increment(own_count, one_if_stepped)
    return has_stepped


def total_of(backend: Backend, counts: Sequence[Variable]) -> Array:
    return sum(backend.scalar(count) for count in counts)


@entry_point
def count_if_any_stepped(step: Step, inner_counts: Sequence[Variable], total_before: Array) -> None:
    """Groups have taken a step if any of their inner optimizers has."""
    has_stepped = total_of(step.backend, inner_counts) > total_before
    step.backend.when(has_stepped, lambda: step.backend.increment(step.count))
