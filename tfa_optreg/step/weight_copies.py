"""Slots that start as a copy of their weight, such as an average."""

from collections.abc import Sequence

from tfa_optreg import ops
from tfa_optreg.ops import Array
from tfa_optreg.rules.base import delay_of
from tfa_optreg.step.backends.base import is_any
from tfa_optreg.step.operand import Operand
from tfa_optreg.step.step import Step


def renew_at_first_step(step: Step, operands: Sequence[Operand], done: Array) -> None:
    """Copies a weight again at its first step. It may have been loaded since it was built.

    `done` is how many steps the optimizer has taken.
    """
    copied = [operand for operand in operands if operand.weight_copies]
    if not copied:
        return
    delay = delay_of(step.rule)
    is_first = ops.equal(step.own_counts(copied, done - delay), 0) & (done >= delay)

    def renew() -> None:
        for index, operand in enumerate(copied):
            slots = {**operand.slots, **operand.option_slots}
            for name in operand.weight_copies:
                step.backend.copy_if(is_first[index], operand.variable, slots[name])

    step.backend.when(is_any(is_first), renew)
