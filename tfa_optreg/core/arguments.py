"""The present values of an optimizer's arguments. Each is in one place: a variable if it has one, else the settings."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tfa_optreg import ops
from tfa_optreg.core.runtime import Platform
from tfa_optreg.core.settings import Settings
from tfa_optreg.step.values import Adjustable, is_function, is_variable

RATE = "learning_rate"


def as_typed(number: Any) -> float:
    """The shortest digits that give this float32, which are as a rule those that were typed."""
    return float(str(np.float32(number)))


class Number(float):
    """A float that can be assigned to, as `backend.set_value` and Keras 2's callbacks do."""

    dtype = np.dtype("float32")
    assign: Callable[..., Any]

    @classmethod
    def of(cls, value: float, assign: Callable[[Any], Any]) -> "Number":
        number = cls(value)
        number.assign = lambda new, *_, **__: assign(new)
        return number

    def numpy(self) -> np.float32:
        return np.float32(self)

    def __reduce__(self) -> tuple[type, tuple[float]]:
        return float, (float(self),)


class Arguments:
    """Attributes:
    held: The variables that the host hands out in place of numbers, such as Keras's rate.
    changes: For each other argument that may vary, the variable of its `Adjustable`.
    """

    def __init__(self, settings: Settings, platform: Platform, name: str) -> None:
        self.settings, self._platform, self.name = settings, platform, name
        self.held: dict[str, Any] = {}
        self.changes: dict[str, Any] = {}
        self._has_variables = False

    def make_variables(self) -> None:
        """Not part of the constructor, because in TensorFlow 1 this ties the optimizer to a graph."""
        values, self._has_variables = self.settings.values(), True
        for name in self._platform.held_arguments(self.settings.varying()):
            # Keras 3 and 2 keep a place for the rate, whatever it is now.
            if name not in self.held and (
                isinstance(values[name], float) or self._platform.lists_rate()
            ):
                number = values[name] if isinstance(values[name], float) else 0.0
                self.held[name] = self._platform.new_argument(self.name, name, number)
        for name in self.adjustable():
            if name not in self.changes:
                self.changes[name] = self._platform.new_change(self.name, name)

    def is_held(self, name: str) -> bool:
        is_number = isinstance(self.settings.values().get(name), float)
        return is_number and name in self._platform.held_arguments(self.settings.varying())

    def adjustable(self) -> list[str]:
        values = self.settings.values()
        return [
            name
            for name in self.settings.varying()
            if not self.is_held(name) and not is_variable(values[name])
        ]

    def present(self, name: str) -> Any:
        """An argument as a config or a copy takes it. This makes no variable."""
        if self.is_held(name) and name in self.held:
            return self.held[name]
        change = self._platform.runtime.peek(self.changes[name]) if name in self.changes else None
        return as_typed(max(change, 0.0)) if change else self.settings.values()[name]

    def get(self, name: str, assign: Callable[[Any], Any]) -> Any:
        """An argument as its attribute reads."""
        if self.is_held(name):
            self.make_variables()
        value = self.present(name)
        return (
            Number.of(value, assign)
            if isinstance(value, float) and name in self.settings.varying()
            else value
        )

    def for_step(self) -> dict[str, Any]:
        values = self.settings.values()
        found = {
            name: self.held[name] if self.is_held(name) else values[name]
            for name in self.settings.varying()
        }
        given = {name: 0.0 if values[name] is None else values[name] for name in self.adjustable()}
        return found | {
            name: Adjustable(value, self.changes[name]) for name, value in given.items()
        }

    def configure(self, settings: Settings, name: str) -> None:
        """Takes settings in which one argument is new. No step may have been traced."""
        self.settings = settings
        if not self._has_variables:
            return
        self.make_variables()
        if self.is_held(name):
            self._platform.runtime.store(self.held[name], settings.values()[name])
        if name in self.changes and self._platform.runtime.peek(self.changes[name]):
            self._platform.runtime.store(self.changes[name], 0.0)

    def can_adjust(self, name: str, value: Any) -> bool:
        """Whether a step that is already traced can follow this value."""
        may_be_none = name == "weight_decay"
        return (
            name in self.settings.varying()
            and not is_function(value)
            and (value is not None or may_be_none)
        )

    def adjust(self, name: str, value: Any) -> Any:
        """Changes an argument through its variable. `value` is a number or a tensor."""
        given, runtime = self.settings.values()[name], self._platform.runtime
        value = 0.0 if value is None else value
        self.make_variables()
        if self.is_held(name) or is_variable(given):
            return runtime.store(self.held[name] if self.is_held(name) else given, value)
        value = (
            np.float32(value)
            if isinstance(value, float)
            else runtime.engine().read(value, "float32")
        )
        return runtime.store(
            self.changes[name], ops.cast(ops.where(value > 0, value, -1.0), "float32")
        )
