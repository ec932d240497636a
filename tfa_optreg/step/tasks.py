"""What a step computes for one variable. These are pure functions, which an engine runs and may compile."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from tfa_optreg import ops
from tfa_optreg.ops import Array
from tfa_optreg.rules.arguments import kinds, selecting, varying
from tfa_optreg.rules.base import Rule, State, defines

SHARED = "shared/"

# The slot in which a variable counts its own steps. Rules do not see it.
COUNT = "own_steps"

# Squares of larger gradients, summed, would overflow, and infinite state ends in NaN.
_LARGEST_GRADIENT = {"float32": 1e14, "float64": 1e140}


def working_dtype(x: Any) -> str:
    return "float64" if ops.dtype(x) == "float64" else "float32"


@dataclass(frozen=True)
class Recipe:
    """All that is constant about one variable's update. Equal recipes share their compiled code."""

    rule: Rule
    decays: bool = True
    decay_follows_rate: bool = True
    rate_factor: float = 1.0
    clipvalue: float | None = None
    clipnorm: float | None = None

    def __post_init__(self) -> None:
        unneeded = varying(type(self.rule)) + selecting(type(self.rule))
        object.__setattr__(self, "rule", self.rule._with(**dict.fromkeys(unneeded)))

    @property
    def scales_rate(self) -> bool:
        return self.rule._rate_scales_step and "learning_rate" in kinds(type(self.rule))

    def bind(self, numbers: State) -> Any:
        """The rule, holding this step's numbers."""
        values = {name: numbers[name] for name in varying(type(self.rule)) if name in numbers}
        if self.scales_rate and self.rate_factor != 1:
            values["learning_rate"] = values["learning_rate"] * self.rate_factor
        if not self.decays:
            values |= {name: ops.zeros_like(values[name]) for name in self.rule._decay_arguments if name in values}
        return self.rule._with(**values, _optimizer_step=numbers["step"])

    def clipped(self, gradient: Array, numbers: State) -> Array:
        if self.clipvalue:
            gradient = ops.clip(gradient, -self.clipvalue, self.clipvalue)
        if "gradient_scale" in numbers:
            gradient = gradient * numbers["gradient_scale"]
        elif self.clipnorm or not self.rule._survives_overflow:
            largest = _LARGEST_GRADIENT[ops.dtype(gradient)]
            # The difference keeps an infinity from passing for a large number.
            gradient = ops.clip(gradient, -largest, largest) + (gradient - gradient)
        if self.clipnorm:
            gradient = gradient * (self.clipnorm / ops.maximum(ops.norm(gradient), self.clipnorm))
        return gradient


class Result(NamedTuple):
    weight: Array = None
    slots: State = {}  # noqa: RUF012
    sums: State = {}  # noqa: RUF012
    counts: bool = False  # Whether this was a step for the variable.


Task: TypeAlias = Callable[[Recipe, Array, Array, State, State], Result]


@dataclass(frozen=True)
class Item:
    """A variable with its state and, if it has one in this step, its gradient."""

    recipe: Recipe
    variable: Any
    slots: dict[str, Any] = field(default_factory=dict)
    gradient: Any = None
    by_row: frozenset[str] = frozenset()  # The slots that have the variable's shape.
    copies: tuple[str, ...] = ()  # The slots that start as the weight.
    condition: Array = None  # If given, the gradient counts only where this holds.
    option_slots: dict[str, Any] = field(default_factory=dict)
    constraint: Callable[[Array], Array] | None = None
    is_scale: bool = False  # A float8 layer's scale, whose "gradient" is its next value.
    path: str = ""

    @property
    def dtype(self) -> str:
        return working_dtype(self.gradient if self.variable is None else self.variable)


def widest(items: Iterable[Item]) -> str:
    return "float64" if any(item.dtype == "float64" for item in items) else "float32"


def perform(task: Task, recipe: Recipe, weight: Array, gradient: Array, slots: State, numbers: State) -> Result:
    """Runs a task in the working precision. The result holds only what changed.

    Among the numbers, "step" is the optimizer's, counted from 1, and "done" is how many steps the variable has taken.
    """
    dtype = ops.dtype(numbers["step"])
    wide_weight, gradient = (None if x is None else ops.cast(x, dtype) for x in (weight, gradient))
    shared = {name.removeprefix(SHARED): value for name, value in numbers.items() if name.startswith(SHARED)}
    count, slots = slots.get(COUNT), {name: value for name, value in slots.items() if name != COUNT}
    done = numbers["done"] if count is None else ops.cast(count, dtype)
    result = task(recipe, wide_weight, gradient, {**shared, **slots}, {**numbers, "done": done})
    if unknown := sorted(set(result.slots) - set(slots) - set(shared)):
        raise ValueError(f"{type(recipe.rule).__name__} returned {unknown}, but its slots are {sorted(slots)}.")
    _check_shape(recipe, "the weight", weight, result.weight)
    for name, value in slots.items():
        _check_shape(recipe, name, value, result.slots.get(name))
    moved = result.weight is not None and result.weight is not wide_weight
    changed = {name: result.slots[name] for name in slots if result.slots.get(name, slots[name]) is not slots[name]}
    if result.counts and count is not None:
        changed[COUNT] = count + 1
    return Result(ops.cast(result.weight, ops.dtype(weight)) if moved else None, changed, result.sums)


def _check_shape(recipe: Recipe, name: str, before: Array, after: Array) -> None:
    """TensorFlow would let the variable change its shape."""
    if after is not None and None not in ops.shape(before) + ops.shape(after) and ops.shape(before) != ops.shape(after):
        rule = type(recipe.rule).__name__
        raise ValueError(f"{rule} returned shape {ops.shape(after)} for {name}, which has {ops.shape(before)}.")


def update(recipe: Recipe, weight: Array, gradient: Array, state: State, numbers: State) -> Result:
    rule, start = recipe.bind(numbers), weight
    if recipe.decays and "weight_decay" in numbers and "weight_decay" not in kinds(type(rule)):
        rate = getattr(rule, "learning_rate", 1.0) if recipe.decay_follows_rate else 1.0
        weight = weight - rate * numbers["weight_decay"] * weight
    gradient = None if gradient is None else recipe.clipped(gradient, numbers)
    weight, slots = rule.update(weight, gradient, state, numbers["done"] + 1)
    if recipe.rate_factor != 1 and not recipe.scales_rate:
        weight = start + recipe.rate_factor * (weight - start)
    return Result(weight, slots, counts=True)


def follow(recipe: Recipe, weight: Array, gradient: Array, state: State, numbers: State) -> Result:
    """A wrapper's rule, after a step that the variable has already counted."""
    rule, step = recipe.bind(numbers), numbers["done"]
    moved, slots = rule.update(weight, None, state, step)
    if not defines(rule, "is_due"):
        return Result(moved, slots)
    is_due = rule.is_due(step)
    moved = weight if moved is weight else ops.where(is_due, moved, weight)
    return Result(moved, {name: ops.where(is_due, value, state[name]) for name, value in slots.items()})


def measure(recipe: Recipe, weight: Array, gradient: Array, state: State, numbers: State) -> Result:
    gradient = recipe.clipped(gradient, numbers)
    return Result(sums=recipe.bind(numbers).measure(weight, gradient, state, numbers["done"] + 1))


def zero_if_finite(recipe: Recipe, weight: Array, gradient: Array, state: State, numbers: State) -> Result:
    return Result(sums={"total": ops.sum(gradient - gradient)})


def decay(recipe: Recipe, weight: Array, gradient: Array, state: State, numbers: State) -> Result:
    return Result(weight - numbers["weight_decay"] * weight)


def to_evaluation(recipe: Recipe, weight: Array, gradient: Array, state: State, numbers: State) -> Result:
    return Result(*recipe.bind(numbers).for_evaluation(weight, state, numbers["done"]))


def to_training(recipe: Recipe, weight: Array, gradient: Array, state: State, numbers: State) -> Result:
    return Result(*recipe.bind(numbers).for_training(weight, state, numbers["done"]))


def swap(recipe: Recipe, weight: Array, gradient: Array, state: State, numbers: State) -> Result:
    # Before the first step the average may be a stale copy.
    return Result(ops.where(numbers["done"] > 0, state["average"], weight), {"average": weight})
