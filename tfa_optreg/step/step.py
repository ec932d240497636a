"""The order of a step: skip, accumulate, clip, apply the rule, constrain, average, count."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tfa_optreg import ops
from tfa_optreg.ops import Array
from tfa_optreg.rules.arguments import seeds
from tfa_optreg.rules.averages import KerasAverage
from tfa_optreg.rules.base import Follower, Rule, Slot, State, defines
from tfa_optreg.step import storage, tasks
from tfa_optreg.step.engine import Engine
from tfa_optreg.step.metrics import Meter
from tfa_optreg.step.options import Options
from tfa_optreg.step.tasks import ACCUMULATED, COUNT, SHARED, STREAM, Item, Recipe, Result, Task
from tfa_optreg.step.values import current, decayed

# The state that options add. These names are part of the saved format.
EMA = "ema_average"
SEEN = "accumulated_rows"
ACCUMULATED_STEPS = "accumulated_steps"
SKIPPED_STEPS = "skipped_steps"
SKIPS_IN_A_ROW = "skips_in_a_row"

SKIPS_THAT_WARN = 10

_NO_RULE = Recipe(Rule())


def option_slots(options: Options, shape: tuple[int, ...]) -> list[Slot]:
    slots = [Slot(EMA, initial="weight")] if options.use_ema else []
    if options.accumulates:
        slots += [Slot(ACCUMULATED), Slot(SEEN, shape[:1] if options.lazy_update else ())]
    return slots


def counters(options: Options) -> list[str]:
    return [ACCUMULATED_STEPS] * options.accumulates + [SKIPPED_STEPS] * options.skip_nonfinite


def skip_alarms(options: Options, run: Array, unwatched: int = 1) -> list[tuple[Array, str, bool]]:
    """When to say what, and whether as an error, after `run` skips in a row, `unwatched` of them unseen."""
    cause = "steps in a row were skipped: their gradients hold NaN or infinity. Check the data, loss and rate."
    has_just_passed = (run >= SKIPS_THAT_WARN) & (run - unwatched < SKIPS_THAT_WARN)
    alarms = [(has_just_passed, f"{SKIPS_THAT_WARN} {cause}", False)]
    if limit := options.max_consecutive_skips:
        alarms.append((run >= limit, f"max_consecutive_skips: {limit} {cause}", True))
    return alarms


def average_item(item: Item, rule: Rule) -> Item:
    """An item whose one slot is the average that `use_ema` keeps."""
    recipe = Recipe(rule, rounds=item.recipe.rounds)
    return Item(
        recipe,
        item.variable,
        {"average": item.option_slots[EMA], **_tallies(item)},
        dtype=item.dtype,
    )


def _tallies(item: Item) -> dict[str, Any]:
    return {name: item.slots[name] for name in (COUNT, STREAM) if name in item.slots}


def _total_of(item: Item) -> Any:
    """The variable in which an item's gradients accumulate, however it is stored."""
    return next(slot for name, slot in item.option_slots.items() if name.startswith(ACCUMULATED))


@dataclass(frozen=True)
class Step:
    """One optimizer's view of one replica's variables.

    Attributes:
        values: The arguments that may vary, in any form that `current` takes.
        shared: The rule's shared slots and the options' counters.
        ema_copies_first: See `KerasAverage`.
        totals: The variables of `metrics.TOTALS`, or nothing if the step is not measured.
    """

    engine: Engine
    rule: Rule
    options: Options
    values: dict[str, Any]
    items: Sequence[Item]
    shared: dict[str, Any] = field(default_factory=dict)
    ema_copies_first: bool = True
    totals: dict[str, Any] = field(default_factory=dict)

    def apply(self, iterations: Any) -> None:
        """Takes a step with the items' gradients, and counts it in the variable `iterations`."""
        with self.engine.checked(self.items) as items:
            items = [item for item in items if 0 not in ops.shape(item.variable)]
            proceed = functools.partial(
                self._accumulate if self.options.accumulates else self._update, items, iterations
            )
            if not self.options.skip_nonfinite:
                return proceed()
            is_finite = self.engine.known_finite(
                [item.gradient for item in self.items if item.gradient is not None]
            )
            if is_finite is None:
                is_finite = self.engine.scalar(self._is_finite(items))
            self.engine.when(is_finite, proceed)
            self._count_skip(self._one_if(~is_finite, self.shared[SKIPPED_STEPS]))

    def _count_skip(self, skipped: Array) -> None:
        self.engine.increment(self.shared[SKIPPED_STEPS], skipped)
        if SKIPS_IN_A_ROW in self.shared:
            run = (self.engine.scalar(self.shared[SKIPS_IN_A_ROW]) + 1) * skipped
            self.engine.assign(self.shared[SKIPS_IN_A_ROW], run)
            for has_happened, message, is_error in skip_alarms(self.options, run):
                self.engine.alarm(has_happened, message, is_error)

    def follow(
        self, before: Array, after: Array, action: Callable[[Item], Any] | None = None
    ) -> None:
        """Runs a wrapper's rule, or `action` in its place, if the inner optimizer's count shows that it stepped."""
        assert isinstance(self.rule, Follower)
        is_due = (after > before) & (after > self.rule.delay())
        counts = [item.slots[COUNT] for item in self.items if COUNT in item.slots]
        amount = self._one_if(is_due, counts[0]) if counts else None
        for count in counts:
            self.engine.increment(count, amount)
        done = after - self.rule.delay()
        if action is None and defines(self.rule, "is_due"):
            is_due = is_due & _any(self.rule.is_due(self._counts(self.items, done)))

        def act() -> None:
            if action is not None:
                for item in self.items:
                    action(item)
                return
            numbers = self.numbers(after) | {"done": done}
            self._run(tasks.follow, self.items, numbers)
            if not defines(self.rule, "for_evaluation"):
                self._constrain(self.items, numbers)

        self.engine.when(is_due, act)

    def seed(self, items: Sequence[Item], done: Array) -> None:
        """At a variable's first step, renews the slots that copy it: it may have been loaded since they were made."""
        items = [item for item in items if item.copies]
        if not items:
            return
        delay = self.rule.delay() if isinstance(self.rule, Follower) else 0
        is_first = ops.equal(self._counts(items, done - delay), 0) & (done >= delay)

        def renew() -> None:
            for index, item in enumerate(items):
                for slot in map({**item.slots, **item.option_slots}.__getitem__, item.copies):
                    self.engine.copy_if(is_first[index], item.variable, slot)

        self.engine.when(_any(is_first), renew)

    def run(self, task: Task, iterations: Array) -> None:
        """Performs a task outside training, after `iterations` steps."""
        delay = self.rule.delay() if isinstance(self.rule, Follower) else 0
        self._run(task, self.items, self.numbers(iterations) | {"done": iterations - delay})

    def numbers(self, step: Array) -> dict[str, Any]:
        """The scalars that tasks get at a step, which counts from 1."""
        done = ops.maximum(step - 1, 0)
        numbers = {
            name: current(value, done, self.engine, self._widest)
            for name, value in self.values.items()
        }
        if self.options.decay and "learning_rate" in numbers:
            numbers["learning_rate"] = decayed(numbers["learning_rate"], self.options.decay, done)
        shared = {
            SHARED + slot.name: self.engine.read(self.shared[slot.name])
            for slot in self.rule.shared_slots()
        }
        clips = {
            name: limit
            for name in ("clipvalue", "clipnorm")
            if (limit := getattr(self.options, name))
        }
        return {
            **tasks.fixed_numbers(self.rule),
            **numbers,
            **shared,
            **clips,
            "seed": self._seed,
            "step": step,
            "done": done,
        }

    @property
    def _seed(self) -> int:
        seed = next(
            (getattr(self.rule, name) for name in seeds(type(self.rule))), self.options.seed
        )
        return int(seed % (2**24 - 3))  # A float32 holds 24 bits of it.

    def _run(self, task: Task, items: Sequence[Item], numbers: dict[str, Any]) -> list[State]:
        """Runs the items in groups that have the same numbers."""
        groups: dict[Any, list[Item]] = {}
        for item in items:
            arguments = tuple(
                (name, _identity(offset), slope) for name, offset, slope in item.per_variable
            )
            groups.setdefault((_identity(item.factor), arguments), []).append(item)
        parts = []
        for group in groups.values():
            parts += self.engine.run(task, group, self._numbers_for(group[0], numbers))
        return parts

    def _numbers_for(self, item: Item, numbers: dict[str, Any]) -> dict[str, Any]:
        """The numbers with an item's multiplier, and with the arguments that its rule has set for it."""
        if item.factor is None and not item.per_variable:
            return numbers
        numbers, done = dict(numbers), ops.maximum(numbers["step"] - 1, 0)
        if item.factor is not None:
            numbers["rate_factor"] = current(item.factor, done, self.engine, self._widest)
        for name, given_offset, slope in item.per_variable:
            offset = current(given_offset, done, self.engine, self._widest)
            if name == "learning_rate":
                offset = decayed(offset, self.options.decay, done)
            numbers[name] = offset + slope * numbers[name] if slope else offset
        return numbers

    def _counts(self, items: Sequence[Item], otherwise: Array) -> Array:
        """Each variable's own count. In a v1 graph, where no variable can join later, they have none."""
        return self.engine.scalars([item.slots.get(COUNT, otherwise) for item in items])

    def _one_if(self, condition: Array, counter: Any) -> Array:
        return ops.cast(condition, ops.dtype(counter))

    def _accumulate(self, items: list[Item], iterations: Any) -> None:
        steps = self.options.gradient_accumulation_steps or 1
        earlier = self.engine.scalar(self.shared[ACCUMULATED_STEPS])
        self._add_to_totals([item for item in items if item.gradient is not None], earlier)

        def update() -> None:
            means = []
            for item in items:
                total, seen = _total_of(item), item.option_slots[SEEN]
                # A variable with no gradient now takes part if it had one earlier in the cycle.
                condition = self.engine.is_any_set(seen) if item.gradient is None else None
                mean = self.engine.accumulated(item, total, seen, 1 if item.is_scale else steps)
                means.append(item._replace(gradient=mean, condition=condition))
            self._update(means, iterations)
            for item in means:
                self.engine.clear(_total_of(item), item.option_slots[SEEN], item.gradient)

        count = (earlier + 1) % steps
        self.engine.assign(self.shared[ACCUMULATED_STEPS], count)
        self.engine.when(ops.equal(count, 0), update)

    def _add_to_totals(self, items: list[Item], earlier: Array) -> None:
        """`earlier` counts the batches that this cycle has had."""
        packed = []
        for item in items:
            total = _total_of(item)
            self.engine.mark_rows(item.option_slots[SEEN], item.gradient)
            if item.is_scale:  # A float8 layer's scale takes the cycle's highest value.
                self.engine.accumulate(
                    total, ops.maximum(item.gradient - self.engine.read(total), 0.0)
                )
            elif ACCUMULATED in item.option_slots:
                self.engine.accumulate(total, item.gradient)
            else:
                (stored,) = storage.plan_of(item.option_slots)
                recipe, slots = (
                    Recipe(Rule(), stored=(stored,)),
                    {stored.name: total, **_tallies(item)},
                )
                packed.append(
                    Item(
                        recipe,
                        item.variable,
                        slots,
                        item.gradient,
                        by_row=frozenset([stored.name]),
                        dtype=item.dtype,
                    )
                )
        if packed:
            seed = (
                self._seed + 1 + earlier
            ) % 2**24  # Sets a cycle's batches apart, as own counts do cycles.
            self.engine.run(tasks.accumulate, packed, {"seed": seed, "step": 0.0, "done": 0.0})

    def _update(self, items: list[Item], iterations: Any) -> None:
        done = self.engine.scalar(iterations)
        given = [item for item in items if item.gradient is not None]
        moving = [item for item in given if not item.is_scale]
        self.seed(moving, done)
        numbers = self.numbers(done + 1)
        if self.options.global_clipnorm:
            numbers["gradient_scale"] = self.gradient_scale(moving)
        if self.rule.shared_slots() and moving:
            numbers |= self._update_shared(moving, numbers)

        def move(group: list[Item]) -> None:
            for item in group:
                if item.is_scale:
                    self.engine.assign(
                        item.variable, ops.cast(item.gradient, ops.dtype(item.variable))
                    )
            group = [item for item in group if not item.is_scale]
            self._run(tasks.update, group, numbers)
            self._constrain(group, numbers)

        meter = Meter(self.engine, self.totals, moving) if self.totals and moving else None
        with self.engine.after(meter.readings if meter else []):
            move([item for item in given if item.condition is None])
        for item in given:
            if item.condition is not None:
                self.engine.when(item.condition, functools.partial(move, [item]))
        if meter is not None:
            bound, shared, arrays = self._bound(numbers)
            meter.finish(self.options, bound.effective_rate(shared, arrays["step"]))
        if self.options.use_ema:
            rule = KerasAverage(
                self.options.ema_momentum,
                self.options.ema_overwrite_frequency,
                self.ema_copies_first,
            )
            averages = [average_item(item, rule) for item in items if not item.is_scale]
            counts = {"step": done + 1, "done": done + 1, "seed": self._seed}
            self.engine.run(tasks.follow, averages, tasks.fixed_numbers(rule) | counts)
        self.engine.increment(iterations)

    def _update_shared(self, items: list[Item], numbers: dict[str, Any]) -> dict[str, Any]:
        sums = self._totals(tasks.measure, items, numbers) if defines(self.rule, "measure") else {}
        bound, shared, arrays = self._bound(numbers)
        changed = bound.update_shared(sums, shared, arrays["step"])
        for name, value in changed.items():
            self.engine.assign(self.shared[name], ops.cast(value, ops.dtype(self.shared[name])))
        return {SHARED + name: value for name, value in changed.items()}

    def _bound(self, numbers: dict[str, Any]) -> tuple[Any, State, State]:
        """The rule apart from any variable, its shared slots, and the numbers as arrays."""
        arrays = self.engine.arrays(numbers, self._widest)
        shared = {slot.name: arrays[SHARED + slot.name] for slot in self.rule.shared_slots()}
        return Recipe(self.rule).bind(arrays), shared, arrays

    def _constrain(self, items: Sequence[Item], numbers: dict[str, Any]) -> None:
        for item in items:
            if item.constraint is None:
                continue
            if defines(self.rule, "constrained") or item.recipe.rounds:
                task = functools.partial(_constrained, item.constraint)
                arrays = self.engine.arrays(self._numbers_for(item, numbers), item.dtype)
                self.engine.run_plainly(task, item._replace(gradient=None), arrays)
            else:
                self.engine.assign(item.variable, item.constraint(self.engine.read(item.variable)))

    def gradient_scale(self, items: Sequence[Item]) -> Array:
        """What `global_clipnorm` multiplies the items' gradients by."""
        limit = self.options.global_clipnorm
        return limit / ops.maximum(
            ops.sqrt(sum(map(self._squared_norm, items), self.engine.read(0.0, self._widest))),
            limit,
        )

    def _squared_norm(self, item: Item) -> Array:
        gradient, limit = (
            ops.cast(self.engine.values(item.gradient), item.dtype),
            self.options.clipvalue,
        )
        return ops.cast(
            self.engine.squared_norm(ops.clip(gradient, -limit, limit) if limit else gradient),
            self._widest,
        )

    def _is_finite(self, items: list[Item]) -> Array:
        gradients = [
            Item(_NO_RULE, None, gradient=item.gradient, dtype=item.dtype, beside=item.variable)
            for item in items
            if item.gradient is not None
        ]
        totals = self._totals(tasks.zero_if_finite, gradients, {"step": 0.0, "done": 0.0})
        return ops.equal(totals.get("total", self.engine.read(0.0)), 0.0)

    def _totals(self, task: Task, items: list[Item], numbers: dict[str, Any]) -> State:
        parts = self._run(task, items, numbers)
        return {
            name: sum(ops.cast(part[name], self._widest) for part in parts)
            for name in (parts[0] if parts else ())
        }

    @functools.cached_property
    def _widest(self) -> str:
        return tasks.widest(self.items)


def _identity(value: Any) -> Any:
    """A key for a number, or for a schedule or variable, which need not be hashable."""
    return value if isinstance(value, float) else id(value)


def _any(flags: Array) -> Array:
    return ops.sum(ops.cast(flags, "float32")) > 0


def _constrained(
    constraint: Any, recipe: Recipe, weight: Array, _: Array, state: State, numbers: State
) -> Result:
    return Result(*recipe.bind(numbers).constrained(weight, state, constraint))
