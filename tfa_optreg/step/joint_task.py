"""The update, the metrics and the average of `use_ema` as one task, which spares reads of memory.

That suits a variable whose update is all that moves it, on an engine that gains from it. For any
other, `order.py` takes the three in turn.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tfa_optreg import ops
from tfa_optreg.step import averaging, tasks
from tfa_optreg.step.formula import Numbers
from tfa_optreg.step.operand import Operand
from tfa_optreg.step.step import Step
from tfa_optreg.step.tasks import Sums, Task


class Outcome(NamedTuple):
    """What `run_where_it_suits` has done.

    Attributes:
        sums: Those of `tasks.measured_update` over the updated operands, if the step is measured.
        left: The operands that are still to be updated.
    """

    sums: Sums
    left: Sequence[Operand]


def run_where_it_suits(step: Step, operands: Sequence[Operand], numbers: Numbers) -> Outcome:
    if not step.metric_totals and not step.options.use_ema:
        return Outcome({}, operands)
    task: Task = tasks.measured_update if step.metric_totals else tasks.update
    if step.options.use_ema:
        task, numbers = averaging.after(task, step, numbers)

    suited, left = [], []
    for operand in operands:
        if _only_update_moves(step, operand) and _engine_gains(step, task, operand, numbers):
            suited.append(_with_slots(step, operand))
        else:
            left.append(operand)
    return Outcome(step.summed(task, suited, numbers), left)


def _only_update_moves(step: Step, operand: Operand) -> bool:
    is_dense = step.backend.values_of(operand.gradient) is operand.gradient
    is_certain = operand.condition is None and not operand.is_float8_scale
    is_rounded_later = ops.dtype(operand.variable) != operand.dtype
    return is_dense and is_certain and not is_rounded_later and operand.constraint is None


def _engine_gains(step: Step, task: Task, operand: Operand, numbers: Numbers) -> bool:
    job = step.job(task, operand, numbers)
    return step.engine.gains_from_joining(job, _with_slots(step, operand))


def _with_slots(step: Step, operand: Operand) -> Operand:
    return averaging.with_average_among_slots(operand) if step.options.use_ema else operand
