"""The averaged weights of a whole tree of optimizers."""

from collections.abc import Sequence

from tfa_optreg import ops
from tfa_optreg.protocols import Variable
from tfa_optreg.step import outside_changes, tasks
from tfa_optreg.step.state import NewVariable
from tfa_optreg.step.stepper import Stepper, run_task
from tfa_optreg.step.tasks import Task


def schedule_free(root: Stepper) -> list[Stepper]:
    """The steppers whose rule trains at one point and evaluates at another."""
    return [stepper for stepper in root.steppers() if stepper.rule_defines("for_training")]


def is_at_evaluation_point(root: Stepper) -> bool:
    """False if it cannot be told, as for a user's own rule. All variables switch together."""
    params = [param for stepper in schedule_free(root) for param in stepper.state.trained()[:1]]
    flags = [param.slots.get("evaluating") for param in params]
    return all(flag is not None and root.backend.peek(flag) for flag in flags)


def to_training_point(root: Stepper) -> None:
    _switch(root, tasks.to_training, variables=None)


def to_evaluation_point(root: Stepper, variables: Sequence[Variable] | None = None) -> None:
    _switch(root, tasks.to_evaluation, variables)


def _switch(root: Stepper, task: Task, variables: Sequence[Variable] | None) -> None:
    if root.backend.in_v1_graph():  # No one would run the op.
        return
    for stepper in schedule_free(root):
        params = stepper.state.trained(variables)
        if params:
            with outside_changes.own_move(root):
                run_task(stepper, task, params)


def ema_in_order(root: Stepper) -> list[Variable]:
    """What to swap each unretired variable with. Raises AttributeError without `use_ema`."""
    found = [listed for node in root.tree() for listed in node.ema_averages()]
    if not found:
        raise AttributeError("This optimizer keeps no averages. Pass use_ema=True.")
    key = root.backend.key
    by_owner = {key(listed.owner): listed.variable for listed in found if listed.owner is not None}
    return [
        by_owner[key(variable)] if key(variable) in by_owner else _copy_of(root, variable)
        for variable in root.state.unretired_variables()
    ]


def _copy_of(root: Stepper, variable: Variable) -> Variable:
    """For a variable that has no average. Swapping it with a copy of itself leaves it alone."""
    shape, dtype = ops.shape(variable), ops.dtype(variable)
    wanted = NewVariable(root.name, "copy", variable, shape, dtype, owner=variable)
    with root.backend.creating(beside=variable):
        return root.host.new_variable(wanted)
