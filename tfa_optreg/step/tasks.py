"""The tasks: all that a step computes for one variable, as pure functions of arrays.

An engine runs a task through `perform`, and may compile it. `update` calls the rule.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias, cast

from tfa_optreg import ops
from tfa_optreg.ops import Array, bits
from tfa_optreg.rules import fields
from tfa_optreg.rules.base import State, defines
from tfa_optreg.rules.pieces import divide_or_zero
from tfa_optreg.rules.traits import is_built_in, traits_of
from tfa_optreg.step import packing, turns
from tfa_optreg.step.formula import (
    MULTIPLIER_KEY,
    BoundRule,
    Formula,
    Numbers,
    seed_number,
    with_decay_times,
)
from tfa_optreg.step.options import ACCUMULATED, OWN_COUNT, RANDOM_STREAM, TALLIES, WAIT
from tfa_optreg.transforms.applied import Applied, projecting
from tfa_optreg.transforms.base import Context, Transform, has_hook
from tfa_optreg.transforms.low_rank import LowRank, Projection, projection_for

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
        weight, slots = _update_in_parts(formula, chain, weight, gradient, state, numbers)
    else:
        if formula.has_option_decay(numbers):
            weight = weight - formula.option_decay_fraction(rule, numbers) * weight
        weight, slots = rule.update(weight, gradient, state, numbers["done"] + 1)
    if formula.has_multiplier and not formula.multiplier_scales_rate:
        weight = inputs.weight + numbers[MULTIPLIER_KEY] * (weight - inputs.weight)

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


def squared_norm(formula: Formula, inputs: Inputs) -> Result:
    return Result(sums={"total": ops.sum(ops.square(inputs.gradient))})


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


# Performing a task on arrays as they are stored


# The values of shared slots travel among the numbers, under names that begin with this.
SHARED = "shared/"


def perform(task: Task, formula: Formula, stored: Inputs, word: str = "int32") -> Result:
    """The result holds only what changed, in the types in which it is stored."""
    dtype = ops.dtype(stored.numbers["step"])  # All numbers come in the working type.
    weight = _cast_if_given(stored.weight, dtype)
    gradient = _cast_if_given(stored.gradient, dtype)
    slots = _unpacked_slots(formula, stored.state, dtype, word)
    shared = _shared_slots(stored.numbers)
    own_count = stored.state.get(OWN_COUNT)
    done = stored.numbers["done"] if own_count is None else ops.cast(own_count, dtype)
    random_key = _random_key(stored, word)
    numbers = stored.numbers | {"done": done, "random_key": random_key}
    wait = stored.state.get(WAIT) if formula.takes_turns else None
    if wait is not None:
        numbers |= turns.numbers_for(wait, formula.period, done)
    if formula.is_turn is not None:
        numbers["_is_turn"] = formula.is_turn

    result = task(formula, Inputs(weight, gradient, shared | slots, numbers))

    _check_result(formula, result, weight, slots, shared)
    new_weight = None
    if result.weight is not None and result.weight is not weight:
        new_weight = _in_stored_type(formula, result.weight, ops.dtype(stored.weight), random_key)
    changed = _changed_slots(slots, result.slots)
    if formula.packings:
        changed = packing.pack(formula.packings, changed, bits.hashed(random_key), unchanged=slots)
    if result.is_step and own_count is not None:
        changed[OWN_COUNT] = own_count + 1
    if result.is_step and wait is not None:
        changed[WAIT] = turns.next_wait(wait, formula.period)
    return Result(new_weight, changed, result.sums)


def _cast_if_given(x: Array, dtype: str) -> Array:
    return None if x is None else ops.cast(x, dtype)


def _unpacked_slots(formula: Formula, stored: State, dtype: str, word: str) -> State:
    arrays = {name: array for name, array in stored.items() if name not in TALLIES}
    if not formula.packings:
        return arrays
    slots = packing.unpack(formula.packings, arrays, word)
    return {
        name: value if name in arrays else ops.cast(value, dtype) for name, value in slots.items()
    }


def _shared_slots(numbers: Numbers) -> State:
    names = [name for name in numbers if name.startswith(SHARED)]
    return {name.removeprefix(SHARED): numbers[name] for name in names}


def _random_key(stored: Inputs, word: str) -> Array:
    """A hash of the seed, the variable and its step, or None for a variable that draws nothing."""
    if RANDOM_STREAM not in stored.state:
        return None
    stream = ops.cast(stored.state[RANDOM_STREAM], word)
    seed = ops.cast(stored.numbers["seed"], word)
    steps = ops.cast(stored.state.get(OWN_COUNT, stored.numbers["done"]), word)
    return bits.hashed(bits.hashed(stream + bits.hashed(seed)) + steps)


def _in_stored_type(formula: Formula, weight: Array, dtype: str, random_key: Array) -> Array:
    if formula.rounds_at_random and random_key is not None:
        return packing.rounded_weight(weight, dtype, random_key)
    return ops.cast(weight, dtype)


def _changed_slots(before: State, returned: Mapping[str, Array]) -> State:
    changed = {}
    for name, old in before.items():
        if name in returned and returned[name] is not old:
            changed[name] = returned[name]
    return changed


def _check_result(
    formula: Formula, result: Result, weight: Array, slots: State, shared: State
) -> None:
    rule_name = type(formula.rule).__name__
    unknown = sorted(result.slots.keys() - slots.keys() - shared.keys())
    if unknown:
        raise ValueError(f"{rule_name} returned {unknown}, but its slots are {sorted(slots)}.")
    _check_shape(rule_name, "the weight", weight, result.weight)
    for name, value in slots.items():
        _check_shape(rule_name, name, value, result.slots.get(name))


# An update for the transforms that need the rule's move apart from its weight decay


def _update_in_parts(
    formula: Formula, chain: Chain, weight: Array, gradient: Array, state: State, numbers: Numbers
) -> tuple[Array, State]:
    """As `Rule.update`: the new weight, and the rule's slots that changed."""
    rule = formula.bind(numbers)
    step = numbers["done"] + 1
    # A schedule-free rule may first jump back to its training point, which is no part of its move.
    weight, mode_slots = rule.for_training(weight, state, step)
    state = state | mode_slots

    projection = chain.projection(gradient)
    seen_weight = weight if projection is None else projection.down(weight)
    seen_gradient = gradient if projection is None else projection.down(gradient)

    def update_with_decay_times(factor: Array) -> tuple[Array, State]:
        start = seen_weight
        if formula.has_option_decay(numbers):
            start = start - formula.option_decay_fraction(rule, numbers) * factor * start
        return with_decay_times(rule, factor).update(start, seen_gradient, state, step)

    undecayed, slots = with_decay_times(rule, 0.0).update(seen_weight, seen_gradient, state, step)
    move = undecayed - seen_weight
    if projection is not None:
        move = projection.up(move, like=weight)

    run_hook = functools.partial(chain.run, gradient=gradient, move=move)
    decay_factor = 1.0
    if formula.has_hook("on_decay"):
        decay_factor = run_hook("on_decay", ops.ones_like(weight))

    # Where the rule runs a second time, the slots of that run count, as the decay may enter them.
    fraction = _known_decay_fraction(formula, rule, numbers, is_projected=projection is not None)
    if fraction is not None:
        decay = fraction * decay_factor * weight
    elif projection is None:
        decayed, slots = update_with_decay_times(decay_factor)
        decay = undecayed - decayed
    else:
        # The whole weight loses the fraction that the rule takes from its projection.
        decayed, slots = update_with_decay_times(1.0)
        fraction = _fraction_of(seen_weight, undecayed - decayed)
        decay = fraction * decay_factor * weight

    move = run_hook("on_move", move)
    return weight + move - decay, mode_slots | slots


def _known_decay_fraction(
    formula: Formula, rule: BoundRule, numbers: Numbers, is_projected: bool
) -> Array | None:
    """The fraction of the weight that decays, or None if only the rule's update can tell."""
    traits = traits_of(rule)
    is_ours = is_built_in(type(rule))  # A user's subclass inherits traits that may not hold for it.
    if formula.has_option_decay(numbers):
        changes_move = traits.move_depends_on_weight or not is_ours
        if changes_move and not is_projected:
            return None
        return formula.option_decay_fraction(rule, numbers)
    has_own_decay = formula.decays and not formula.uses_decay_option
    if not has_own_decay:
        return 0.0
    if is_ours and traits.own_decay_fraction is not None:
        return traits.own_decay_fraction(rule)
    return None


def _fraction_of(whole: Array, part: Array) -> Array:
    """By least squares."""
    return divide_or_zero(ops.sum(part * whole), ops.sum(ops.square(whole)))


# Running a variable's transforms, and keeping their slots


class Chain:
    """A variable's transforms during one task.

    Attributes:
        changed_slots: Those that their hooks have changed so far, by their stored names.
    """

    def __init__(self, formula: Formula, weight: Array, state: State, numbers: Numbers) -> None:
        self.changed_slots: State = {}
        self._transforms = formula.transforms
        self._weight = weight
        self._state = state
        self._numbers = numbers

    def run(self, hook: str, value: Array, gradient: Array, move: Array = None) -> Array:
        """The value after this hook of each transform in turn."""
        step = self._numbers["done"] + 1
        for applied in self._transforms:
            if has_hook(applied.transform, hook):
                context = Context(self._weight, gradient, move, self._state_of(applied), step)
                returned = getattr(self._seeded(applied), hook)(value, context)
                value, slots = _checked(returned, value, f"{applied.name}.{hook}")
                self._keep(applied, slots)
        return value

    def as_constraint(self, gradient: Array) -> Callable[[Array], Array]:
        """`on_weight`. A rule may apply it to several arrays, and only the last changes slots."""
        slots_before = dict(self.changed_slots)

        def constraint(weight: Array) -> Array:
            self.changed_slots = dict(slots_before)
            return self.run("on_weight", weight, gradient)

        return constraint

    def projection(self, gradient: Array) -> Projection | None:
        applied = projecting(self._transforms)
        if applied is None:
            return None
        low_rank = cast(LowRank, applied.transform)
        projection, slots = projection_for(low_rank, gradient, self._state_of(applied))
        self._keep(applied, slots)
        return projection

    def _state_of(self, applied: Applied) -> State:
        latest = self._state | self.changed_slots
        return {slot.name: latest[applied.prefix + slot.name] for slot in applied.transform.slots()}

    def _keep(self, applied: Applied, slots: State) -> None:
        known = sorted(self._state_of(applied))
        if slots.keys() - set(known):
            raise ValueError(f"{applied.name} returned {sorted(slots)}, but its slots are {known}.")
        self.changed_slots |= {applied.prefix + name: value for name, value in slots.items()}

    def _seeded(self, applied: Applied) -> Transform:
        """With a key for each seed, which differs from the rule's and from other transforms'."""
        transform = applied.transform
        keys = {}
        for name in fields.seeds(type(transform)):
            position = self._transforms.index(applied) + 1
            own_key = bits.hashed(self._numbers["random_key"] ^ position)
            keys[name] = bits.hashed(own_key ^ seed_number(getattr(transform, name)))
        return fields.unchecked_copy(transform, **keys)


def _checked(returned: object, given: Array, method: str) -> tuple[Array, State]:
    """An array with two rows would unpack as a pair, and one of another shape might broadcast."""
    if not isinstance(returned, tuple):
        raise TypeError(f"{method} must return an array and its slots, as in `return x, {{}}`.")
    value, slots = returned
    _check_shape(method, "its first argument", given, value)
    return value, slots


def _check_shape(source: str, name: str, before: Array, after: Array) -> None:
    """TensorFlow would let an assignment change a variable's shape."""
    if after is None:
        return
    old = ops.shape(before)
    new = ops.shape(after)
    if old == new or (len(old) == len(new) and all(map(_may_be_equal, old, new))):
        return
    raise ValueError(f"{source} returned shape {new} for {name}, which has {old}.")


def _may_be_equal(size: int | None, other: int | None) -> bool:
    """In a lazy step the number of rows is not known."""
    return size is None or other is None or size == other
