"""The tasks: all that a step computes for one variable, as pure functions of arrays.

An engine runs a task and may compile it. `perform.py` unpacks the inputs and packs the result.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

from tfa_optreg import ops
from tfa_optreg.ops import Array
from tfa_optreg.rules.base import State, defines
from tfa_optreg.step.formula import Formula, Numbers
from tfa_optreg.step.in_parts import update_in_parts
from tfa_optreg.step.slots import ACCUMULATED
from tfa_optreg.step.transforming import Chain

# One variable's parts of some sums over all variables, by the sums' names.
Sums: TypeAlias = Mapping[str, Array]


class Inputs(NamedTuple):
    """What a task is given, all in the working precision."""

    weight: Array
    gradient: Array
    state: State
    numbers: Numbers


class Result(NamedTuple):
    """What a task has changed or measured.

    Attributes:
        weight: None if it stays as it is.
        is_step: Whether the variable's own count should rise.
    """

    weight: Array = None
    slots: Mapping[str, Array] = {}
    sums: Mapping[str, Array] = {}
    is_step: bool = False


Task: TypeAlias = Callable[[Formula, Inputs], Result]


def update(formula: Formula, inputs: Inputs) -> Result:
    """Clips the gradient, and applies the decay and the rule with the transforms around them."""
    weight, gradient, state, numbers = inputs
    rule = formula.bind(numbers)
    chain = Chain(formula, weight, state, numbers)
    gradient = _gradient_for_rule(formula, chain, inputs)

    if formula.needs_move_apart:
        weight, slots = update_in_parts(formula, chain, weight, gradient, state, numbers)
    else:
        if formula.has_option_decay(numbers):
            weight = weight - formula.option_decay_fraction(rule, numbers) * weight
        weight, slots = rule.update(weight, gradient, state, numbers["done"] + 1)
    if formula.has_multiplier and not formula.multiplier_scales_rate:
        weight = inputs.weight + numbers["rate_factor"] * (weight - inputs.weight)

    if formula.has_hook("on_weight"):
        # As with a constraint, a rule may have slots that must obey it too.
        weight, obeying = rule.constrained(weight, state | slots, chain.as_constraint(gradient))
        slots = slots | obeying
    return Result(weight, {**slots, **chain.changed_slots}, is_step=True)


def _gradient_for_rule(formula: Formula, chain: Chain, inputs: Inputs) -> Array:
    clipped = formula.prepared_gradient(inputs.gradient, inputs.numbers)
    return chain.run("on_gradient", clipped, gradient=clipped)


def measured_update(formula: Formula, inputs: Inputs) -> Result:
    """`update`, which also gives the variable's parts of the metrics."""
    weight, gradient, _, numbers = inputs
    result = update(formula, inputs)
    squared_gradient = ops.sum(ops.square(gradient))
    clipvalue = numbers["clipvalue"] if formula.clips_value else None
    clipnorm = numbers["clipnorm"] if formula.clips_norm else None
    exceeded = exceeded_limits(gradient, squared_gradient, clipvalue, clipnorm)
    sums = {
        "squared_gradient": squared_gradient,
        "clipped": sum(exceeded, start=ops.zeros_like(squared_gradient)),
        "squared_move": ops.sum(ops.square(result.weight - weight)),
        "squared_weight": ops.sum(ops.square(weight)),
    }
    return result._replace(sums=sums)


def exceeded_limits(
    gradient: Array, squared_norm: Array, clipvalue: Array, clipnorm: Array
) -> list[Array]:
    """For each limit that is not None, 1 if it clips the gradient, or else 0."""
    flags = []
    if clipvalue is not None:
        flags.append(ops.max(ops.abs(gradient)) > clipvalue)
    if clipnorm is not None:
        flags.append(ops.sqrt(squared_norm) > clipnorm)
    return [ops.cast(flag, ops.dtype(gradient)) for flag in flags]


def follow(formula: Formula, inputs: Inputs) -> Result:
    """Applies a wrapper's rule, after a step that the variable has already counted."""
    weight, _, state, numbers = inputs
    rule = formula.bind(numbers)
    moved, slots = rule.update(weight, None, state, numbers["done"])
    if not defines(rule, "is_due"):
        return Result(moved, slots)
    is_due = rule.is_due(numbers["done"])
    if moved is not weight:
        moved = ops.where(is_due, moved, weight)
    slots = {name: ops.where(is_due, value, state[name]) for name, value in slots.items()}
    return Result(moved, slots)


def measure(formula: Formula, inputs: Inputs) -> Result:
    """Gives the variable's parts of the sums that the rule's shared slots need."""
    weight, _, state, numbers = inputs
    gradient = _gradient_for_rule(formula, Chain(formula, weight, state, numbers), inputs)
    rule = formula.bind(numbers)
    return Result(sums=rule.measure(weight, gradient, state, numbers["done"] + 1))


def accumulate(formula: Formula, inputs: Inputs) -> Result:
    return Result(slots={ACCUMULATED: inputs.state[ACCUMULATED] + inputs.gradient})


def zero_if_finite(formula: Formula, inputs: Inputs) -> Result:
    """x - x is 0 for a finite x, and NaN for any other."""
    return Result(sums={"total": ops.sum(inputs.gradient - inputs.gradient)})


def decay(formula: Formula, inputs: Inputs) -> Result:
    """Applies the option `weight_decay` alone."""
    fraction = formula.option_decay_fraction(formula.bind(inputs.numbers), inputs.numbers)
    return Result(inputs.weight - fraction * inputs.weight)


def constrain(constraint: Callable[[Array], Array], formula: Formula, inputs: Inputs) -> Result:
    """Applies a variable's constraint. It is a task once `constraint` is bound."""
    rule = formula.bind(inputs.numbers)
    weight, slots = rule.constrained(inputs.weight, inputs.state, constraint)
    return Result(weight, slots)


def to_evaluation(formula: Formula, inputs: Inputs) -> Result:
    rule = formula.bind(inputs.numbers)
    weight, slots = rule.for_evaluation(inputs.weight, inputs.state, inputs.numbers["done"])
    return Result(weight, slots)


def to_training(formula: Formula, inputs: Inputs) -> Result:
    rule = formula.bind(inputs.numbers)
    weight, slots = rule.for_training(inputs.weight, inputs.state, inputs.numbers["done"])
    return Result(weight, slots)


def swap_with_average(formula: Formula, inputs: Inputs) -> Result:
    # Before the first step the average may be a stale copy, so the weight then stays.
    has_stepped = inputs.numbers["done"] > 0
    weight = ops.where(has_stepped, inputs.state["average"], inputs.weight)
    return Result(weight, {"average": inputs.weight})
