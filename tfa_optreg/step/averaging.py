"""The option `use_ema`. Its average is kept by a wrapper's rule, `KerasAverage`."""

from collections.abc import Sequence

from tfa_optreg.ops import Array
from tfa_optreg.rules.averages import KerasAverage
from tfa_optreg.rules.base import Rule, WrapperRule
from tfa_optreg.step import tasks
from tfa_optreg.step.formula import Formula, constant_numbers
from tfa_optreg.step.operand import Operand
from tfa_optreg.step.slots import EMA
from tfa_optreg.step.step import Step, entry_point


def update_averages(step: Step, operands: Sequence[Operand], step_number: Array) -> None:
    rule = _average_rule(step)
    numbers = constant_numbers(rule) | {"step": step_number, "done": step_number, "seed": step.seed}
    averages = [_with_average_as_slot(operand, rule) for operand in operands]
    step.run(tasks.follow, averages, numbers)


@entry_point
def assign_averages(step: Step) -> None:
    """Overwrites the weights with their averages."""
    rule = _average_rule(step)
    done = step.backend.read(step.count)
    numbers = constant_numbers(rule) | {"step": done, "done": done, "seed": step.seed}
    averages = [_with_average_as_slot(operand, rule) for operand in step.operands]
    step.run(tasks.to_evaluation, averages, numbers)


def _average_rule(step: Step) -> WrapperRule:
    options = step.options
    return KerasAverage(
        options.ema_momentum, options.ema_overwrite_frequency, step.ema_copies_first
    )


def _with_average_as_slot(operand: Operand, rule: Rule) -> Operand:
    formula = Formula(rule, rounds_at_random=operand.formula.rounds_at_random)
    slots = {"average": operand.option_slots[EMA], **operand.tallies()}
    return Operand(formula, operand.variable, operand.dtype, slots=slots)
