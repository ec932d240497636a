"""Lists what an optimizer's next step may branch on."""

from collections.abc import Sequence
from typing import Any

from tfa_optreg.core.arguments import Arguments
from tfa_optreg.core.settings import Settings
from tfa_optreg.core.state import State
from tfa_optreg.step import fused, step, tasks
from tfa_optreg.step.deciders import Deciders
from tfa_optreg.step.values import Adjustable, is_function


def are_needed(settings: Settings, state: State) -> bool:
    """Whether a rule's step branches at all. One that does not need never wait for its device."""
    options, rule = settings.options, settings.rule
    has_kernel = type(rule) in fused.TABLE and fused.TABLE[type(rule)].torch is not None
    if has_kernel or options.skip_nonfinite or options.accumulates or rule._branching_slots:
        return True
    return any(item.copies for item in state.items.values())


def of(arguments: Arguments, state: State, count: Any) -> Deciders:
    """Those of one optimizer, whose schedules follow `count`."""
    values, variables = [], list(state.shared.values())
    for value in arguments.for_step().values():
        values += list(value) if isinstance(value, Adjustable) else [value]
    for item in state.items.values():
        values += [item.factor, *(argument.offset for argument in item.per_variable)]
        slots = item.slots | item.option_slots
        names = (tasks.COUNT, step.SEEN, *item.recipe.rule._branching_slots)
        variables += [slots[name] for name in names if name in slots]
    distinct = {
        id(value): value for value in values if value is not None and not isinstance(value, float)
    }.values()
    functions = [(value, count) for value in distinct if is_function(value)]
    variables += [value for value in distinct if not is_function(value)]
    return Deciders(variables, functions, [], tasks.widest(state.items.values()))


def joined(parts: Sequence[Deciders], counts: Sequence[Any], gradients: Sequence[Any]) -> Deciders:
    """Those of a tree of optimizers."""
    variables = [*counts, *(variable for part in parts for variable in part.variables)]
    functions = [function for part in parts for function in part.functions]
    dtype = "float64" if any(part.dtype == "float64" for part in parts) else "float32"
    return Deciders(variables, functions, list(gradients), dtype)
