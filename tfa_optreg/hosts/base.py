"""What all our optimizers do, in every host: hold arguments, make state, and hand both to the step."""

import dataclasses
import inspect
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any, ClassVar

import numpy as np

from tfa_optreg import ops
from tfa_optreg.hosts import serialization
from tfa_optreg.hosts.runtime import Pick, Runtime, path_of
from tfa_optreg.hosts.settings import Settings, bind
from tfa_optreg.rules.base import Rule, Slot, defines
from tfa_optreg.step import step, tasks
from tfa_optreg.step.tasks import Item


@dataclasses.dataclass
class Ledger:
    """An optimizer's arguments and state, in an object that Keras's attribute tracking leaves alone."""

    settings: Settings
    items: dict[Hashable, Item] = dataclasses.field(default_factory=dict)
    shared: dict[str, Any] = dataclasses.field(default_factory=dict)
    undecayed: dict[Hashable, str] = dataclasses.field(default_factory=dict)  # Excluded by identity: their paths.
    inners: list[Any] = dataclasses.field(default_factory=list)
    waiting: list[Any] = dataclasses.field(default_factory=list)  # State loaded before the variables were known.
    convert: Callable[..., list[Any]] | None = None  # Reorders the state that another package saved.
    stepped: bool = False


class Hosted:
    """The part of an optimizer that is the same in every host.

    A class is made of this, a host, which supplies the methods under "Host", and a kind (a rule's
    optimizer or a wrapper), which supplies `_take_step`.
    """

    _host: ClassVar[str]
    _runtime: ClassVar[Runtime]
    _rule_class: ClassVar[type[Rule]]
    _signature: ClassVar[inspect.Signature]
    _option_names: ClassVar[tuple[str, ...]]
    _passed_on: ClassVar[tuple[str, ...]] = ()  # Arguments that are an inner optimizer's.
    _decay_follows_rate: ClassVar[bool] = True
    _ema_copies_first: ClassVar[bool] = True

    _ledger: Ledger
    iterations: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        given = bind(self._rule_class, self._signature, args, kwargs)
        settings = Settings.of(self._rule_class, {n: v for n, v in given.items() if n not in self._passed_on})
        inners = self._inner_optimizers(given)
        self._start(given)
        self._ledger = Ledger(settings, inners=inners)
        self._hold_values()

    # Host

    def _start(self, given: dict[str, Any]) -> None:
        """Runs the host's own constructor."""
        raise NotImplementedError

    def _hold_values(self) -> None:
        """Puts into variables the arguments that this host keeps there."""

    def _held(self, name: str) -> Any:
        """The variable that holds an argument, if there is one."""

    def _assign_held(self, name: str, value: float) -> None:
        self._held(name).assign(value)

    def _new_variable(self, name: str, initial: Any, shape: tuple[int, ...], dtype: str, owner: Any = None) -> Any:
        """Makes and tracks a slot of the variable `owner`, or a shared one. `initial` is a number or a variable."""
        raise NotImplementedError

    def _name_in_config(self) -> str:
        raise NotImplementedError

    def _mark_built(self) -> None:
        pass

    # Kind

    def _inner_optimizers(self, given: dict[str, Any]) -> list[Any]:
        return []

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

    # Arguments

    def _argument(self, name: str) -> Any:
        held = self._held(name)
        return self._ledger.settings.values()[name] if held is None else held

    def _saved_argument(self, name: str) -> Any:
        return self._argument(name)

    def _set_argument(self, name: str, value: Any) -> None:
        if not self._has_ledger():
            return  # The host's constructor is setting its defaults.
        ledger = self._ledger
        settings = ledger.settings.replaced(name, value)
        old, new = ledger.settings.values()[name], settings.values()[name]
        in_variable = self._held(name) is not None and isinstance(new, float)
        if not in_variable and (old is new or (isinstance(new, float | int | str | tuple) and new == old)):
            return
        if ledger.stepped and not in_variable:
            raise AttributeError(
                f"{name} cannot be changed after the first step, because a traced step would keep the old value. "
                "Make a new optimizer, or pass a schedule or a variable for an argument that may vary."
            )
        if any(self._layout(settings, item) != self._layout(ledger.settings, item) for item in ledger.items.values()):
            raise AttributeError(f"{name}={value!r} needs other state than this optimizer was built with.")
        ledger.settings = settings
        if in_variable:
            return self._assign_held(name, new)
        self._hold_values()
        self._replan()

    def _has_ledger(self) -> bool:
        return "_ledger" in vars(self)

    def get_config(self) -> dict[str, Any]:
        """The arguments, as `from_config` takes them."""
        names = [name for name in self._ledger.settings.values() if name in self._signature.parameters]
        values = {name: serialization.encode(self._host, name, self._saved_argument(name)) for name in names}
        if self._ledger.undecayed:
            values["exclude_from_weight_decay"] += serialization.exact_patterns(self._ledger.undecayed.values())
        return {"name": self._name_in_config(), **values}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: dict[str, Any] | None = None) -> Any:
        """A new optimizer with the arguments that `get_config` gave."""
        return cls(**serialization.decode_all(cls._host, config, custom_objects))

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

    def _has(self, method: str) -> bool:
        return defines(self._ledger.settings.rule, method)


def argument_property(name: str) -> property:
    def read(self: Hosted) -> Any:
        if not self._has_ledger():
            return None  # The host's constructor is reading its defaults.
        value = self._argument(name)
        return dict(value) if name == "lr_multipliers" else value

    return property(read, lambda self, value: self._set_argument(name, value), doc=f"The argument `{name}`.")
