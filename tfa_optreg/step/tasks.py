"""What a step computes for one variable. These are pure functions, which an engine runs and may compile."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from tfa_optreg import ops
from tfa_optreg.ops import Array
from tfa_optreg.rules.arguments import constants, kinds, seeds, selecting, varying
from tfa_optreg.rules.base import Rule, State, defines
from tfa_optreg.step import storage

SHARED = "shared/"

# Slots that no rule sees: how many steps a variable has taken, and what sets its random numbers apart from others'.
COUNT = "own_steps"
STREAM = "random_stream"

ACCUMULATED = "accumulated_gradient"  # Like the two above, this name is part of the saved format.

# Squares of larger gradients, summed, would overflow, and infinite state ends in NaN.
LARGEST_GRADIENT = {"float32": 1e14, "float64": 1e140}

_GIVEN_LATER = "given with each step"


def working_dtype(x: Any) -> str:
    return "float64" if ops.dtype(x) == "float64" else "float32"


def fixed_numbers(rule: Rule) -> dict[str, float]:
    """The rule's constants that a task gets among its numbers. A zero stays in the rule, which may then spare work."""
    return {name: float(value) for name in constants(type(rule)) if (value := getattr(rule, name))}


@dataclass(frozen=True, eq=False)
class Recipe:
    """All that shapes the code of one variable's update. Equal recipes share their compiled code.

    Attributes:
        is_scaled: Whether the numbers hold a "rate_factor" for it. So too for "clipvalue" and "clipnorm".
        rounds: Whether a 16-bit weight is rounded at random.
    """

    rule: Rule
    decays: bool = True
    decay_follows_rate: bool = True
    is_scaled: bool = False
    clips_value: bool = False
    clips_norm: bool = False
    stored: tuple[storage.Stored, ...] = ()
    rounds: bool = False

    @functools.cached_property
    def code(self) -> Rule:
        """The rule without the numbers that arrive with each step."""
        cls = type(self.rule)
        unneeded = dict.fromkeys(varying(cls) + selecting(cls) + seeds(cls))
        return self.rule._with(
            **unneeded | {n: _GIVEN_LATER for n in constants(cls) if getattr(self.rule, n)}
        )

    @functools.cached_property
    def shareable(self) -> "Recipe":
        """An equal recipe that keeps no schedule or layer alive."""
        return dataclasses.replace(self, rule=self.code)

    @functools.cached_property
    def _key(self) -> tuple[Any, ...]:
        flags = (
            self.decays,
            self.decay_follows_rate,
            self.is_scaled,
            self.clips_value,
            self.clips_norm,
            self.rounds,
        )
        return type(self.rule), tuple(vars(self.code).items()), self.stored, flags

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recipe) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    @property
    def scales_rate(self) -> bool:
        return self.rule._rate_scales_step and "learning_rate" in kinds(type(self.rule))

    @property
    def takes_decay(self) -> bool:
        """Whether the option `weight_decay` acts, as it does for a rule without its own."""
        return self.decays and "weight_decay" not in kinds(type(self.rule))

    def bind(self, numbers: State) -> Any:
        """The rule, holding this step's numbers."""
        cls = type(self.rule)
        values = {name: numbers[name] for name in varying(cls) + constants(cls) if name in numbers}
        values |= dict.fromkeys(seeds(cls), numbers.get("key"))
        if self.scales_rate and self.is_scaled:
            values["learning_rate"] = values["learning_rate"] * numbers["rate_factor"]
        if not self.decays:
            values |= {
                name: ops.zeros_like(values[name])
                for name in self.rule._decay_arguments
                if name in values
            }
        return self.code._with(**values, _optimizer_step=numbers["step"])

    def decay(self, rule: Any, numbers: State) -> Array:
        """The share of the weight that the option `weight_decay` takes."""
        return (getattr(rule, "learning_rate", 1.0) if self.decay_follows_rate else 1.0) * numbers[
            "weight_decay"
        ]

    def changes_gradient(self, numbers: State) -> bool:
        return (
            self.clips_value
            or self.clips_norm
            or "gradient_scale" in numbers
            or not self.rule._survives_overflow
        )

    def clipped(self, gradient: Array, numbers: State) -> Array:
        if self.clips_value:
            gradient = ops.clip(gradient, -numbers["clipvalue"], numbers["clipvalue"])
        if "gradient_scale" in numbers:
            gradient = gradient * numbers["gradient_scale"]
        elif self.clips_norm or self.stored or not self.rule._survives_overflow:
            largest = LARGEST_GRADIENT[ops.dtype(gradient)]
            # The difference keeps an infinity from passing for a large number.
            gradient = ops.clip(gradient, -largest, largest) + (gradient - gradient)
        if self.clips_norm:
            gradient = gradient * (
                numbers["clipnorm"] / ops.maximum(ops.norm(gradient), numbers["clipnorm"])
            )
        return gradient


class Result(NamedTuple):
    weight: Array = None
    slots: State = {}  # noqa: RUF012
    sums: State = {}  # noqa: RUF012
    counts: bool = False  # Whether this was a step for the variable.


Task: TypeAlias = Callable[[Recipe, Array, Array, State, State], Result]
Barrier: TypeAlias = Callable[[Array, Array], tuple[Array, Array]]


class DeviceTraits(NamedTuple):
    """What a task must know of the device that it runs on.

    Attributes:
        barrier: Under XLA, what keeps one piece of work behind another.
        word: The integer type in which to work on bits. The results are the same in either.
    """

    barrier: Barrier | None = None
    word: str = "int32"


class PerVariable(NamedTuple):
    """An argument that `Rule.for_variable` has set for one variable: `offset + slope * the optimizer's value`."""

    name: str
    offset: Any  # A number or a schedule.
    slope: float


class Item(NamedTuple):
    """A variable with its state and, if it has one in this step, its gradient."""

    recipe: Recipe
    variable: Any
    slots: dict[str, Any] = {}  # noqa: RUF012
    gradient: Any = None
    factor: Any = None  # Its multiplier: a number or a schedule.
    per_variable: tuple[PerVariable, ...] = ()
    by_row: frozenset[str] = frozenset()  # The slots that follow the variable's rows.
    unplaced: tuple[str, ...] = ()  # The slots that may or may not.
    copies: tuple[str, ...] = ()  # The slots that start as the weight.
    condition: Array = None  # If given, the gradient counts only where this holds.
    option_slots: dict[str, Any] = {}  # noqa: RUF012
    constraint: Callable[[Array], Array] | None = None
    is_scale: bool = False  # A float8 layer's scale, whose "gradient" is its next value.
    path: str = ""
    dtype: str = "float32"  # What its arithmetic is done in.
    beside: Any = None  # For an item without a variable, the one on whose device it belongs.

    @property
    def device(self) -> str:
        return str((self.beside if self.variable is None else self.variable).device)


def widest(items: Iterable[Item]) -> str:
    return "float64" if any(item.dtype == "float64" for item in items) else "float32"


def perform(
    task: Task,
    recipe: Recipe,
    weight: Array,
    gradient: Array,
    stored: State,
    numbers: State,
    traits: DeviceTraits,
) -> Result:
    """Runs a task in the working precision. The result holds only what changed, as it is stored.

    Among the numbers, "step" is the optimizer's, counted from 1, and "done" is how many steps the variable has taken.
    """
    dtype, count, key = ops.dtype(numbers["step"]), stored.get(COUNT), None
    wide_weight, gradient = (None if x is None else ops.cast(x, dtype) for x in (weight, gradient))
    arrays = {name: array for name, array in stored.items() if name not in (COUNT, STREAM)}
    slots = storage.decode(recipe.stored, arrays, traits.word)
    slots = (
        {name: ops.cast(value, dtype) for name, value in slots.items()} if recipe.stored else slots
    )
    done = numbers["done"] if count is None else ops.cast(count, dtype)
    if STREAM in stored:
        key = ops._mixed(
            ops.cast(stored[STREAM], traits.word)
            + ops._mixed(ops.cast(numbers["seed"], traits.word))
        )
        key = ops._mixed(key + ops.cast(done if count is None else count, traits.word))
    shared = {
        name.removeprefix(SHARED): value
        for name, value in numbers.items()
        if name.startswith(SHARED)
    }
    result = task(
        recipe, wide_weight, gradient, {**shared, **slots}, {**numbers, "done": done, "key": key}
    )

    if unknown := sorted(set(result.slots) - set(slots) - set(shared)):
        raise ValueError(
            f"{type(recipe.rule).__name__} returned {unknown}, but its slots are {sorted(slots)}."
        )
    _check_shape(recipe, "the weight", weight, result.weight)
    for name, value in slots.items():
        _check_shape(recipe, name, value, result.slots.get(name))
    changed = {
        name: result.slots[name]
        for name in slots
        if result.slots.get(name, slots[name]) is not slots[name]
    }
    if result.weight is None or result.weight is wide_weight:
        moved = None
    elif recipe.rounds and key is not None:
        moved = storage.rounded_weight(result.weight, ops.dtype(weight), key)
    else:
        moved = ops.cast(result.weight, ops.dtype(weight))
    if recipe.stored:
        if traits.barrier is not None and moved is not None:
            # Or XLA copies the stored slots, lest it overwrite them too early.
            moved, key = traits.barrier(moved, key)
        changed = storage.encode(recipe.stored, changed, ops._mixed(key), slots)
    if result.counts and count is not None:
        changed[COUNT] = count + 1
    return Result(moved, changed, result.sums)


def _check_shape(recipe: Recipe, name: str, before: Array, after: Array) -> None:
    """TensorFlow would let the variable change its shape."""
    if after is None:
        return
    old, new = ops.shape(before), ops.shape(after)
    # In a lazy step the number of rows is not known.
    if old != new and (
        len(old) != len(new)
        or any(None not in (a, b) and a != b for a, b in zip(old, new, strict=True))
    ):
        raise ValueError(
            f"{type(recipe.rule).__name__} returned shape {new} for {name}, which has {old}."
        )


def update(recipe: Recipe, weight: Array, gradient: Array, state: State, numbers: State) -> Result:
    rule, start = recipe.bind(numbers), weight
    if recipe.takes_decay and "weight_decay" in numbers:
        weight = weight - recipe.decay(rule, numbers) * weight
    weight, slots = rule.update(
        weight, recipe.clipped(gradient, numbers), state, numbers["done"] + 1
    )
    if recipe.is_scaled and not recipe.scales_rate:
        weight = start + numbers["rate_factor"] * (weight - start)
    return Result(weight, slots, counts=True)


def follow(recipe: Recipe, weight: Array, gradient: Array, state: State, numbers: State) -> Result:
    """A wrapper's rule, after a step that the variable has already counted."""
    rule, step = recipe.bind(numbers), numbers["done"]
    moved, slots = rule.update(weight, None, state, step)
    if not defines(rule, "is_due"):
        return Result(moved, slots)
    is_due = rule.is_due(step)
    moved = weight if moved is weight else ops.where(is_due, moved, weight)
    return Result(
        moved, {name: ops.where(is_due, value, state[name]) for name, value in slots.items()}
    )


def measure(recipe: Recipe, weight: Array, gradient: Array, state: State, numbers: State) -> Result:
    gradient = recipe.clipped(gradient, numbers)
    return Result(sums=recipe.bind(numbers).measure(weight, gradient, state, numbers["done"] + 1))


def accumulate(
    recipe: Recipe, weight: Array, gradient: Array, state: State, numbers: State
) -> Result:
    return Result(slots={ACCUMULATED: state[ACCUMULATED] + gradient})


def zero_if_finite(
    recipe: Recipe, weight: Array, gradient: Array, state: State, numbers: State
) -> Result:
    return Result(sums={"total": ops.sum(gradient - gradient)})


def decay(recipe: Recipe, weight: Array, gradient: Array, state: State, numbers: State) -> Result:
    return Result(weight - recipe.decay(recipe.bind(numbers), numbers) * weight)


def to_evaluation(
    recipe: Recipe, weight: Array, gradient: Array, state: State, numbers: State
) -> Result:
    return Result(*recipe.bind(numbers).for_evaluation(weight, state, numbers["done"]))


def to_training(
    recipe: Recipe, weight: Array, gradient: Array, state: State, numbers: State
) -> Result:
    return Result(*recipe.bind(numbers).for_training(weight, state, numbers["done"]))


def swap(recipe: Recipe, weight: Array, gradient: Array, state: State, numbers: State) -> Result:
    # Before the first step the average may be a stale copy.
    return Result(ops.where(numbers["done"] > 0, state["average"], weight), {"average": weight})
