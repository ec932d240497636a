"""Runs a task on arrays as they are stored: unpacks them, calls it, and packs what it changed."""

from collections.abc import Mapping

from tfa_optreg import ops
from tfa_optreg.arrays import bits
from tfa_optreg.ops import Array
from tfa_optreg.rules.base import State
from tfa_optreg.step.formula import Formula, Numbers
from tfa_optreg.step.shapes import check_shape
from tfa_optreg.step.slots import OWN_COUNT, RANDOM_STREAM, TALLIES
from tfa_optreg.step.storage import codec, rounding
from tfa_optreg.step.tasks import Inputs, Result, Task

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

    result = task(formula, Inputs(weight, gradient, shared | slots, numbers))

    _check_result(formula, result, weight, slots, shared)
    new_weight = None
    if result.weight is not None and result.weight is not weight:
        new_weight = _in_stored_type(formula, result.weight, ops.dtype(stored.weight), random_key)
    changed = _changed_slots(slots, result.slots)
    if formula.packings:
        changed = codec.pack(formula.packings, changed, bits.hashed(random_key), unchanged=slots)
    if result.is_step and own_count is not None:
        changed[OWN_COUNT] = own_count + 1
    return Result(new_weight, changed, result.sums)


def _cast_if_given(x: Array, dtype: str) -> Array:
    return None if x is None else ops.cast(x, dtype)


def _unpacked_slots(formula: Formula, stored: State, dtype: str, word: str) -> State:
    arrays = {name: array for name, array in stored.items() if name not in TALLIES}
    if not formula.packings:
        return arrays
    slots = codec.unpack(formula.packings, arrays, word)
    return {name: ops.cast(value, dtype) for name, value in slots.items()}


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
        return rounding.rounded_weight(weight, dtype, random_key)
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
    check_shape(rule_name, "the weight", weight, result.weight)
    for name, value in slots.items():
        check_shape(rule_name, name, value, result.slots.get(name))
