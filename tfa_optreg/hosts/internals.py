"""What is inside one of our optimizers, and the functions by which other folders reach it.

They are functions, so that the optimizers that users hold have no public names for their insides.
"""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Protocol, TypeGuard, cast

from tfa_optreg.interfaces.host import Host
from tfa_optreg.protocols import Config, Optimizer, Variable
from tfa_optreg.rules.base import Rule
from tfa_optreg.saving.loader import Loader
from tfa_optreg.steppers import configs
from tfa_optreg.steppers.base import Stepper


@dataclasses.dataclass(frozen=True)
class Blueprint:
    """What one of our classes was made from. Users' subclasses inherit it.

    Attributes:
        construct: Its `__init__`, whatever a subclass has made of that.
    """

    rule: type[Rule]
    signature: inspect.Signature
    construct: Callable[..., None]


class Recipe(Protocol):
    """What has chosen an optimizer's arguments. Until the first step, it may choose again."""

    def before_first_step(self, variables: Sequence[Variable]) -> None: ...

    def save(self, section: Any) -> None:
        """Adds to the optimizer's part of a `.keras` or `.weights.h5` file."""

    def before_load(self, section: Any) -> None: ...


@dataclasses.dataclass
class Internals:
    """An optimizer's parts, in an object that Keras's tracking of attributes leaves alone."""

    stepper: Stepper
    loader: Loader
    recipe: Recipe | None = None

    @classmethod
    def of(cls, stepper: Stepper) -> "Internals":
        return cls(stepper, Loader(stepper))


class Ours:
    """The base of all our optimizers, on every host."""

    _host: ClassVar[Host]
    _blueprint: ClassVar[Blueprint]
    _internals: Internals

    def _start(self, stepper: Stepper, given: Config) -> None:
        """Runs the API's own constructor, and then sets `_internals`."""
        raise NotImplementedError

    def _is_started(self) -> bool:
        return "_internals" in vars(self)

    def _arguments_outside_config(self) -> Config:
        """Those that a copy needs, and that no config holds."""
        return {}


def new_class(base: type, blueprint: Blueprint, members: dict[str, Any]) -> type:
    """A subclass of a facade, named after its rule."""
    return type(base)(blueprint.rule.__name__, (base,), members | {"_blueprint": blueprint})


def start(optimizer: Ours, stepper: Stepper, given: Config) -> None:
    """Finishes an optimizer's construction. `given` has all of its arguments."""
    stepper.belong_to(cast(Optimizer, optimizer))
    optimizer._start(stepper, given)


def become(optimizer: Ours, other: Ours) -> None:
    """Gives an optimizer the class and the insides of another, which must not be used again.

    So all that hold it, such as a model, a loss scale or a user's loop, hold the other from now on.
    """
    internals = optimizer._internals  # It stays, since a checkpoint may hold it.
    internals.stepper, internals.loader = stepper_of(other), loader_of(other)
    internals.stepper.belong_to(cast(Optimizer, optimizer))
    object.__setattr__(optimizer, "__class__", type(other))
    # Those that begin with "_self_" are what TensorFlow's checkpoints know of each object.
    taken = {name: value for name, value in vars(other).items() if not name.startswith("_self_")}
    vars(optimizer).update(taken, _internals=internals)


def is_ours(optimizer: object) -> TypeGuard[Ours]:
    return isinstance(optimizer, Ours)


def is_users_subclass(cls: type[Ours]) -> bool:
    return "_blueprint" not in vars(cls)


def host_of(optimizer: Ours | type[Ours]) -> Host:
    return optimizer._host


def blueprint_of(optimizer: Ours | type[Ours]) -> Blueprint:
    return optimizer._blueprint


def stepper_of(optimizer: Ours) -> Stepper:
    return optimizer._internals.stepper


def loader_of(optimizer: Ours) -> Loader:
    return optimizer._internals.loader


def recipe_of(optimizer: Ours) -> Recipe | None:
    return optimizer._internals.recipe


def set_recipe(optimizer: Ours, recipe: Recipe) -> None:
    optimizer._internals.recipe = recipe


def synced_stepper_of(optimizer: Ours) -> Stepper:
    """The stepper, with its variables up to date even in the middle of a `fit` on JAX."""
    stepper = stepper_of(optimizer)
    stepper.host.sync(stepper.surroundings.model())
    return stepper


def arguments_for(cls: type[Ours], stepper: Stepper) -> Config:
    """What to give this class for an optimizer like the stepper's. Objects are not yet encoded."""
    parameters = frozenset(blueprint_of(cls).signature.parameters)
    return {"name": stepper.name} | configs.for_parameters(stepper, parameters)
