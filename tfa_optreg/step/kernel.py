"""Compiles a task for a few variables of one shape, so that XLA updates them in place."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from tfa_optreg import ops
from tfa_optreg.rules.base import State
from tfa_optreg.step.tasks import Barrier, DeviceTraits, Item, Recipe, Task, perform


def _spec(x: Any) -> tf.TensorSpec | None:
    return None if x is None else tf.TensorSpec(ops.shape(x), x.dtype)


@dataclass(frozen=True)
class Kernel:
    """All that fixes the compiled code. It takes variables as arguments, so that a cache keeps none alive."""

    task: Task
    recipe: Recipe
    numbers: tuple[str, ...]
    device: str
    weight: tf.TensorSpec | None
    gradient: tf.TensorSpec | None
    slots: tuple[tuple[str, tf.TensorSpec], ...]
    dtype: str
    barrier: Barrier | None

    @classmethod
    def of(
        cls, task: Task, item: Item, numbers: Sequence[str], barrier: Barrier | None
    ) -> "Kernel":
        slots = tuple((name, _spec(slot)) for name, slot in item.slots.items())
        return cls(
            task,
            item.recipe.shareable,
            tuple(numbers),
            item.device,
            _spec(item.variable),
            _spec(item.gradient),
            slots,
            item.dtype,
            barrier,
        )

    def __call__(self, items: Sequence[Item], numbers: tf.Tensor, kept: dict[Any, Any]) -> State:
        """Performs the task for the items, given its numbers as one vector. Returns the items' joint sums."""
        variables = [
            v for item in items for v in (item.variable, *item.slots.values()) if v is not None
        ]
        gradients = [item.gradient for item in items if item.gradient is not None]
        if (self, len(items)) not in kept:
            kept[self, len(items)] = compiled(self, len(items))
        return kept[self, len(items)](numbers, *gradients, *(v.handle for v in variables))

    def trace(self, count: int, packed: tf.Tensor, *inputs: tf.Tensor) -> State:
        numbers, remaining = dict(zip(self.numbers, tf.unstack(packed), strict=True)), iter(inputs)
        parts = []
        for gradient in [next(remaining) if self.gradient else None for _ in range(count)]:
            variable = next(remaining) if self.weight else None
            slots = {name: next(remaining) for name, _ in self.slots}
            state = {name: _read(slots[name], spec) for name, spec in self.slots}
            weight = _read(variable, self.weight) if self.weight else None
            result = perform(
                self.task, self.recipe, weight, gradient, state, numbers, DeviceTraits(self.barrier)
            )
            for handle, value in [
                (variable, result.weight),
                *((slots[n], v) for n, v in result.slots.items()),
            ]:
                if value is not None:
                    tf.raw_ops.AssignVariableOp(resource=handle, value=value)
            parts.append(result.sums)
        return {name: tf.add_n([part[name] for part in parts]) for name in parts[0]}


def _read(handle: tf.Tensor, spec: tf.TensorSpec) -> tf.Tensor:
    value = tf.raw_ops.ReadVariableOp(resource=handle, dtype=spec.dtype)
    value.set_shape(spec.shape)
    return value


@functools.lru_cache(maxsize=1024)
def compiled(kernel: Kernel, count: int) -> Any:
    gradients = [kernel.gradient] * count if kernel.gradient else []
    handles = [tf.TensorSpec((), tf.resource)] * count * (bool(kernel.weight) + len(kernel.slots))

    def update(*inputs: tf.Tensor) -> State:
        return kernel.trace(count, *inputs)

    function = tf.function(update, jit_compile=True, autograph=False)
    return function.get_concrete_function(
        tf.TensorSpec([len(kernel.numbers)], kernel.dtype), *gradients, *handles
    )
