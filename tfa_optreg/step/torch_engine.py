"""The engine for PyTorch, where conditions are concrete and assignment is in place."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tfa_optreg import ops
from tfa_optreg.ops import Array
from tfa_optreg.rules.base import State
from tfa_optreg.step import fused, tasks, torch_fused
from tfa_optreg.step.engine import Engine
from tfa_optreg.step.tasks import COUNT, Item, Result, Task


def tensor_of(variable: Any) -> Any:
    """The tensor behind a Keras variable."""
    return variable if isinstance(variable, torch.Tensor) else getattr(variable, "value", variable)


class TorchEngine(Engine):
    """Args:
    is_stateless: Whether variables must be assigned through Keras, which then keeps the values elsewhere.
    """

    def __init__(self, convert: Callable[..., Array], is_stateless: bool = False) -> None:
        super().__init__(convert)
        self._is_stateless = is_stateless
        self._zero = functools.cache(lambda: convert(0.0))

    def read(self, value: Any, dtype: str | None = None) -> Array:
        value = tensor_of(value)
        if not isinstance(value, torch.Tensor):
            if dtype is not None and isinstance(value, int | float):  # Made on the device, not sent there.
                return self._zero().new_full((), value, dtype=getattr(torch, dtype))
            return super().read(value, dtype)
        # A count is often read before a step and compared after it.
        value = value.detach() if value.ndim else value.detach().clone()
        return value if dtype is None else value.to(getattr(torch, dtype))

    def assign(self, variable: Any, value: Array) -> None:
        if self._is_stateless:
            variable.assign(value)
        else:
            tensor_of(variable).detach().copy_(value)

    def when(self, condition: Array, action: Callable[[], None]) -> None:
        if condition:
            action()

    def run(self, task: Task, items: Sequence[Item], numbers: dict[str, Any]) -> list[State]:
        groups, rest = collections.defaultdict(list), []
        for item in items:
            may_fuse = task is tasks.update and not self._is_stateless and item.variable.dtype == item.dtype
            entry = fused.entry(item, ops.dtype(item.gradient)) if may_fuse else None
            if entry is None or entry.torch is None:
                rest.append(item)
            else:
                rule = item.recipe.rule
                groups[entry.torch, item.recipe.decays, getattr(rule, "adapts", True), item.dtype].append(item)
        for (name, *_), group in groups.items():
            self._run_fused(getattr(torch_fused, name), group, numbers)
        return super().run(task, rest, numbers)

    def _run_fused(self, kernel: Callable[..., None], items: list[Item], numbers: dict[str, Any]) -> None:
        recipe, counts = items[0].recipe, [tensor_of(item.slots[COUNT]) for item in items]
        arrays = self.arrays(numbers, items[0].dtype)
        rule = recipe.bind(arrays)
        share = recipe.decay(rule, arrays) if recipe.takes_decay else getattr(rule, "weight_decay", 0.0)
        # The kernels take Python numbers, which are fetched together.
        bound = {name: value for name, value in vars(rule).items() if isinstance(value, torch.Tensor)}
        share, *values = torch.stack([self.read(share, items[0].dtype), *bound.values()]).tolist()
        rule, by_step = rule._with(**dict(zip(bound, values, strict=True))), collections.defaultdict(list)
        for item, done in zip(items, torch.stack(counts).tolist(), strict=True):
            by_step[done + 1].append(item)
        clips = recipe.clips_value or recipe.clips_norm or "gradient_scale" in numbers  # LAMB's function caps.
        for step, group in by_step.items():
            weights = [tensor_of(item.variable).data for item in group]
            gradients = [(recipe.clipped(i.gradient, arrays) if clips else i.gradient).contiguous() for i in group]
            if share and recipe.decays and kernel is not torch_fused.lamb:
                torch._foreach_mul_(weights, 1 - share)
            names = [name for name in group[0].slots if name != COUNT]
            kernel(rule, step, weights, gradients, {n: [tensor_of(i.slots[n]) for i in group] for n in names})
        torch._foreach_add_(counts, 1)

    def accumulate(self, total: Any, seen: Any, gradient: Any) -> None:
        if self._is_stateless:
            return super().accumulate(total, seen, gradient)
        tensor_of(total).add_(gradient)
        tensor_of(seen).fill_(1)

    def store(self, item: Item, result: Result, before: State) -> None:
        """A result may be another variable's own memory, as when weights and averages swap."""
        inputs = {value.data_ptr() for value in before.values() if value is not None}

        def own(value: Array) -> Array:
            return value.clone() if value is not None and value.data_ptr() in inputs else value

        slots = {name: own(value) for name, value in result.slots.items()}
        super().store(item, result._replace(weight=own(result.weight), slots=slots), before)
