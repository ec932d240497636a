"""The order of a step: skip, accumulate, clip, apply the rule, constrain, average, count."""

import functools
import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tfa_optreg import ops
from tfa_optreg.ops import Array
from tfa_optreg.rules.averages import KerasAverage
from tfa_optreg.rules.base import Follower, Rule, Slot, State, defines
from tfa_optreg.step import tasks
from tfa_optreg.step.engine import Engine
from tfa_optreg.step.options import Options
from tfa_optreg.step.tasks import SHARED, Item, Recipe, Task

# The state that options add. These names are part of the saved format.
EMA = "ema_average"
ACCUMULATED = "accumulated_gradient"
SEEN = "accumulated_rows"
ACCUMULATED_STEPS = "accumulated_steps"
SKIPPED_STEPS = "skipped_steps"


def option_slots(options: Options, shape: tuple[int, ...]) -> list[Slot]:
    slots = [Slot(EMA, initial="weight")] if options.use_ema else []
    if options.accumulates:
        slots += [Slot(ACCUMULATED), Slot(SEEN, shape[:1] if options.lazy_update else ())]
    return slots


def counters(options: Options) -> list[str]:
    return [ACCUMULATED_STEPS] * options.accumulates + [SKIPPED_STEPS] * options.skip_nonfinite


def current(value: Any, iterations: Array) -> Any:
    """An argument's value at this step."""
    if not callable(value):
        return value
    try:
        inspect.signature(value).bind()
    except TypeError:
        pass
    else:
        return value()
    # Schedules written for Addons need a float step; a few written for Keras need an integer.
    try:
        return value(ops.cast(iterations, "float32"))
    except Exception:
        return value(iterations)


def decayed(rate: Array, decay: float, iterations: Array) -> Array:
    return rate / (1 + decay * ops.cast(iterations, ops.dtype(rate))) if decay else rate


@dataclass(frozen=True)
class Step:
    """One optimizer's view of one replica's variables.

    Attributes:
        values: The arguments that may vary: numbers, variables, schedules or callables.
        shared: The rule's shared slots and the options' counters.
        ema_copies_first: See `KerasAverage`.
    """

    engine: Engine
    rule: Rule
    options: Options
    values: dict[str, Any]
    items: Sequence[Item]
    shared: dict[str, Any] = field(default_factory=dict)
    ema_copies_first: bool = True

    def apply(self, iterations: Any) -> None:
        """Takes a step with the items' gradients, and counts it in the variable `iterations`."""
        with self.engine.checked(self.items) as items:
            items = [item for item in items if 0 not in ops.shape(item.variable)]
            proceed = functools.partial(
                self._accumulate if self.options.accumulates else self._update, items, iterations
            )
            if not self.options.skip_nonfinite:
                return proceed()
            is_finite = self._is_finite(items)
            self.engine.when(is_finite, proceed)
            self.engine.when(~is_finite, lambda: self.engine.increment(self.shared[SKIPPED_STEPS]))

    def follow(self, before: Array, after: Array) -> None:
        """Runs a wrapper's rule, if the inner optimizer's count shows that it took a step."""
        assert isinstance(self.rule, Follower)
        items = [replace(item, gradient=None) for item in self.items if item.gradient is not None]

        def act() -> None:
            self.engine.run(tasks.update, items, self.numbers(after))
            if not defines(self.rule, "for_evaluation"):
                self._constrain(items)

        self.engine.when((after > before) & self.rule.is_due(after), act)

    def seed(self, iterations: Array) -> None:
        """Before the first step, renews slots that copy the weight: it may have been loaded since they were made."""
        copies = [
            (item.variable, {**item.slots, **item.option_slots}[name]) for item in self.items for name in item.copies
        ]

        def renew() -> None:
            for variable, slot in copies:
                self.engine.assign(slot, self.engine.read(variable, ops.dtype(slot)))

        if copies:
            self.engine.when(ops.equal(iterations, 0), renew)

    def run(self, task: Task, iterations: Array) -> None:
        """Performs a task outside training, after `iterations` steps."""
        self.engine.run(task, self.items, self.numbers(iterations))

    def numbers(self, step: Array) -> dict[str, Any]:
        """The scalars that tasks get at a step, which counts from 1."""
        iterations = ops.maximum(step - 1, 0)
        numbers = {name: current(value, iterations) for name, value in self.values.items()}
        if self.options.decay and "learning_rate" in numbers:
            rate = self.engine.read(numbers["learning_rate"], self._widest)
            numbers["learning_rate"] = decayed(rate, self.options.decay, iterations)
        shared = {SHARED + slot.name: self.engine.read(self.shared[slot.name]) for slot in self.rule.shared_slots()}
        return {**numbers, **shared, "step": step}

    def _accumulate(self, items: list[Item], iterations: Any) -> None:
        steps = self.options.gradient_accumulation_steps or 1
        stores = [(item.option_slots[ACCUMULATED], item.option_slots[SEEN]) for item in items]
        for item, store in zip(items, stores, strict=True):
            if item.gradient is not None:
                self.engine.accumulate(*store, item.gradient)

        def update() -> None:
            means = []
            for item, (total, seen) in zip(items, stores, strict=True):
                # A variable with no gradient now takes part if it had one earlier in the cycle.
                condition = ops.sum(self.engine.read(seen)) > 0 if item.gradient is None else None
                mean = self.engine.accumulated(total, seen, item.gradient, steps)
                means.append(replace(item, gradient=mean, condition=condition))
            self._update(means, iterations)
            for item, store in zip(means, stores, strict=True):
                self.engine.clear(*store, item.gradient)

        count = (self.engine.read(self.shared[ACCUMULATED_STEPS]) + 1) % steps
        self.engine.assign(self.shared[ACCUMULATED_STEPS], count)
        self.engine.when(ops.equal(count, 0), update)

    def _update(self, items: list[Item], iterations: Any) -> None:
        done = self.engine.read(iterations)
        self.seed(done)
        numbers = self.numbers(done + 1)
        moving = [item for item in items if item.gradient is not None]
        if limit := self.options.global_clipnorm:
            norm = ops.sqrt(sum(map(self._squared_norm, moving), self.engine.read(0.0, self._widest)))
            numbers["gradient_scale"] = limit / ops.maximum(norm, limit)
        if self.rule.shared_slots() and moving:
            numbers |= self._update_shared(moving, numbers)

        def move(group: list[Item]) -> None:
            self.engine.run(tasks.update, group, numbers)
            self._constrain(group)

        move([item for item in moving if item.condition is None])
        for item in moving:
            if item.condition is not None:
                self.engine.when(item.condition, functools.partial(move, [item]))
        if self.options.use_ema:
            self._average(items, done + 1)
        self.engine.increment(iterations)

    def _update_shared(self, items: list[Item], numbers: dict[str, Any]) -> dict[str, Any]:
        sums = self._totals(tasks.measure, items, numbers) if defines(self.rule, "measure") else {}
        arrays = self.engine.arrays(numbers, self._widest)
        shared = {slot.name: arrays[SHARED + slot.name] for slot in self.rule.shared_slots()}
        changed = Recipe(self.rule).bind(arrays).update_shared(sums, shared, arrays["step"])
        for name, value in changed.items():
            self.engine.assign(self.shared[name], ops.cast(value, ops.dtype(self.shared[name])))
        return {SHARED + name: value for name, value in changed.items()}

    def _constrain(self, items: list[Item]) -> None:
        for item in items:
            if item.constraint is not None:
                self.engine.assign(item.variable, item.constraint(self.engine.read(item.variable)))

    def _average(self, items: list[Item], step: Array) -> None:
        recipe = Recipe(
            KerasAverage(self.options.ema_momentum, self.options.ema_overwrite_frequency, self.ema_copies_first)
        )
        averages = [Item(recipe, item.variable, {"average": item.option_slots[EMA]}) for item in items]
        self.engine.run(tasks.update, averages, {"step": step})

    def _squared_norm(self, item: Item) -> Array:
        gradient, limit = ops.cast(self.engine.values(item.gradient), item.dtype), self.options.clipvalue
        return ops.cast(
            self.engine.squared_norm(ops.clip(gradient, -limit, limit) if limit else gradient), self._widest
        )

    def _is_finite(self, items: list[Item]) -> Array:
        gradients = [Item(item.recipe, None, gradient=item.gradient) for item in items if item.gradient is not None]
        totals = self._totals(tasks.zero_if_finite, gradients, {"step": 0.0})
        return ops.equal(totals.get("total", self.engine.read(0.0)), 0.0)

    def _totals(self, task: Task, items: list[Item], numbers: dict[str, Any]) -> State:
        parts = self.engine.run(task, items, numbers)
        return {name: sum(ops.cast(part[name], self._widest) for part in parts) for name in (parts[0] if parts else ())}

    @functools.cached_property
    def _widest(self) -> str:
        return max((item.dtype for item in self.items), default="float32")
