"""What every transform is: arguments, slots, and pure functions that change parts of a step."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from typing_extensions import Self

from tfa_optreg.ops import Array
from tfa_optreg.parts.anatomy import Axes
from tfa_optreg.parts.selectors import Selectors
from tfa_optreg.rules import fields
from tfa_optreg.rules.base import Slot, State
from tfa_optreg.text import fold, suggestion

# The methods by which a transform acts, in the order in which a step calls them.
HOOKS = ("on_gradient", "on_decay", "on_move", "on_weight")


class Context(NamedTuple):
    """What a transform's methods may look at. In a lazy step the arrays hold only some rows.

    Args:
        weight: The variable's value before this step.
        gradient: What the rule gets. In `on_gradient`, what it would get without any transform.
        move: What the rule adds to the weight, apart from its decay. None in `on_gradient` and
            `on_weight`.
        state: The values of the transform's own slots.
        step: This step's number among the variable's own, from 1.
    """

    weight: Array
    gradient: Array
    move: Array
    state: State
    step: Array


@dataclass(frozen=True)
class Transform(fields.Checked):
    """A change to any rule's step. Subclass it as a frozen dataclass whose fields are arguments.

    Define one or more of the methods that begin with `on_`. Each returns its first argument as
    changed, and a dict of the slots that changed.

    Args:
        only: Selectors of the variables that it acts on, in place of its default ones.

    Attributes:
        acts_on: Its default variables: "all", "all outside the head", "matrices" or "matrices
            outside the head". With either of the last two it never acts on a vector, even one that
            `only` chooses.
        supports_lazy: False where a variable's rows cannot be treated on their own.
        variable_shape: The whole shape of the variable at hand, in a lazy step too.
        axes: Which axes of that variable are its `inputs` and `outputs`. None for a vector.
    """

    only: Selectors | None = field(default=None, kw_only=True)

    acts_on: ClassVar[str] = "all"
    supports_lazy: ClassVar[bool] = True
    variable_shape: ClassVar[tuple[int, ...]] = ()
    axes: ClassVar[Axes | None] = None

    def for_variable(self, path: str, shape: tuple[int, ...]) -> "Transform | None":
        """The transform that one of its variables gets, or None to leave that one alone.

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

    def slots(self) -> list[Slot]:
        """The state that is kept for each of its variables."""
        return []

    def compiles(self) -> bool:
        """False keeps XLA away from the step of its variables."""
        return True

    def on_gradient(self, gradient: Array, context: Context) -> tuple[Array, State]:
        """Changes the gradient, after any clipping and before the rule.

        Args:
            gradient: As the earlier transforms have left it.
            context: The rest of the step.
        """
        return gradient, {}

    def on_decay(self, factor: Array, context: Context) -> tuple[Array, State]:
        """Changes how much of its weight decay each element gets.

        Args:
            factor: What the decay is multiplied by. It starts as ones of the weight's shape.
            context: The rest of the step.
        """
        return factor, {}

    def on_move(self, move: Array, context: Context) -> tuple[Array, State]:
        """Changes what the rule adds to the weight. That includes the rate, but not the decay.

        Args:
            move: As the earlier transforms have left it.
            context: The rest of the step.
        """
        return move, {}

    def on_weight(self, weight: Array, context: Context) -> tuple[Array, State]:
        """Changes the new weight, after the move and the decay and before any constraint.

        It is treated as a constraint: a schedule-free rule applies it to each of its two points.

        Args:
            weight: As the earlier transforms have left it.
            context: The rest of the step.
        """
        return weight, {}


def has_hook(transform: Transform, hook: str) -> bool:
    return getattr(type(transform), hook) is not getattr(Transform, hook)


@dataclass(frozen=True)
class OnMatrix(Transform):
    """The base of our transforms that need a whole matrix, and so always have `axes`."""

    axes: ClassVar[Axes]
    supports_lazy = False


# The names by which configs hold transforms. A class has one as soon as it is defined


def is_built_in(cls: type[Transform]) -> bool:
    """False for a user's transform, even if it is a subclass of one of ours."""
    return cls.__module__.startswith(f"{__package__}.")


def name_of(cls: type[Transform]) -> str:
    """A user's has its module too, so it is never taken for one of ours, present or future."""
    return cls.__name__ if is_built_in(cls) else f"{cls.__module__}.{cls.__qualname__}"


def transform_named(given: str) -> type[Transform]:
    """By its whole name, or else by that of the class alone. Nothing is imported."""
    classes = {name_of(cls): cls for cls in _subclasses(Transform)}  # A redefinition comes later.
    by_folded = {fold(name): cls for name, cls in classes.items()}
    if fold(given) in by_folded:
        return by_folded[fold(given)]

    class_name = fold(given.rpartition(".")[2])
    users = [name for name in classes if "." in name]
    candidates = [name for name in users if fold(classes[name].__name__) == class_name]
    if len(candidates) == 1:
        return classes[candidates[0]]
    if candidates:
        raise ValueError(f"The transform {given!r} could be any of {candidates}. Name one in full.")
    known = sorted({cls.__name__ for cls in classes.values()})
    raise ValueError(
        f"{given!r} is no known transform.{suggestion(given, known)} Define or import your own "
        f"before it is named or loaded. These are known: {', '.join(known)}"
    )


def _subclasses(base: type[Transform]) -> Iterator[type[Transform]]:
    for cls in base.__subclasses__():
        if cls is not OnMatrix:
            yield cls
        yield from _subclasses(cls)
