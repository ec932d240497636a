"""What every algorithm is: arguments, slots and a pure update."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Literal, TypeAlias

from tfa_optreg.ops import Array
from tfa_optreg.rules.arguments import Arguments

State: TypeAlias = dict[str, Array]


@dataclass(frozen=True)
class Slot:
    """A piece of state. Slots' names and order are part of the saved format.

    Attributes:
        name: Its key in `state`.
        shape: None for the weight's shape, `()` for a scalar, or any other shape.
        initial: The number that it starts from, or "weight" for a copy of the weight.
    """

    name: str
    shape: tuple[int, ...] | None = None
    initial: float | Literal["weight"] = 0.0


@dataclass(frozen=True)
class Rule(Arguments):
    """An optimizer's maths. Subclass it as a frozen dataclass whose fields are the arguments.

    Attributes:
        lazy_by_default: The default of `lazy_update`.
        supports_lazy: False where a variable's rows cannot be updated on their own.
    """

    lazy_by_default: ClassVar[bool] = False
    supports_lazy: ClassVar[bool] = True

    # False where `learning_rate` is no step size, so that `lr_multipliers` scales the move instead.
    _rate_scales_step: ClassVar[bool] = True

    # True where an infinite square leads to no NaN, so that the step need not spend time capping gradients.
    _survives_overflow: ClassVar[bool] = False

    # The arguments that `exclude_from_weight_decay` sets to 0.
    _decay_arguments: ClassVar[tuple[str, ...]] = ("weight_decay", "adam_weight_decay")

    _options_without_effect: ClassVar[tuple[str, ...]] = ()

    # Pairs of a further attribute and the argument that it stands for.
    _attribute_names: ClassVar[tuple[tuple[str, str], ...]] = ()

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
        """The rule that one variable follows, where that depends on its name or shape."""
        return self

    def compiles(self) -> bool:
        """False keeps XLA away from this rule."""
        return True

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
