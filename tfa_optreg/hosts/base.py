"""What all our optimizers do, in every host: make state and hand it to the step."""

import dataclasses
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any, ClassVar, cast

import numpy as np

from tfa_optreg import ops
from tfa_optreg.hosts import serialization
from tfa_optreg.hosts.configured import Configured
from tfa_optreg.hosts.runtime import Pick, Runtime, path_of
from tfa_optreg.hosts.settings import Settings
from tfa_optreg.rules.base import Slot, defines
from tfa_optreg.step import step, tasks
from tfa_optreg.step.tasks import Item


class Hosted(Configured):
    """The part of an optimizer that is the same in every host.

    A class is made of this, a host, which supplies the methods under "Host", and a kind (a rule's
    optimizer or a wrapper), which supplies `_take_step`.
    """

    _runtime: ClassVar[Runtime]
    _decay_follows_rate: ClassVar[bool] = True
    _ema_copies_first: ClassVar[bool] = True

    iterations: Any

    # Host

    def _new_variable(self, name: str, initial: Any, shape: tuple[int, ...], dtype: str, owner: Any = None) -> Any:
        """Makes and tracks a slot of the variable `owner`, or a shared one. `initial` is a number or a variable."""
        raise NotImplementedError

    def _mark_built(self) -> None:
        pass

    # Kind

    def _take_step(self, gradients: list[Any], variables: list[Any], aggregate: bool, decayed: Any) -> Any:
        raise NotImplementedError

    def _assign_averages(self, variables: list[Any]) -> Any:
        """Puts the weights to evaluate with into the variables."""
        raise NotImplementedError

    def _head(self) -> list[Any]:
        """The state that exists before any variable is known. It is saved first."""
        return [self.iterations]

    def _tail(self) -> list[Any]:
        """The rest of the state."""
        return self._slot_variables()

    # State

    @staticmethod
    def _layout(settings: Settings, item: Item) -> list[list[Slot]]:
        """A variable's slots, its options' slots, and the shared ones."""
        shape = ops.shape(item.variable)
        shared = settings.rule.shared_slots() + [Slot(name, ()) for name in step.counters(settings.options)]
        return [
            settings.rule.for_variable(item.path, shape).slots(),
            step.option_slots(settings.options, shape),
            shared,
        ]

    def _state_fits(self, settings: Settings) -> bool:
        present = self._ledger.settings
        return all(self._layout(settings, item) == self._layout(present, item) for item in self._ledger.items.values())

    def _recipe(self, variable: Any) -> tasks.Recipe:
        recipe = self._ledger.settings.recipe(path_of(variable), ops.shape(variable))
        decays = recipe.decays and self._runtime.key(variable) not in self._ledger.undecayed
        return dataclasses.replace(recipe, decays=decays, decay_follows_rate=self._decay_follows_rate)

    def _replan(self) -> None:
        items = self._ledger.items
        items.update(
            {key: dataclasses.replace(item, recipe=self._recipe(item.variable)) for key, item in items.items()}
        )

    def _build(self, variables: Iterable[Any]) -> None:
        """Makes the state of any variable that has none yet."""
        ledger = self._ledger
        given = {self._runtime.key(variable): variable for variable in variables}
        new = {key: variable for key, variable in given.items() if key not in ledger.items}
        for variable in new.values():
            if ops.dtype(variable) not in ("float16", "bfloat16", "float32", "float64"):
                raise TypeError(
                    f"Only floating-point variables can be trained, but {path_of(variable)} is {ops.dtype(variable)}."
                )
        self._build_inners(list(given.values()))
        for key, variable in new.items():
            ledger.items[key] = self._new_item(variable)
        if len(given) == len(ledger.items):
            # State is saved by position, and a reload builds on the variables in this order.
            ledger.items = {key: ledger.items[key] for key in given}
        if new:
            self._build_shared()
            self._mark_built()

    def _build_inners(self, variables: list[Any]) -> None:
        pass

    def _new_item(self, variable: Any) -> Item:
        item = Item(
            self._recipe(variable), variable, path=path_of(variable), constraint=getattr(variable, "constraint", None)
        )
        own, added, _ = self._layout(self._ledger.settings, item)

        def make(slot: Slot) -> Any:
            shape = ops.shape(variable) if slot.shape is None else slot.shape
            with self._runtime.creating(beside=variable):
                initial = variable if slot.initial == "weight" else slot.initial
                return self._new_variable(slot.name, initial, shape, item.dtype, variable)

        return dataclasses.replace(
            item,
            slots={slot.name: make(slot) for slot in own},
            option_slots={slot.name: make(slot) for slot in added},
            by_row=frozenset(slot.name for slot in own if slot.shape is None),
            copies=tuple(slot.name for slot in own + added if slot.initial == "weight"),
        )

    def _build_shared(self) -> None:
        ledger = self._ledger
        first = next(iter(ledger.items.values()))
        widest = max(item.dtype for item in ledger.items.values())
        for slot in self._layout(ledger.settings, first)[2]:
            if slot.name not in ledger.shared:
                dtype = "int32" if slot.name in step.counters(ledger.settings.options) else widest
                with self._runtime.creating(beside=first.variable):
                    ledger.shared[slot.name] = self._new_variable(slot.name, slot.initial, (), dtype)

    def _slot_variables(self) -> list[Any]:
        """The slots in their saved order: each name for all variables in turn, then the shared ones."""
        items = self._ledger.items.values()
        by_name: dict[str, list[Any]] = {}
        for slots in [item.slots for item in items] + [item.option_slots for item in items]:
            for name, slot in slots.items():
                by_name.setdefault(name, []).append(slot)
        return [slot for slots in by_name.values() for slot in slots] + list(self._ledger.shared.values())

    def _initial_values(self) -> Iterable[tuple[Any, Any]]:
        """Each slot with the value that it starts from."""
        for item in self._ledger.items.values():
            variables = {**item.slots, **item.option_slots, **self._ledger.shared}
            for slot in [slot for slots in self._layout(self._ledger.settings, item) for slot in slots]:
                value = serialization.as_numpy(item.variable) if slot.initial == "weight" else slot.initial
                yield variables[slot.name], np.broadcast_to(value, ops.shape(variables[slot.name]))

    def _in_our_order(self, weights: Sequence[Any]) -> list[np.ndarray]:
        convert, self._ledger.convert = self._ledger.convert, None
        values = [np.array(value) for value in weights]
        return convert(self, values) if convert and not self._ledger.stepped else values

    def _slot(self, variable: Any, name: str) -> Any:
        return self._ledger.items[self._runtime.key(variable)].slots[name]

    # Steps

    def _apply(
        self, pairs: Iterable[tuple[Any, Any]], aggregate: bool = True, decayed: Sequence[Any] | None = None
    ) -> Any:
        """One step. `decayed`, if given, lists the only variables to decay in it."""
        pairs = list(pairs)
        self._build(variable for _, variable in pairs)
        present = {
            self._runtime.key(variable): (gradient, variable) for gradient, variable in pairs if gradient is not None
        }
        if not present:
            raise ValueError(f"No gradients provided for any variable: {[path_of(variable) for _, variable in pairs]}.")
        if len(present) < sum(gradient is not None for gradient, _ in pairs):
            raise ValueError("A variable is listed twice. Sum its gradients and list it once.")
        if not self._ledger.stepped:
            self._ledger.settings.warn_of_unmatched_patterns([item.path for item in self._ledger.items.values()])
        gradients, variables = map(list, zip(*present.values(), strict=True))
        result = self._take_step(gradients, variables, aggregate, decayed)
        self._ledger.stepped = True
        return result

    def _on_steps(self, items: Collection[Item], action: Callable[[step.Step, Pick], None]) -> Any:
        """Calls `action` with a `Step` for each copy of the items that the caller should update."""
        ledger = self._ledger
        values = {name: self._argument(name) for name in ledger.settings.varying()}

        def on_copy(pick: Pick) -> None:
            def picked(variables: dict[str, Any]) -> dict[str, Any]:
                return {name: pick(variable) for name, variable in variables.items()}

            local = [
                dataclasses.replace(
                    i, variable=pick(i.variable), slots=picked(i.slots), option_slots=picked(i.option_slots)
                )
                for i in items
            ]
            rule, options = ledger.settings.rule, ledger.settings.options
            engine = self._runtime.engine(options)
            action(step.Step(engine, rule, options, values, local, picked(ledger.shared), self._ema_copies_first), pick)

        return self._runtime.on_copies([item.variable for item in items], on_copy)

    def _with_gradients(self, gradients: Sequence[Any], variables: Sequence[Any]) -> dict[Hashable, Item]:
        """All items, holding those gradients."""
        by_key = dict(zip(map(self._runtime.key, variables), gradients, strict=True))
        return {key: dataclasses.replace(item, gradient=by_key.get(key)) for key, item in self._ledger.items.items()}

    def _items_of(self, variables: Iterable[Any] | None) -> list[Item]:
        """The items of those variables that this optimizer trains; all items for None."""
        items = self._ledger.items
        return [
            items[key] for key in (items if variables is None else map(self._runtime.key, variables)) if key in items
        ]

    def _run(self, task: tasks.Task, items: list[Item]) -> Any:
        count = self.iterations
        return self._on_steps(items, lambda local, _: local.run(task, local.engine.read(count)))

    def _decayed_lr(self, var_dtype: Any) -> Any:
        """The rate of the next step, under the name that programs written for Addons log it by."""
        engine, source = self._runtime.engine(self._ledger.settings.options), cast(Any, self)
        count = engine.read(self.iterations)
        rate = engine.read(step.current(source.learning_rate, count), getattr(var_dtype, "name", var_dtype))
        return step.decayed(rate, getattr(source, "decay", 0.0), count)

    def _has(self, method: str) -> bool:
        return defines(self._ledger.settings.rule, method)
