"""Lists what a tree's next step may branch on, for a runtime that fetches it all at once."""

import contextlib
from collections.abc import Sequence

from tfa_optreg.protocols import Gradient, Variable, Varying, is_function
from tfa_optreg.rules.traits import traits_of
from tfa_optreg.step.backends.base import Scope
from tfa_optreg.step.backends.branch_inputs import BranchInputs
from tfa_optreg.step.engines import torch_table
from tfa_optreg.step.operand import widest
from tfa_optreg.step.slots import ACCUMULATED_ROWS, OWN_COUNT
from tfa_optreg.step.varying import SCHEDULE_START, Adjustable, since_start
from tfa_optreg.steppers.base import Stepper


def ahead(root: Stepper, gradients: Sequence[Gradient]) -> Scope:
    """A scope for the step of this optimizer and of all inside it."""
    if not root.runtime.wants_branch_inputs() or not _branches(root):
        return contextlib.nullcontext()
    steppers = root.steppers()
    variables = [node.iterations for node in root.tree()]
    functions = []
    for stepper in steppers:
        variables += _state_to_branch_on(stepper)
        steering = stepper.arguments.steering()
        variables += steering.values()
        for value in _varying_values(stepper):
            if is_function(value):
                functions.append((value, _scheduled_steps(stepper, steering.get(SCHEDULE_START))))
            else:
                variables.append(value)
    skips = any(stepper.settings.options.skip_nonfinite for stepper in steppers)
    dtype = widest(stepper.state.widest_dtype() for stepper in steppers)
    inputs = BranchInputs(variables, functions, list(gradients) if skips else [], dtype)
    return root.runtime.fetching_ahead(inputs)


def _branches(root: Stepper) -> bool:
    """A step that does not branch need never wait for its device."""
    rule, options = root.settings.rule, root.settings.options
    if type(rule) in torch_table.TABLE:  # Its kernel takes Python's numbers.
        return True
    if root.inners or options.skip_nonfinite or options.accumulates:
        return True
    if any(traits_of(maths).branching_slots for maths in (rule, *options.transforms)):
        return True
    return any(record.layout.weight_copies for record in root.state.records())


def _scheduled_steps(stepper: Stepper, start: Variable | None) -> Variable:
    backend = stepper.runtime.backend()
    return since_start(backend.read(stepper.iterations), start, backend)


def _state_to_branch_on(stepper: Stepper) -> list[Variable]:
    variables = list(stepper.state.shared().values())
    for record in stepper.state.records():
        names = (OWN_COUNT, ACCUMULATED_ROWS, *record.treatment.formula.branching_slots())
        for slots in (record.slots, record.option_slots):
            variables += [slots[name] for name in names if name in slots]
    return variables


def _varying_values(stepper: Stepper) -> list[Varying]:
    """Each variable, schedule and callable among the arguments, once."""
    values: list[Varying] = []
    for value in stepper.arguments.for_step().values():
        values += [value.given, value.change] if isinstance(value, Adjustable) else [value]
    for record in stepper.state.records():
        values.append(record.treatment.multiplier)
        values += [own.offset for own in record.treatment.own_arguments]
    wanted = [value for value in values if value is not None and not isinstance(value, float)]
    return list({id(value): value for value in wanted}.values())
