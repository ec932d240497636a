"""The update, the metrics and the average of `use_ema` as one task, which reads each weight once.

That suits a variable whose update is all that moves it, on an engine that makes one loop of a task.
For any other, `order.py` takes the three in turn.
"""

from collections.abc import Sequence

from tfa_optreg import ops
from tfa_optreg.step import averaging, tasks
from tfa_optreg.step.formula import Numbers
from tfa_optreg.step.operand import Operand
from tfa_optreg.step.step import Step
from tfa_optreg.step.tasks import Sums, Task


def split(
    step: Step, operands: Sequence[Operand], numbers: Numbers
) -> tuple[list[Operand], list[Operand]]:
    """The operands that take one pass, and the others."""
    if not step.metric_totals and not step.options.use_ema:
        return [], list(operands)
    task, numbers = _task_and_numbers(step, numbers)
    in_one_pass, others = [], []
    for operand in operands:
        if _only_update_moves(step, operand) and _is_one_loop(step, task, operand, numbers):
            in_one_pass.append(operand)
        else:
            others.append(operand)
    return in_one_pass, others


def update(step: Step, operands: Sequence[Operand], numbers: Numbers) -> Sums:
    """Gives the sums of `tasks.measured_update`, if the step is measured."""
    task, numbers = _task_and_numbers(step, numbers)
    return step.summed(task, [_with_slots(step, operand) for operand in operands], numbers)


def _only_update_moves(step: Step, operand: Operand) -> bool:
    is_dense = step.backend.values_of(operand.gradient) is operand.gradient
    is_certain = operand.condition is None and not operand.is_float8_scale
    is_rounded_later = ops.dtype(operand.variable) != operand.dtype
    return is_dense and is_certain and not is_rounded_later and operand.constraint is None


def _is_one_loop(step: Step, task: Task, operand: Operand, numbers: Numbers) -> bool:
    job = step.job(task, operand, numbers)
    return step.engine.makes_one_loop(job, _with_slots(step, operand))


def _task_and_numbers(step: Step, numbers: Numbers) -> tuple[Task, Numbers]:
    task = tasks.measured_update if step.metric_totals else tasks.update
    if not step.options.use_ema:
        return task, numbers
    return averaging.after(task, step, numbers)


def _with_slots(step: Step, operand: Operand) -> Operand:
    return averaging.with_average_among_slots(operand) if step.options.use_ema else operand
