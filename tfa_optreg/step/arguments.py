"""The present values of an optimizer's arguments, which users and callbacks may change.

A traced step sees only variables. So an argument that may vary has one, of either kind:

- A held argument *is* its variable, because the host's users expect one, as for Keras's rate.
- An adjustable argument stays in the settings. Its variable holds only a later change.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tfa_optreg import ops
from tfa_optreg.ops import Array
from tfa_optreg.protocols import Op, Value, Variable, Varying, is_function, is_variable
from tfa_optreg.step.settings import RATE, Settings

if TYPE_CHECKING:
    from tfa_optreg.backends.base import Backend
    from tfa_optreg.hosts.base import Host


def as_typed(number: Array) -> float:
    """The shortest digits that give this float32, which are usually those that were typed."""
    return float(str(np.float32(number)))


class AssignableFloat(float):
    """A float that can be assigned to, as Keras 2's `set_value` and its callbacks do."""

    dtype = np.dtype("float32")
    _setter: Callable[[Value], Op]

    @classmethod
    def of(cls, value: float, setter: Callable[[Value], Op]) -> AssignableFloat:
        number = cls(value)
        number._setter = setter
        return number

    def assign(self, value: Value, *_: object, **__: object) -> Op:
        return self._setter(value)

    def numpy(self) -> np.float32:
        return np.float32(self)

    def __reduce__(self) -> tuple[type, tuple[float]]:
        return float, (float(self),)


class LiveArguments:
    """The settings, and the variables of the arguments that may vary.

    Attributes:
        optimizer_name: Goes into the names of new variables.
    """

    def __init__(self, settings: Settings, host: Host, optimizer_name: str) -> None:
        self._settings = settings
        self.optimizer_name = optimizer_name
        self._host = host
        self._backend = host.backend
        self._held: dict[str, Variable] = {}
        self._changes: dict[str, Variable] = {}
        self._has_variables = False

    @property
    def settings(self) -> Settings:
        """The arguments as they were given. `present` knows of later changes."""
        return self._settings

    def make_variables(self) -> None:
        """Not part of the constructor, because in TensorFlow 1 it ties an optimizer to a graph."""
        self._has_variables = True
        values = self.settings.values()
        for name in self._host.held_arguments(self.settings.varying()):
            is_number = isinstance(values[name], float)
            # Where the rate is state, it keeps its place there even while it is a callable.
            if name not in self._held and (is_number or self._host.rate_is_state):
                value = values[name] if is_number else 0.0
                self._held[name] = self._host.new_held_argument(self.optimizer_name, name, value)
        for name in self._change_names():
            if name not in self._changes:
                self._changes[name] = self._host.new_change(self.optimizer_name, name)

    def held_variables(self) -> dict[str, Variable]:
        """All that have been made, also for arguments that have since ceased to be numbers."""
        return dict(self._held)

    def change_variables(self) -> dict[str, Variable]:
        names = [name for name in self._change_names() if name in self._changes]
        return {name: self._changes[name] for name in names}

    def steering(self) -> dict[str, Variable]:
        """Those among the changes that steer a schedule."""
        return {name: self._changes[name] for name in STEERING if name in self._changes}

    def is_held(self, name: str) -> bool:
        may_be_held = name in self._host.held_arguments(self.settings.varying())
        return may_be_held and isinstance(self.settings.values()[name], float)

    def _change_names(self) -> list[str]:
        values = self.settings.values()
        not_held = [name for name in self.settings.varying() if not self.is_held(name)]
        adjustable = [name for name in not_held if not is_variable(values[name])]
        is_steered = self.settings.has_schedule() and not self._backend.in_v1_graph()
        return [*adjustable, *STEERING] if is_steered else adjustable

    # Reading

    def present(self, name: str) -> Value:
        """An argument as a config or a copy takes it. This makes no variable."""
        if self.is_held(name) and name in self._held:
            return self._held[name]
        change = self._backend.peek(self._changes[name]) if name in self._changes else None
        return as_typed(max(change, 0.0)) if change else self.settings.values()[name]

    def for_step(self) -> dict[str, Varying]:
        """The arguments that may vary, in the forms that `current` takes."""
        values = self.settings.values()
        found: dict[str, Varying] = {}
        for name in self.settings.varying():
            if self.is_held(name):
                found[name] = self._held[name]
            elif is_variable(values[name]):
                found[name] = values[name]
            else:
                given = 0.0 if values[name] is None else values[name]
                found[name] = Adjustable(given, self._changes[name])
        return found

    # Changing

    def replace_fixed(self, settings: Settings) -> None:
        """Takes settings in which no argument that may vary is new, so that no variable changes."""
        self._settings = settings

    def reconfigure(self, settings: Settings, name: str) -> None:
        """Takes settings in which one argument is new. No step may have been traced."""
        self._settings = settings
        if not self._has_variables:
            return
        self.make_variables()
        if self.is_held(name):
            self._backend.set_value(self._held[name], settings.values()[name])
        if name in self._changes and self._backend.peek(self._changes[name]):
            self._backend.set_value(self._changes[name], 0.0)
        if name == RATE:
            self.steer(RATE_SCALE, 0.0)

    def steer(self, name: str, change: float) -> Op:
        """Sets one of the variables of `steering`, if there is a schedule. 0 undoes a change."""
        if name not in self._changes:
            return None
        return self._backend.set_value(self._changes[name], np.float32(change))

    def can_adjust(self, name: str, value: Value) -> bool:
        """Whether a step that is already traced can follow this value."""
        if name not in self.settings.varying() or is_function(value):
            return False
        return value is not None or name == "weight_decay"  # There, None means 0.

    def adjust(self, name: str, value: Array) -> Op:
        """Changes an argument through its variable. `value` is a number, a tensor or None."""
        value = 0.0 if value is None else value
        self.make_variables()
        if name == RATE:
            self.steer(RATE_SCALE, 0.0)
        if self.is_held(name):
            return self._backend.set_value(self._held[name], value)
        given = self.settings.values()[name]
        if is_variable(given):
            return self._backend.set_value(given, value)
        if isinstance(value, float):
            value = np.float32(value)
        else:
            value = self._backend.read(value, "float32")
        change = ops.where(value > 0, value, CHANGED_TO_ZERO)
        return self._backend.set_value(self._changes[name], ops.cast(change, "float32"))


# What an argument that may vary is worth at a given step


# What a change variable holds for a change to 0, since 0 there means no change.
CHANGED_TO_ZERO = -1.0

# The change variables that steer a schedule: a callback's factor on the rate, and the count at
# which the schedule last began.
RATE_SCALE = "rate_scale"
SCHEDULE_START = "schedule_start"
STEERING = (RATE_SCALE, SCHEDULE_START)


class Adjustable(NamedTuple):
    """An argument as it was given, and a variable through which a traced step learns of a change.

    The variable holds 0 for no change, so a program that zeroes all state keeps its arguments.
    """

    given: Varying
    change: Variable


def current(value: Varying | Adjustable, iterations: Array, backend: Backend, dtype: str) -> Array:
    """The value for the step that follows `iterations` earlier ones."""
    if isinstance(value, Adjustable):
        change = backend.scalar(value.change, dtype)
        given = current(value.given, iterations, backend, dtype)
        return ops.where(ops.equal(change, 0.0), given, ops.maximum(change, 0.0))
    if is_function(value):
        value = backend.result_of(value, iterations)
    return backend.scalar(value, dtype)


def since_start(iterations: Array, start: Variable | None, backend: Backend) -> Array:
    """The count that schedules follow. `start` is the variable for `SCHEDULE_START`, if any."""
    if start is None:
        return iterations
    earlier = ops.cast(backend.scalar(start), ops.dtype(iterations))
    return ops.where(iterations >= earlier, iterations - earlier, iterations)


def scaled_rate(rate: Array, scale: Variable | None, backend: Backend) -> Array:
    """`scale` is the variable for `RATE_SCALE`, if any."""
    if scale is None:
        return rate
    return rate * current(Adjustable(1.0, scale), None, backend, ops.dtype(rate))


def decayed_rate(rate: Array, decay: float, iterations: Array) -> Array:
    """The rate under the option `decay`."""
    if not decay:
        return rate
    return rate / (1 + decay * ops.cast(iterations, ops.dtype(rate)))
