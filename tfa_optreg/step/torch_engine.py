"""The engine for PyTorch, where conditions are concrete and assignment is in place."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from tfa_optreg import ops
from tfa_optreg.ops import Array
from tfa_optreg.rules.base import State
from tfa_optreg.step import fused, tasks, torch_fused
from tfa_optreg.step.engine import Engine
from tfa_optreg.step.tasks import COUNT, Item, Result, Task
from tfa_optreg.step.torch_readout import Readout, fetch, tensor_of


def _is_on_host(value: Any) -> bool:
    return isinstance(value, int | float | np.generic) or (
        isinstance(value, np.ndarray) and not value.ndim
    )


class TorchEngine(Engine):
    """Args:
    is_stateless: Whether variables must be assigned through Keras, which then keeps the values elsewhere.
    readout: What the step in progress has read ahead. With one, `scalar` gives NumPy's numbers.
    """

    def __init__(
        self,
        convert: Callable[..., Array],
        is_stateless: bool = False,
        readout: Readout | None = None,
    ) -> None:
        super().__init__(convert)
        self._is_stateless, self._readout = is_stateless, readout
        self._zero = functools.cache(lambda: convert(0.0))

    def read(self, value: Any, dtype: str | None = None) -> Array:
        value = tensor_of(value)
        if _is_on_host(value) and (dtype is not None or hasattr(value, "dtype")):
            # Made on the device, not sent there.
            return self._zero().new_full(
                (), np.asarray(value).item(), dtype=getattr(torch, dtype or ops.dtype(value))
            )
        if not isinstance(value, torch.Tensor):
            return super().read(value, dtype)
        # A count is often read before a step and compared after it.
        value = value.detach() if value.ndim else value.detach().clone()
        return value if dtype is None else value.to(getattr(torch, dtype))

    def scalar(self, value: Any, dtype: str | None = None) -> Array:
        if self._readout is None:
            return self.read(value, dtype)
        known = value if _is_on_host(value) else self._readout.value(value)
        if known is None:
            tensor = self.read(value, dtype)
            known = (
                np.bool_(bool(tensor))
                if tensor.dtype is torch.bool
                else fetch([tensor.reshape(())])[0]
            )
        return np.asarray(known, dtype)[()]

    def scalars(self, values: Sequence[Any]) -> Array:
        return (
            self.stack(values)
            if self._readout is None
            else np.array(list(map(self.scalar, values)))
        )

    def is_any_set(self, flags: Any) -> Array:
        highest = self._readout.value(flags) if self._readout else None
        return super().is_any_set(flags) if highest is None else highest > 0

    def known_result(self, function: Any, iterations: Array) -> Array:
        return self._readout and self._readout.result(function, int(iterations))

    def known_finite(self, gradients: Sequence[Any]) -> Array:
        return self._readout and self._readout.are_finite(gradients)

    def assign(self, variable: Any, value: Array) -> None:
        is_known = _is_on_host(value)
        if self._is_stateless:
            variable.assign(self.read(value))
        elif is_known:
            tensor_of(variable).detach().fill_(np.asarray(value).item())
        else:
            tensor_of(variable).detach().copy_(value)
        if is_known and self._readout is not None:
            self._readout.remember(variable, value)

    def increment(self, counter: Any, amount: Array = 1) -> None:
        known = self._readout.value(counter) if self._readout and _is_on_host(amount) else None
        if known is not None:
            return self.assign(counter, known + amount)
        self.assign(
            counter,
            self.read(counter) + (np.asarray(amount).item() if _is_on_host(amount) else amount),
        )

    def copy_if(self, condition: Array, variable: Any, slot: Any) -> None:
        if condition:
            self.assign(slot, self.read(variable, ops.dtype(slot)))

    def when(self, condition: Array, action: Callable[[], None]) -> None:
        if condition:
            action()

    def run(self, task: Task, items: Sequence[Item], numbers: dict[str, Any]) -> list[State]:
        groups, rest = collections.defaultdict(list), []
        for item in items:
            may_fuse = (
                task is tasks.update
                and not self._is_stateless
                and item.variable.dtype == item.dtype
            )
            entry = fused.entry(item, ops.dtype(item.gradient)) if may_fuse else None
            if entry is None or entry.torch is None or (bare := _for_kernels(item)) is None:
                rest.append(item)
            else:
                rule = item.recipe.rule
                groups[
                    entry.torch, item.recipe.decays, getattr(rule, "adapts", True), item.dtype
                ].append(bare)
        for (name, *_), group in groups.items():
            self._run_fused(getattr(torch_fused, name), group, numbers)
        return super().run(task, rest, numbers)

    def _run_fused(
        self, kernel: Callable[..., None], items: list[Item], numbers: dict[str, Any]
    ) -> None:
        """The items are those of `_for_kernels`."""
        recipe, counts = items[0].recipe, [item.slots[COUNT] for item in items]
        floats = {name: float(value) for name, value in numbers.items() if name != "gradient_scale"}
        rule = recipe.bind(floats)
        share = float(
            recipe.decay(rule, floats) if recipe.takes_decay else getattr(rule, "weight_decay", 0.0)
        )
        by_step = collections.defaultdict(list)
        for item, count in zip(items, counts, strict=True):
            by_step[int(self.scalar(count)) + 1].append(item)
        clips = (
            recipe.clips_value or recipe.clips_norm or "gradient_scale" in numbers
        )  # LAMB's function caps.
        arrays = self.arrays(numbers, items[0].dtype) if clips else {}
        for step, group in by_step.items():
            weights = [item.variable.data for item in group]
            gradients = [
                (recipe.clipped(i.gradient, arrays) if clips else i.gradient).contiguous()
                for i in group
            ]
            if share and recipe.decays and kernel is not torch_fused.lamb:
                torch._foreach_mul_(weights, 1 - share)
            names = [name for name in group[0].slots if name != COUNT]
            kernel(
                rule,
                step,
                weights,
                gradients,
                {name: [item.slots[name] for item in group] for name in names},
            )
        torch._foreach_add_(counts, 1)

    def accumulate(self, total: Any, gradient: Any) -> None:
        if self._is_stateless:
            return super().accumulate(total, gradient)
        tensor_of(total).add_(gradient)

    def mark_rows(self, seen: Any, gradient: Any) -> None:
        if self._is_stateless:
            return super().mark_rows(seen, gradient)
        tensor_of(seen).detach().fill_(1)

    def store(self, item: Item, result: Result, before: State) -> None:
        """A result may be another variable's own memory, as when weights and averages swap."""
        inputs = {value.data_ptr() for value in before.values() if isinstance(value, torch.Tensor)}

        def own(value: Array) -> Array:
            return (
                value.clone()
                if isinstance(value, torch.Tensor) and value.data_ptr() in inputs
                else value
            )

        slots = {name: own(value) for name, value in result.slots.items()}
        super().store(item, result._replace(weight=own(result.weight), slots=slots), before)


def _for_kernels(item: Item) -> Item | None:
    """The item with tensors for its variables, which Keras is slow to hand out, or None if they do not suit a kernel.

    The kernels pair elements by their place in memory, and an orthogonal kernel often lies there by columns.
    """
    weight = tensor_of(item.variable)
    slots = {name: tensor_of(slot) for name, slot in item.slots.items()}
    if not all(tensor.is_contiguous() for tensor in (weight, *slots.values())):
        return None
    return item._replace(variable=weight, slots=slots)
