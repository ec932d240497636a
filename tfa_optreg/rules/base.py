"""What every algorithm is: arguments, slots and a pure update."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypeAlias

from tfa_optreg.ops import Array
from tfa_optreg.rules.arguments import Arguments, clean

State: TypeAlias = dict[str, Array]


@dataclass(frozen=True)
class Slot:
    """A piece of state. Slots' names and order are part of the saved format.

    Attributes:
        name: Its key in `state`.
        shape: None for the weight's shape, `()` for a scalar, or any other shape.
        initial: The number that it starts from, or "weight" for a copy of the weight.
        axes: In place of `shape`, the weight's axes that it keeps. The others have size 1, so it broadcasts.
            A slot that keeps axis 0 follows the rows of a lazy step.
        precision: The least that `state_dtype` may store it in.
        kind: Helps `state_dtype="int8"`. A "square" is never negative, and a "momentum" keeps small values coarsely.
    """

    name: str
    shape: tuple[int, ...] | None = None
    initial: float | Literal["weight"] = 0.0
    axes: tuple[int, ...] | None = None
    precision: Literal["int8", "bfloat16", "float32"] = "int8"
    kind: Literal["momentum", "square"] | None = None

    def __post_init__(self) -> None:
        for name in ("shape", "axes"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, tuple(map(int, [value] if isinstance(value, int) else value)))
        for name in ("precision", "kind"):
            object.__setattr__(self, name, clean(name, getattr(self, name), Slot.__annotations__[name]))
        if self.shape is not None and self.axes is not None:
            raise ValueError(f"The slot {self.name!r} has both a shape and axes. Give one of them.")

    def shape_for(self, weight: tuple[int, ...]) -> tuple[int, ...]:
        """Its shape beside a weight of this shape. Raises if it cannot have one."""
        if self.axes is not None and not all(-len(weight) <= axis < len(weight) for axis in self.axes):
            raise ValueError(f"The slot {self.name!r} keeps axes {self.axes}, but the weight has shape {weight}.")
        kept = range(len(weight)) if self.axes is None else [axis % len(weight) for axis in self.axes]
        shape = (
            tuple(size if axis in kept else 1 for axis, size in enumerate(weight)) if self.shape is None else self.shape
        )
        if self.initial == "weight" and shape != weight:
            raise ValueError(f"The slot {self.name!r} starts as the weight, so it cannot have shape {shape}.")
        return shape


@dataclass(frozen=True)
class Rule(Arguments):
    """An optimizer's maths. Subclass it as a frozen dataclass whose fields are the arguments.

    Attributes:
        lazy_by_default: The default of `lazy_update`.
        supports_lazy: False where a variable's rows cannot be updated on their own.
        variable_shape: The whole shape of the variable at hand, in a lazy step too.
    """

    lazy_by_default: ClassVar[bool] = False
    supports_lazy: ClassVar[bool] = True
    variable_shape: ClassVar[tuple[int, ...]] = ()

    # True where the class takes its arguments in the order of Keras's class of the same name.
    _has_keras_signature: ClassVar[bool] = False

    # False where `learning_rate` is no step size, so that `lr_multipliers` scales the move instead.
    _rate_scales_step: ClassVar[bool] = True

    # True where an infinite square leads to no NaN, so that the step need not spend time capping gradients.
    _survives_overflow: ClassVar[bool] = False

    # The arguments that `exclude_from_weight_decay` sets to 0.
    _decay_arguments: ClassVar[tuple[str, ...]] = ("weight_decay", "adam_weight_decay")

    # The arguments by which a rule warms up or decays its own rate. Each does nothing at 0.
    _rate_schedule_arguments: ClassVar[tuple[str, ...]] = ()

    # The scalar slots that `update` branches on with `ops.cond`.
    _branching_slots: ClassVar[tuple[str, ...]] = ()

    _options_without_effect: ClassVar[tuple[str, ...]] = ()

    # Pairs of a further attribute and the argument that it stands for.
    _attribute_names: ClassVar[tuple[tuple[str, str], ...]] = ()

    # Pairs of what tf-keras's legacy class calls a slot, and what it is called here.
    _legacy_slot_names: ClassVar[tuple[tuple[str, str], ...]] = ()

    # Pairs of an argument's old name, which still works, and its present one.
    _former_names: ClassVar[tuple[tuple[str, str], ...]] = ()

    _optimizer_step: ClassVar[Array] = None

    def optimizer_step(self, step: Array) -> Array:
        """The optimizer's count, which a schedule follows. `step` is lower for a variable that has missed steps."""
        return step if self._optimizer_step is None else self._optimizer_step

    def slots(self) -> list[Slot]:
        """The state kept for each variable."""
        return []

    def update(self, weight: Array, gradient: Array, state: State, step: Array) -> tuple[Array, State]:
        """The new weight and the slots that changed. `step` counts this variable's steps from 1."""
        raise NotImplementedError(f"{type(self).__name__} must define update(weight, gradient, state, step).")

    def for_variable(self, path: str, shape: tuple[int, ...]) -> "Rule":
        """The rule that one variable follows, where that depends on its path or shape. See `knowing`."""
        return self

    def knowing(self, **facts: Any) -> "Rule":
        """A copy with these hashable attributes, for `for_variable` to return. They stay out of the config."""
        return self._with(**{name: clean(name, fact, Any) for name, fact in facts.items()})

    def effective_rate(self, shared: State, step: Array) -> Array:
        """The rate that a step really used, for `OptimizerMetrics`."""
        return getattr(self, "learning_rate", math.nan)

    def _doubt(self, name: str) -> str | None:
        """A warning about an argument whose value is probably a mistake."""

    def ignores_zero_gradients(self) -> bool:
        """True if a row whose gradient is zero changes in nothing, so that any sparse step can skip it."""
        return False

    def compiles(self) -> bool:
        """False keeps XLA away from this rule."""
        return True

    def _multiplies_in_bfloat16(self) -> bool:
        return False

    def shared_slots(self) -> list[Slot]:
        """Scalars common to all variables. `measure` and `update` find them in `state`."""
        return []

    def measure(self, weight: Array, gradient: Array, state: State, step: Array) -> State:
        """One variable's part of the sums that `update_shared` needs."""
        return {}

    def update_shared(self, sums: State, shared: State, step: Array) -> State:
        """The shared slots that changed. Runs after every `measure` and before any `update`."""
        return {}

    def for_evaluation(self, weight: Array, state: State, step: Array) -> tuple[Array, State]:
        """The weight to evaluate with, after `step` steps, where that is not the one trained."""
        return weight, {}

    def for_training(self, weight: Array, state: State, step: Array) -> tuple[Array, State]:
        """Undoes `for_evaluation`. With this defined, `fit` ends on the evaluation weights."""
        return weight, {}

    def constrained(self, weight: Array, state: State, constraint: Callable[[Array], Array]) -> tuple[Array, State]:
        """Applies a variable's constraint after a step, for a rule whose slots must obey it too."""
        return constraint(weight), {}


@dataclass(frozen=True)
class Follower(Rule):
    """A rule that runs after another optimizer's step and gets no gradient: a wrapper's maths."""

    def delay(self) -> int:
        """How many of the optimizer's steps pass before a variable begins to count its own."""
        return 0

    def is_due(self, step: Array) -> Array:
        """Whether to run after this step of a variable."""
        return step > 0


def defines(rule: Rule, method: str) -> bool:
    """Whether a rule has its own version of an optional method."""
    return getattr(type(rule), method) is not getattr(Follower, method)
