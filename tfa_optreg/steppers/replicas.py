"""Turns a stepper's parts into one `Step` for each replica."""

from collections.abc import Sequence

from tfa_optreg.protocols import Gradient, Op
from tfa_optreg.state.record import Record
from tfa_optreg.step import between_steps
from tfa_optreg.step.engines import choice
from tfa_optreg.step.step import Step
from tfa_optreg.step.tasks import Task
from tfa_optreg.steppers.base import Stepper


def steps_for(
    stepper: Stepper, records: Sequence[Record], gradients: Sequence[Gradient] | None = None
) -> list[Step]:
    """One step for each copy of the records' variables that is the caller's to update.

    Inside `strategy.run` that is the caller's own replica, and outside it is every replica.
    """
    runtime = stepper.runtime
    options = stepper.settings.options
    arguments = stepper.arguments.for_step()
    count = stepper.iterations
    pairs = list(zip(records, gradients or [None] * len(records), strict=True))
    compilers = _compilers(stepper)
    steps = []
    for view in runtime.replica_views([record.variable for record in records]):
        backend = runtime.backend(has_skip_limit=bool(options.max_consecutive_skips))
        step = Step(
            backend=backend,
            engine=choice.choose(backend, compilers, stepper.compiled_code),
            rule=stepper.settings.rule,
            options=options,
            arguments=arguments,
            operands=[record.operand(view, gradient) for record, gradient in pairs],
            count=view.copy_of(count),
            shared=view.copies_of(stepper.state.shared()),
            steering=stepper.arguments.steering(),
            ema_copies_first=stepper.host.ema_copies_first,
            metric_totals=view.copies_of(stepper.metric_totals),
        )
        steps.append(step)
    return steps


def _compilers(root: Stepper) -> choice.Compilers:
    wish = joint_jit_compile(root)
    if not wish:
        return choice.Compilers()
    return root.runtime.compilers(loops_in_any_function=wish == "native")


def joint_jit_compile(root: Stepper) -> bool | str:
    """False if any optimizer in the tree has that, or else "native" if any has that."""
    wishes = [stepper.settings.options.jit_compile for stepper in root.steppers()]
    if not all(wishes) or getattr(root.surroundings.model(), "run_eagerly", False):
        return False
    return "native" if "native" in wishes else True


def run_task(stepper: Stepper, task: Task, records: Sequence[Record]) -> Op:
    """Performs a task outside training, on every replica."""
    steps = steps_for(stepper, without_scales(records))
    return stepper.runtime.joined([between_steps.run(step, task) for step in steps])


def without_scales(records: Sequence[Record]) -> list[Record]:
    return [record for record in records if not record.layout.is_float8_scale]
