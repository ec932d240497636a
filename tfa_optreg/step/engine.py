"""What the step needs from a framework, and the version of it for JAX."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from typing import Any

from tfa_optreg import ops
from tfa_optreg.ops import Array
from tfa_optreg.rules.base import State
from tfa_optreg.step import storage
from tfa_optreg.step.tasks import DeviceTraits, Item, Result, Task, perform


def sound_alarm(message: str, is_error: bool) -> None:
    if is_error:
        raise RuntimeError(message)
    warnings.warn(message, stacklevel=2)


class Engine:
    """Runs tasks one variable at a time, on dense gradients. A variable is anything with `assign`.

    Args:
        convert: Makes an array of a variable or a number.
        raises_when_traced: Whether a traced step may call back to Python to raise. That slows every call to it.
    """

    def __init__(self, convert: Callable[..., Array], raises_when_traced: bool = False) -> None:
        self._convert, self._raises_when_traced = convert, raises_when_traced
        self._condition: Array = None

    def traits(self, item: Item) -> DeviceTraits:
        return DeviceTraits()

    def read(self, value: Any, dtype: str | None = None) -> Array:
        """A variable's value, or a number, as an array."""
        if isinstance(value, int | float) or dtype is None:
            return self._convert(value, dtype)
        return ops.cast(self._convert(value), dtype)

    def scalar(self, value: Any, dtype: str | None = None) -> Array:
        """Like `read`, for a number that the step may branch on. An engine may know it without asking the device."""
        return self.read(value, dtype)

    def scalars(self, values: Sequence[Any]) -> Array:
        """Several of `scalar`, as a vector."""
        return self.stack(values)

    def is_any_set(self, flags: Any) -> Array:
        return ops.sum(self.read(flags)) > 0

    def known_result(self, function: Any, iterations: Array) -> Array:
        """What a schedule or callable gives after this many steps, or None unless that was read ahead."""

    def known_finite(self, gradients: Sequence[Any]) -> Array:
        """Whether all these gradients are finite, or None unless that was read ahead."""

    def assign(self, variable: Any, value: Array) -> None:
        variable.assign(
            value
            if self._condition is None
            else ops.where(self._condition, value, self.read(variable))
        )

    def copy_if(self, condition: Array, variable: Any, slot: Any) -> None:
        self.assign(
            slot, ops.where(condition, self.read(variable, ops.dtype(slot)), self.read(slot))
        )

    def increment(self, counter: Any, amount: Array = 1) -> None:
        self.assign(counter, self.read(counter) + amount)

    def stack(self, scalars: Sequence[Any]) -> Array:
        return ops._call("stack", [self.read(scalar) for scalar in scalars])

    def when(self, condition: Array, action: Callable[[], None]) -> None:
        """Lets `action` change variables only if `condition` holds."""
        # JAX's branches cannot assign, so the action runs and each assignment chooses.
        if not ops._is_traced(condition):
            return action() if condition else None
        outer = self._condition
        self._condition = condition if outer is None else outer & condition
        action()
        self._condition = outer

    def after(self, values: Sequence[Array]) -> contextlib.AbstractContextManager[Any]:
        """A scope for work that must not begin before these values have been read."""
        return contextlib.nullcontext()

    def alarm(self, condition: Array, message: str, is_error: bool) -> None:
        """Warns or raises, from inside a step, if `condition` holds."""
        sound = functools.partial(sound_alarm, message, is_error)
        if not ops._is_traced(condition):
            if condition:
                sound()
        elif is_error and self._raises_when_traced:
            ops.cond(condition, lambda: import_module("jax").debug.callback(sound), lambda: None)

    def sample(self, variable: Any, stride: int) -> Array:
        """A copy of every `stride`th element."""
        return ops.cast(ops.reshape(self.read(variable), (-1,))[::stride], "float32") + 0.0

    def moving_rows(self, item: Item) -> Array:
        """The rows that a lazy step moves, or None for any other step."""

    def scaled(self, gradient: Any, factor: Array) -> Any:
        return gradient * ops.cast(factor, ops.dtype(gradient))

    def run(self, task: Task, items: Sequence[Item], numbers: dict[str, Any]) -> list[State]:
        """Performs a task for each item, stores what changed, and returns the parts of its sums."""
        arrays = {dtype: self.arrays(numbers, dtype) for dtype in {item.dtype for item in items}}
        return [self.run_plainly(task, item, arrays[item.dtype]) for item in items]

    def arrays(self, numbers: dict[str, Any], dtype: str) -> State:
        return {name: self.read(value, dtype) for name, value in numbers.items()}

    def run_plainly(self, task: Task, item: Item, numbers: State) -> State:
        """Performs a task for one item, without compiling it."""
        weight = None if item.variable is None else self.read(item.variable)
        branching = item.recipe.rule._branching_slots
        slots = {
            name: self.scalar(slot) if name in branching else self.read(slot)
            for name, slot in item.slots.items()
        }
        result = perform(
            task, item.recipe, weight, item.gradient, slots, numbers, self.traits(item)
        )
        self.store(item, result, {"": weight, **slots})
        return result.sums

    def store(self, item: Item, result: Result, before: State) -> None:
        for name, value in result.slots.items():
            self.assign(item.slots[name], value)
        if result.weight is not None:
            self.assign(item.variable, result.weight)

    @contextlib.contextmanager
    def checked(self, items: Sequence[Item]) -> Iterator[list[Item]]:
        """The items with gradients in their standard form. Inside, they are known to fit their variables."""
        yield [
            item if item.gradient is None else item._replace(gradient=self._dense(item))
            for item in items
        ]

    def _dense(self, item: Item) -> Array:
        gradient = self.read(item.gradient)
        if ops.shape(gradient) != ops.shape(item.variable):
            raise ValueError(
                f"{item.path} has shape {item.variable.shape}, but its gradient has {gradient.shape}."
            )
        return gradient

    def values(self, gradient: Any) -> Array:
        """The numbers in a gradient, whether it is dense or sparse."""
        return gradient

    def squared_norm(self, x: Array) -> Array:
        return ops.sum(ops.square(x))

    def accumulate(self, total: Any, gradient: Any) -> None:
        """Adds a gradient to a total that is stored as it is."""
        self.assign(total, self.read(total) + ops.cast(gradient, ops.dtype(total)))

    def mark_rows(self, seen: Any, gradient: Any) -> None:
        """Sets `seen` to 1 for the rows that the gradient has."""
        self.assign(seen, ops.zeros_like(self.read(seen)) + 1)

    def accumulated(self, item: Item, total: Any, seen: Any, count: int) -> Any:
        """The mean of `count` accumulated gradients, of which the item's is the last."""
        return self.unpacked(item, self.read(total)) / count

    def unpacked(self, item: Item, total: Array) -> Array:
        if ops.dtype(total) != "int16":
            return total
        return ops.cast(storage.from_half(total, self.traits(item).word), item.dtype)

    def clear(self, total: Any, seen: Any, mean: Any) -> None:
        for variable in (total, seen):
            self.assign(variable, ops.zeros_like(self.read(variable)))
