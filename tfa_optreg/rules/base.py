"""What every algorithm is: arguments, slots and a pure update."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import ClassVar, Literal, TypeAlias

from typing_extensions import Self

from tfa_optreg.checks import clean
from tfa_optreg.ops import Array
from tfa_optreg.rules import fields

# The values of slots, by the slots' names.
State: TypeAlias = dict[str, Array]


@dataclass(frozen=True)
class Slot:
    """An array that a rule keeps from step to step. Names and order are part of the saved format.

    Args:
        name: Its key in `state`.
        shape: None for the weight's shape, `()` for a scalar, or any other shape.
        initial: The number that it starts from, or "weight" for a copy of the weight.
        axes: In place of `shape`, the weight's axes that it keeps. The others have size 1, so it
            broadcasts. A slot that keeps axis 0 follows the rows of a lazy step.
        precision: The least that `state_dtype` may store it in.
        kind: Helps `state_dtype="int8"`. A "square" is never negative, and a "momentum" keeps
            small values coarsely.
    """

    name: str
    shape: tuple[int, ...] | None = None
    initial: float | Literal["weight"] = 0.0
    axes: tuple[int, ...] | None = None
    precision: Literal["int8", "bfloat16", "float32"] = "int8"
    kind: Literal["momentum", "square"] | None = None

    def __post_init__(self) -> None:
        for name in ("shape", "axes"):
            given = getattr(self, name)
            if given is not None:
                numbers = [given] if isinstance(given, int) else given
                object.__setattr__(self, name, tuple(map(int, numbers)))
        for name in ("precision", "kind"):
            choice = clean(name, getattr(self, name), Slot.__annotations__[name])
            object.__setattr__(self, name, choice)
        if self.shape is not None and self.axes is not None:
            raise ValueError(f"The slot {self.name!r} has both a shape and axes. Give one of them.")

    def shape_for(self, weight: tuple[int, ...]) -> tuple[int, ...]:
        """The slot's shape. Raises if it cannot have one.

        Args:
            weight: The shape of the weight that the slot belongs to.
        """
        if self.axes is not None:
            shape = self._shape_along(self.axes, weight)
        else:
            shape = weight if self.shape is None else self.shape
        if self.initial == "weight" and shape != weight:
            raise ValueError(
                f"The slot {self.name!r} starts as the weight, so it cannot have shape {shape}."
            )
        return tuple(shape)

    def _shape_along(self, axes: tuple[int, ...], weight: tuple[int, ...]) -> tuple[int, ...]:
        rank = len(weight)
        if not all(-rank <= axis < rank for axis in axes):
            raise ValueError(
                f"The slot {self.name!r} keeps axes {axes}, but the weight has shape {weight}."
            )
        kept = {axis % rank for axis in axes}
        return tuple(size if axis in kept else 1 for axis, size in enumerate(weight))


@dataclass(frozen=True)
class Rule(fields.Checked):
    """An optimizer's maths. Subclass it as a frozen dataclass whose fields are the arguments.

    `update` is the one method that a rule must have, and most have `slots` too.

    Attributes:
        lazy_by_default: The default of `lazy_update`.
        supports_lazy: False where a variable's rows cannot be updated on their own.
        variable_shape: The whole shape of the variable at hand, in a lazy step too.
    """

    lazy_by_default: ClassVar[bool] = False
    supports_lazy: ClassVar[bool] = True
    variable_shape: ClassVar[tuple[int, ...]] = ()

    _optimizer_step: ClassVar[Array] = None

    def slots(self) -> list[Slot]:
        """The state that is kept for each variable."""
        return []

    def update(
        self, weight: Array, gradient: Array, state: State, step: Array
    ) -> tuple[Array, State]:
        """The new weight, and the slots that changed.

        Args:
            weight: One variable's value, or in a lazy step some of its rows.
            gradient: Its gradient, already clipped.
            state: The values of its slots and of the shared slots.
            step: This step's number among the variable's own, from 1.
        """
        raise NotImplementedError(
            f"{type(self).__name__} must define update(weight, gradient, state, step)."
        )

    def optimizer_step(self, step: Array) -> Array:
        """This step's number among the optimizer's, for a schedule inside the rule.

        Args:
            step: What `update` was given. It is lower for a variable that has missed steps.
        """
        return step if self._optimizer_step is None else self._optimizer_step

    def for_variable(self, path: str, shape: tuple[int, ...]) -> "Rule":
        """The rule that one variable follows, where variables differ. See `knowing`.

        Args:
            path: The variable's path, such as "dense/kernel". `path.anatomy` says what it is.
            shape: Its shape.
        """
        return self

    def knowing(self, **facts: Hashable) -> Self:
        """A copy with further attributes, for `for_variable` to return.

        Args:
            **facts: The attributes. They must be hashable, and they stay out of the config.
        """
        return fields.with_facts(self, facts)

    def effective_rate(self, shared: State, step: Array) -> Array:
        """The rate that a step really used, for `OptimizerMetrics`.

        Args:
            shared: The values of the shared slots.
            step: The step's number, from 1.
        """
        return getattr(self, "learning_rate", math.nan)

    def ignores_zero_gradients(self) -> bool:
        """True if a row with a zero gradient changes in nothing, so any sparse step can skip it."""
        return False

    def compiles(self) -> bool:
        """False keeps XLA away from this rule."""
        return True

    def shared_slots(self) -> list[Slot]:
        """Scalars that are common to all variables. `measure` and `update` find them in `state`."""
        return []

    def measure(self, weight: Array, gradient: Array, state: State, step: Array) -> State:
        """One variable's part of the sums that `update_shared` needs.

        `weight`, `gradient`, `state` and `step` are as for `update`.
        """
        return {}

    def update_shared(self, sums: State, shared: State, step: Array) -> State:
        """The shared slots that changed. It runs after every `measure` and before any `update`.

        Args:
            sums: What `measure` gave, summed over all variables.
            shared: The values of the shared slots.
            step: The step's number, from 1.
        """
        return {}

    def for_evaluation(self, weight: Array, state: State, step: Array) -> tuple[Array, State]:
        """The weight to evaluate with, where that is not the trained one, and the changed slots.

        Args:
            weight: The variable's value.
            state: The values of its slots.
            step: How many steps it has taken.
        """
        return weight, {}

    def for_training(self, weight: Array, state: State, step: Array) -> tuple[Array, State]:
        """Undoes `for_evaluation`, whose `weight`, `state` and `step` it takes.

        With this defined, `fit` ends on the evaluation weights.
        """
        return weight, {}

    def constrained(
        self, weight: Array, state: State, constraint: Callable[[Array], Array]
    ) -> tuple[Array, State]:
        """The weight and the changed slots under a constraint, for slots that must obey it too.

        Args:
            weight: The variable's value after a step.
            state: The values of its slots.
            constraint: The variable's constraint.
        """
        return constraint(weight), {}


@dataclass(frozen=True)
class WrapperRule(Rule):
    """A wrapper's maths: a rule that runs after another optimizer's step, and gets no gradient."""

    def delay(self) -> int:
        """How many of the optimizer's steps pass before a variable begins to count its own."""
        return 0

    def is_due(self, step: Array) -> Array:
        """Whether to run after this step of a variable."""
        return step > 0


def defines(rule: Rule, method: str) -> bool:
    """Whether a rule has its own version of an optional method."""
    return getattr(type(rule), method) is not getattr(WrapperRule, method)


def delay_of(rule: Rule) -> int:
    """`WrapperRule.delay`, which is 0 for any other rule."""
    return rule.delay() if isinstance(rule, WrapperRule) else 0


def at_step(rule: Rule, optimizer_step: Array, arguments: State) -> Rule:
    """A copy of the rule that holds one step's number and arguments, as arrays."""
    return fields.unchecked_copy(rule, **arguments, _optimizer_step=optimizer_step)
