"""Tasks outside training, such as moving to the weights to evaluate with."""

from tfa_optreg.rules.base import delay_of
from tfa_optreg.step import tasks
from tfa_optreg.step.step import Step, entry_point
from tfa_optreg.step.tasks import Task


@entry_point
def run(step: Step, task: Task) -> None:
    """Performs a task with the numbers of the latest step."""
    count = step.backend.read(step.count)
    numbers = step.numbers(count) | {"done": count - delay_of(step.rule)}
    step.run(task, step.operands, numbers)


@entry_point
def decay_weights(step: Step) -> None:
    """Applies the coming step's `weight_decay` alone, for an optimizer that is not ours."""
    count = step.backend.read(step.count)
    step.run(tasks.decay, step.operands, step.numbers(count + 1))
