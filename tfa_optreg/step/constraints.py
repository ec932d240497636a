"""The constraints that layers put on their variables."""

import functools
from collections.abc import Sequence

from tfa_optreg.rules.base import defines
from tfa_optreg.step import tasks
from tfa_optreg.step.engines import plain
from tfa_optreg.step.formula import Numbers
from tfa_optreg.step.operand import Operand
from tfa_optreg.step.step import Step


def apply(step: Step, operands: Sequence[Operand], numbers: Numbers) -> None:
    for operand in operands:
        if operand.constraint is None:
            continue
        if defines(step.rule, "constrained") or operand.formula.rounds_at_random:
            # A constraint is the user's own code, which XLA might refuse. So no engine is chosen.
            task = functools.partial(tasks.constrain, operand.constraint)
            plain.run_one(step.job(task, operand, numbers), operand.with_gradient(None))
        else:
            weight = step.backend.read(operand.variable)
            step.backend.assign(operand.variable, operand.constraint(weight))
