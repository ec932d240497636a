"""The option `use_ema`. Its average is kept by a wrapper's rule, `KerasAverage`."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tfa_optreg.ops import Array
from tfa_optreg.rules.averages import KerasAverage
from tfa_optreg.rules.base import Rule, WrapperRule
from tfa_optreg.step import tasks
from tfa_optreg.step.formula import Formula, Numbers, constant_numbers
from tfa_optreg.step.options import EMA
from tfa_optreg.step.param import Param
from tfa_optreg.step.tasks import Inputs, Result, Task

if TYPE_CHECKING:
    from tfa_optreg.step.step import Step

# Beside an update's numbers, those of the average have names that begin with this.
_OWN = "average/"


def update_averages(step: Step, params: Sequence[Param], step_number: Array) -> None:
    rule = _average_rule(step)
    numbers = constant_numbers(rule) | {"step": step_number, "done": step_number, "seed": step.seed}
    averages = [_with_average_as_slot(param, rule) for param in params]
    step.run(tasks.follow, averages, numbers)


def after(update: Task, step: Step, numbers: Numbers) -> tuple[Task, Numbers]:
    """A task that updates a weight and then its average, with the numbers that it needs.

    Its params come from `with_average_among_slots`.
    """
    rule = _average_rule(step)
    of_average = constant_numbers(rule) | {"step": numbers["done"] + 1}
    own_numbers = {_OWN + name: value for name, value in of_average.items()}
    return _UpdateAndAverage(update, Formula(rule)), numbers | own_numbers


def with_average_among_slots(param: Param) -> Param:
    return param._replace(slots={**param.slots, EMA: param.option_slots[EMA]})


@dataclasses.dataclass(frozen=True)
class _UpdateAndAverage:
    """A class and not a closure, so that equal ones share their compiled code."""

    update: Task
    average: Formula

    def __call__(self, formula: Formula, inputs: Inputs) -> Result:
        state = dict(inputs.state)
        old_average = {"average": state.pop(EMA)}
        updated = self.update(formula, inputs._replace(state=state))

        own_names = [name for name in inputs.numbers if name.startswith(_OWN)]
        numbers = {name.removeprefix(_OWN): inputs.numbers[name] for name in own_names}
        numbers["done"] = inputs.numbers["done"] + 1
        averaged = tasks.follow(self.average, Inputs(updated.weight, None, old_average, numbers))
        slots = {**updated.slots, EMA: averaged.slots["average"]}
        return updated._replace(weight=averaged.weight, slots=slots)


def assign_averages(step: Step) -> None:
    """Overwrites the weights with their averages."""
    rule = _average_rule(step)
    done = step.backend.read(step.count)
    numbers = constant_numbers(rule) | {"step": done, "done": done, "seed": step.seed}
    averages = [_with_average_as_slot(param, rule) for param in step.params]
    step.run(tasks.to_evaluation, averages, numbers)


def _average_rule(step: Step) -> WrapperRule:
    options = step.options
    return KerasAverage(
        options.ema_momentum, options.ema_overwrite_frequency, step.ema_copies_first
    )


def _with_average_as_slot(param: Param, rule: Rule) -> Param:
    formula = Formula(rule, rounds_at_random=param.formula.rounds_at_random)
    slots = {"average": param.option_slots[EMA], **param.tallies()}
    return Param(formula, param.variable, param.dtype, slots=slots)
