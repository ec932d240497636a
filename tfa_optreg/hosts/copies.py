"""Copies and pickles of our optimizers: a new one from the same arguments, given the same state."""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from tfa_optreg import hosts
from tfa_optreg.hosts import serialization
from tfa_optreg.hosts.internals import Ours, arguments_for, blueprint_of, loader_of, stepper_of
from tfa_optreg.hosts.keras_host import ApiOptimizer
from tfa_optreg.protocols import Config, Value, is_function, takes_step

# From an optimizer and its arguments to the arguments for a new one.
Change: TypeAlias = Callable[[ApiOptimizer, Config], Config]


@dataclasses.dataclass
class Blank:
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


def _with_blanks_made(value: Value) -> Value:
    if isinstance(value, Blank):
        return value.make()
    if isinstance(value, dict):
        return {name: _with_blanks_made(part) for name, part in value.items()}
    if type(value) is list:
        return [_with_blanks_made(part) for part in value]
    return value


def deep_copy(original: Ours, state: Sequence[np.ndarray], memo: dict[int, Any]) -> Ours:
    """The copy has state of its own, for the same variables or for copies of them."""
    twin = _Blanking(keeps_objects=True).blank_of(original).make()
    memo[id(original)] = twin
    twin.__dict__.update(copy.deepcopy(_added_attributes(original, twin), memo))
    twin.set_weights(state)
    loader_of(twin).link_to_copies(stepper_of(original).state.variables(), memo)
    return twin


def for_pickle(optimizer: Ours, state: list[np.ndarray]) -> tuple[Any, ...]:
    """What `__reduce__` gives."""
    blank = _Blanking(keeps_objects=False).blank_of(optimizer)
    return unpickled, (blank, _added_attributes(optimizer, blank.make()), state)


def unpickled(blank: Blank, attributes: dict[str, Any], state: list[np.ndarray]) -> Ours:
    optimizer = blank.make()
    optimizer.__dict__.update(attributes)
    optimizer.set_weights(state)
    return optimizer


# The names that released pickles have for these two. New pickles keep to them.
Blank.__module__ = unpickled.__module__ = "tfa_optreg.hosts.facade"
Blank.__qualname__ = "_Blank"
unpickled.__qualname__ = "_unpickled"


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

    def blank_of(self, optimizer: ApiOptimizer) -> Blank:
        cls = type(optimizer)
        if isinstance(optimizer, Ours):
            arguments = arguments_for(cls, stepper_of(optimizer))
            arguments |= optimizer._arguments_outside_config()
            arguments = self._detached(optimizer, "", arguments)
        else:
            arguments = optimizer.get_config()
        cls_or_name = vars(cls).get("_serialized_name", cls)
        return Blank(cls_or_name, hosts.name_of_class(cls) or "", self.change(optimizer, arguments))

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


def _added_attributes(optimizer: Ours, fresh: Ours) -> dict[str, Any]:
    """What a subclass or a user has put on an optimizer, but not what checkpoints have."""
    added = {name: value for name, value in vars(optimizer).items() if name not in vars(fresh)}
    return {name: value for name, value in added.items() if not name.startswith("_self_")}
