"""The part of a rule that concerns all variables together: its shared slots."""

from collections.abc import Sequence

from tfa_optreg import ops
from tfa_optreg.ops import Array
from tfa_optreg.rules.base import State, defines
from tfa_optreg.step import tasks
from tfa_optreg.step.formula import Formula, Numbers
from tfa_optreg.step.operand import Operand
from tfa_optreg.step.perform import SHARED
from tfa_optreg.step.step import Step


def update(step: Step, operands: Sequence[Operand], numbers: Numbers) -> Numbers:
    """Runs `measure` and `update_shared`, and gives the numbers that have changed."""
    sums = step.summed(tasks.measure, operands, numbers) if defines(step.rule, "measure") else {}
    arrays = step.backend.as_arrays(numbers, step.dtype)
    rule = Formula(step.rule).bind(arrays)
    changed = rule.update_shared(sums, _values(step, arrays), arrays["done"] + 1)
    for name, value in changed.items():
        slot = step.shared[name]
        step.backend.assign(slot, ops.cast(value, ops.dtype(slot)))
    return {SHARED + name: value for name, value in changed.items()}


def effective_rate(step: Step, numbers: Numbers) -> Array:
    """The rate that the rule has used, which may depend on its shared slots."""
    arrays = step.backend.as_arrays(numbers, step.dtype)
    rule = Formula(step.rule).bind(arrays)
    return rule.effective_rate(_values(step, arrays), arrays["step"])


def _values(step: Step, numbers: Numbers) -> State:
    return {slot.name: numbers[SHARED + slot.name] for slot in step.rule.shared_slots()}
