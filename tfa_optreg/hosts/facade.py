"""The optimizers that users hold: what they have on every host, their insides, and their copies.

Each host's file adds the methods of its own API, and the registry the constructor.
"""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, TypeAlias, TypeGuard, cast

import numpy as np

from tfa_optreg import hosts
from tfa_optreg.hosts import serialization
from tfa_optreg.hosts.base import ApiOptimizer, Host
from tfa_optreg.ops import Array
from tfa_optreg.protocols import (
    Config,
    Gradient,
    Optimizer,
    Value,
    Variable,
    is_function,
    is_variable,
    takes_step,
)
from tfa_optreg.rules.base import Rule
from tfa_optreg.saving import manifest
from tfa_optreg.saving.loader import Loader
from tfa_optreg.step import arguments, editing, measuring, summary
from tfa_optreg.step.node import StepRequest
from tfa_optreg.step.state import Purpose, stored
from tfa_optreg.step.stepper import Recipe, Stepper

# The methods by which the APIs' own base classes let a subclass shape a step.
_NEVER_CALLED = {
    "update_step",
    "_backend_update_step",
    "_resource_apply_dense",
    "_resource_apply_sparse",
    "_apply_dense",
    "_apply_sparse",
    "_create_slots",
    "_prepare_local",
    "_clip_gradients",
}

# From an optimizer and its arguments to the arguments for a new one.
Change: TypeAlias = Callable[[ApiOptimizer, Config], Config]


@dataclasses.dataclass(frozen=True)
class Blueprint:
    """What one of our classes was made from. Users' subclasses inherit it.

    Attributes:
        construct: Its `__init__`, whatever a subclass has made of that.
    """

    rule: type[Rule]
    signature: inspect.Signature
    construct: Callable[..., None]


@dataclasses.dataclass
class Internals:
    """An optimizer's parts, in an object that Keras's tracking of attributes leaves alone."""

    stepper: Stepper
    loader: Loader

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


class Facade(Ours):
    """The methods that our optimizers have on every host. Each hands its work downward."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # A mixin's method would be lost too. Those of the API's own base classes are meant to be.
        added = [each for each in cls.__mro__ if not _is_of_library(each)]
        lost = sorted({method for each in added for method in vars(each).keys() & _NEVER_CALLED})
        if lost:
            raise TypeError(
                f"{cls.__name__}.{lost[0]} would never be called, because tfa_optreg takes the "
                "whole step itself. To change the maths, write a tfa_optreg.Rule. To accumulate "
                "gradients, pass gradient_accumulation_steps."
            )

    def __repr__(self) -> str:
        """Keras prints this when it refuses an optimizer of another API."""
        name = type(self).__name__
        other_hosts = [host for host in ("keras3", "keras2") if host != self._host.name]
        others = " or ".join(f"tfa_optreg.optimizers.{host}.{name}" for host in other_hosts)
        description = self._host.description
        return f"<{name} for {description} at {id(self):#x}; the other Keras needs {others}>"

    # Attributes for which the class has no property

    def __getattr__(self, name: str) -> Value:
        # An inner optimizer has none, because Keras would find it there and save it twice.
        if not name.startswith("__") and self._is_started():
            stepper = self._internals.stepper
            if name in stepper.extra_attributes() or self._passes_on(name):
                return stepper.get(name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Value) -> None:
        if isinstance(getattr(type(self), name, None), property):
            object.__setattr__(self, name, value)  # The API's base class would wrap or keep it.
        elif self._passes_on(name):
            self._internals.stepper.set(name, value)
        else:
            super().__setattr__(name, value)

    def _passes_on(self, name: str) -> bool:
        """Whether this is an argument of a wrapper's inner optimizer alone."""
        if hasattr(type(self), name) or not self._is_started():
            return False
        return name in self._internals.stepper.passed_on_arguments()

    def _decayed_lr(self, var_dtype: Any) -> Array:
        """The rate of the next step, under the name that programs written for Addons log it by."""
        stepper = self._internals.stepper
        backend = stepper.backend
        rate = backend.read(stepper.next_rate(), getattr(var_dtype, "name", var_dtype))
        return arguments.decayed_rate(rate, stepper.rate_decay(), backend.read(stepper.iterations))

    # State

    def _state_variables(self) -> list[Variable]:
        """What the API's `variables` gives."""
        root = loader_of(self).restored_stepper()
        state = [listed for _, listed in root.tree_state() if listed.purpose is not Purpose.HYPER]
        variables = [stored(listed.variable) for listed in state]
        if root.backend.has_stateless_steps:  # There, a step sees only what is listed here.
            steppers = root.steppers()
            variables += [total for stepper in steppers for total in stepper.metric_totals.values()]
            logs = filter(None, (stepper.gradient_log for stepper in steppers))
            variables += [log.variable for log in logs if log.variable is not None]
            values = [value for stepper in steppers for value in stepper.settings.every_value()]
            variables += {id(value): value for value in values if is_variable(value)}.values()
        return variables

    def get_slot(self, var: Variable, slot_name: str) -> Array:
        """A slot's variable or, if `state_dtype` has packed it, its values.

        Args:
            var: The variable that the slot belongs to.
            slot_name: One of `get_slot_names()`.

        Raises:
            KeyError: If the variable has no such slot.
        """
        return loaded_stepper_of(self).state.slot(var, slot_name)

    def get_slot_names(self) -> list[str]:
        """The names of the slots that have been made so far."""
        return loader_of(self).restored_stepper().state.slot_names()

    def get_weights(self) -> list[np.ndarray]:
        """The state, followed by two arrays that say whose it is."""
        return manifest.with_checksums(list(loader_of(self).arrays()))

    def set_weights(self, weights: Sequence[Array]) -> None:
        """Loads the state. If the variables are not known yet, the slots wait until they are.

        Args:
            weights: A list that `get_weights` gave.
        """
        loader = loader_of(self)
        loader.load(loader.read_list(manifest.mended(weights)))

    def reset_state(self) -> None:
        """Starts the step count and all slots afresh, in inner optimizers too. Arguments stay."""
        loader_of(self).reset()

    def finalize_variable_values(self, var_list: Iterable[Variable]) -> None:
        """Ends training: with `use_ema` or a schedule-free rule, variables take their averages.

        Args:
            var_list: The variables to overwrite.
        """
        loaded_stepper_of(self).finalize(list(var_list))

    # Seeing what it does

    def summary(self, print_fn: Callable[[str], object] = print, expand: bool = False) -> None:
        """Prints the rate, the clipping, what is done with each variable, and useless selectors.

        Args:
            print_fn: Is called once, with the whole text.
            expand: Gives each variable its own row. Otherwise those treated alike share one.
        """
        self._host.sync(stepper_of(self).surroundings.model())
        stepper = loaded_stepper_of(self)
        stepper.build(loader_of(self).model_variables())
        if stepper.state.is_empty():
            raise ValueError(
                "The variables are not known yet. "
                "Compile a built model with this optimizer, or build it."
            )
        print_fn(summary.text(stepper, expand))

    def track_metrics(self, is_on: bool = True) -> None:
        """Measures every step that is traced from now on. See `read_metrics`.

        Args:
            is_on: False stops that.
        """
        steppers = measuring.measurable(synced_stepper_of(self))
        if not steppers:
            raise TypeError(
                "Only tfa_optreg's own rules can be measured, "
                f"and this {type(self).__name__} holds none."
            )
        switch = measuring.start if is_on else measuring.stop
        for stepper in steppers:
            switch(stepper)

    def read_metrics(self) -> dict[str, float]:
        """What `callbacks.OptimizerMetrics` logs, over the steps since the last call."""
        return measuring.read(measuring.measurable(synced_stepper_of(self)))

    # Configs and copies

    def get_config(self) -> Config:
        """The arguments, as `from_config` takes them."""
        arguments = arguments_for(type(self), self._internals.stepper)
        return serialization.encode_all(self._host, arguments)

    def __deepcopy__(self, memo: dict[int, Any]) -> Ours:
        """The copy has state of its own, for the same variables or for copies of them."""
        stepper = loader_of(self).restored_stepper()
        state = self.get_weights()
        twin = _Blanking(keeps_objects=True).blank_of(self).make()
        memo[id(self)] = twin
        twin.__dict__.update(copy.deepcopy(_added_attributes(self, twin), memo))
        twin.set_weights(state)
        loader_of(twin).link_to_copies(stepper.state.variables(), memo)
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        state = self.get_weights()
        blank = _Blanking(keeps_objects=False).blank_of(self)
        return _unpickled, (blank, _added_attributes(self, blank.make()), state)


def _is_of_library(cls: type) -> bool:
    return cls.__module__.partition(".")[0] in ("keras", "tf_keras", "tensorflow", "tfa_optreg")


def request_for(
    pairs: Sequence[tuple[Gradient, Variable]],
    aggregates: bool = True,
    only_decayed: Sequence[Variable] | None = None,
) -> StepRequest:
    gradients = [gradient for gradient, _ in pairs]
    variables = [variable for _, variable in pairs]
    return StepRequest(gradients, variables, aggregates, only_decayed)


# The insides. These are functions, so that users' optimizers have no public names for them.


def is_ours(optimizer: object) -> TypeGuard[Ours]:
    return isinstance(optimizer, Ours)


def is_started(optimizer: Ours) -> bool:
    return optimizer._is_started()


def is_users_subclass(cls: type[Ours]) -> bool:
    return "_blueprint" not in vars(cls)


def host_of(optimizer: Ours | type[Ours]) -> Host:
    return optimizer._host


def blueprint_of(optimizer: Ours | type[Ours]) -> Blueprint:
    return optimizer._blueprint


def stepper_of(optimizer: Ours) -> Stepper:
    return optimizer._internals.stepper


def synced_stepper_of(optimizer: Ours) -> Stepper:
    """The stepper, with its variables up to date even in the middle of a `fit` on JAX."""
    stepper = stepper_of(optimizer)
    stepper.host.sync(stepper.surroundings.model())
    return stepper


def loaded_stepper_of(optimizer: Ours, offered: Sequence[Variable] = ()) -> Stepper:
    """The stepper, with the state of any waiting load in place if its variables can be guessed.

    `offered` are the variables that the caller takes the optimizer to train.
    """
    return loader_of(optimizer).loaded_stepper(offered)


def loader_of(optimizer: Ours) -> Loader:
    return optimizer._internals.loader


def recipe_of(optimizer: Ours) -> Recipe | None:
    return stepper_of(optimizer).recipe


def arguments_for(cls: type[Ours], stepper: Stepper) -> Config:
    """What to give this class for an optimizer like the stepper's. Objects are not yet encoded."""
    parameters = frozenset(blueprint_of(cls).signature.parameters)
    return {"name": stepper.name} | editing.config_for_parameters(stepper, parameters)


# Making one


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
    stepper_of(other).recipe = internals.stepper.recipe
    internals.stepper, internals.loader = stepper_of(other), loader_of(other)
    internals.stepper.belong_to(cast(Optimizer, optimizer))
    object.__setattr__(optimizer, "__class__", type(other))
    # Those that begin with "_self_" are what TensorFlow's checkpoints know of each object.
    taken = {name: value for name, value in vars(other).items() if not name.startswith("_self_")}
    vars(optimizer).update(taken, _internals=internals)


# Copies and pickles: a new optimizer from the same arguments, given the same state.
# Pickles name `_Blank` and `_unpickled` in this module, so those are part of the saved format.


@dataclasses.dataclass
class _Blank:
    """How to make an optimizer of the same class and arguments, without state.

    Attributes:
        cls: The class, or its serialized name.
        host: The name of its host.
        arguments: Inner optimizers are blanks in here.
    """

    cls: Any
    host: str
    arguments: Config

    def make(self) -> ApiOptimizer:
        cls = self.cls
        if isinstance(cls, str):
            cls = hosts.keras(self.host).library.utils.get_registered_object(cls)
        if not issubclass(cls, Ours):
            return cls.from_config(dict(self.arguments))
        # A subclass's own constructor may take other arguments, so it is passed over.
        optimizer = object.__new__(cls)
        blueprint_of(cls).construct(optimizer, **_with_blanks_made(self.arguments))
        return optimizer


def _unpickled(blank: _Blank, attributes: dict[str, Any], state: list[np.ndarray]) -> Ours:
    optimizer = blank.make()
    optimizer.__dict__.update(attributes)
    optimizer.set_weights(state)
    return optimizer


def pickle_by_name(cls: Any, serialized_name: str) -> None:
    """For a class that a function has made, which pickle cannot find by its module."""
    cls._serialized_name = serialized_name


def remade(optimizer: ApiOptimizer, change: Change) -> ApiOptimizer:
    """A new optimizer without state. `change` gives its arguments, and its inner ones'."""
    if hasattr(optimizer, "inner_optimizer"):  # Keras's LossScaleOptimizer.
        return type(optimizer)(remade(optimizer.inner_optimizer, change))
    return _Blanking(keeps_objects=True, change=change).blank_of(optimizer).make()


@dataclasses.dataclass
class _Blanking:
    """Makes blanks.

    Attributes:
        keeps_objects: Whether variables and callables stay as they are, which a pickle cannot do.
    """

    keeps_objects: bool
    change: Change = lambda optimizer, arguments: arguments

    def blank_of(self, optimizer: ApiOptimizer) -> _Blank:
        cls = type(optimizer)
        if isinstance(optimizer, Ours):
            arguments = arguments_for(cls, stepper_of(optimizer))
            arguments |= optimizer._arguments_outside_config()
            arguments = self._detached(optimizer, "", arguments)
        else:
            arguments = optimizer.get_config()
        cls_or_name = vars(cls).get("_serialized_name", cls)
        return _Blank(
            cls_or_name, hosts.name_of_class(cls) or "", self.change(optimizer, arguments)
        )

    def _detached(self, optimizer: Ours, name: str, value: Value) -> Value:
        """An argument without anything of the optimizer's own state in it."""
        if isinstance(value, dict):
            return {key: self._detached(optimizer, key, part) for key, part in value.items()}
        if isinstance(value, list):
            return [self._detached(optimizer, name, part) for part in value]
        if name == "optimizer":
            return self.blank_of(value)
        if is_function(value) and (self.keeps_objects or takes_step(value)):
            return value
        stepper = stepper_of(optimizer)
        is_users_own = any(value is given for given in stepper.settings.every_value())
        if is_users_own and self.keeps_objects:
            return value
        return serialization.encode(stepper.host, name, value)


def _with_blanks_made(value: Value) -> Value:
    if isinstance(value, _Blank):
        return value.make()
    if isinstance(value, dict):
        return {name: _with_blanks_made(part) for name, part in value.items()}
    if type(value) is list:
        return [_with_blanks_made(part) for part in value]
    return value


def _added_attributes(optimizer: Ours, fresh: Ours) -> dict[str, Any]:
    """What a subclass or a user has put on an optimizer, but not what checkpoints have."""
    added = {name: value for name, value in vars(optimizer).items() if name not in vars(fresh)}
    return {name: value for name, value in added.items() if not name.startswith("_self_")}
