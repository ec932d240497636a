"""The one owner of an optimizer's counts and slots. State belongs to a variable, not to a position."""

import dataclasses
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

from tfa_optreg import ops
from tfa_optreg.core.runtime import Platform, path_of
from tfa_optreg.core.settings import Settings
from tfa_optreg.rules.arguments import Path
from tfa_optreg.rules.base import Slot
from tfa_optreg.step import step, tasks
from tfa_optreg.step.tasks import COUNT, Item


class Layout(NamedTuple):
    """A variable's slots: its rule's, and those that options add."""

    own: list[Slot]
    added: list[Slot]

    @classmethod
    def of(cls, settings: Settings, variable: Any, path: Path) -> "Layout":
        shape = ops.shape(variable)
        added = step.option_slots(settings.options, shape)
        if is_scale(variable):
            return cls([], [slot for slot in added if slot.name != step.EMA])
        return cls(settings.rule.for_variable(path, shape).slots(), added)


def is_scale(variable: Any) -> bool:
    return bool(getattr(variable, "overwrite_with_gradient", False))


def shared_slots(settings: Settings) -> list[Slot]:
    return settings.rule.shared_slots() + [Slot(name, ()) for name in step.counters(settings.options)]


class State:
    """Attributes:
    items: Each variable with its slots, by the variable's key.
    shared: The scalars that are common to all variables.
    created: (owner, slot) for every slot, shared ones too, oldest first.
    """

    def __init__(self, platform: Platform, name: str) -> None:
        self._platform, self._runtime, self.name = platform, platform.runtime, name
        self.count: Any = None
        self.items: dict[Hashable, Item] = {}
        self.shared: dict[str, Any] = {}
        self.created: list[tuple[Any, Any]] = []
        self._initial: dict[int, Any] = {}

    @property
    def iterations(self) -> Any:
        if self.count is None:
            with self._runtime.creating():
                self.count = self._platform.new_variable(self.name, self._platform.count_name, 0, (), "int64")
        return self.count

    def add(self, variables: Iterable[tuple[Any, Path]], settings: Settings) -> None:
        """Makes the slots of new variables, and with the first of them the shared ones."""
        for variable, path in variables:
            self.items[self._runtime.key(variable)] = self._new_item(variable, path, settings)
        first, counters = next(iter(self.items.values())).variable, step.counters(settings.options)
        for slot in shared_slots(settings):
            if slot.name not in self.shared:
                dtype = self._counter_dtype() if slot.name in counters else tasks.widest(self.items.values())
                with self._runtime.creating(beside=first):
                    self.shared[slot.name] = self._make(slot.name, slot.initial, (), dtype)

    def _counter_dtype(self) -> str:
        # A Saver refuses another type than it saved.
        return "int32" if self._runtime.is_graph() else self._runtime.counter_dtype

    def _new_item(self, variable: Any, path: Path, settings: Settings) -> Item:
        own, added = Layout.of(settings, variable, path)

        def make(slot: Slot) -> Any:
            shape = ops.shape(variable) if slot.shape is None else slot.shape
            initial = variable if slot.initial == "weight" else slot.initial
            return self._make(slot.name, initial, shape, tasks.working_dtype(variable), variable)

        with self._runtime.creating(beside=variable):
            slots, option_slots = ({slot.name: make(slot) for slot in part} for part in (own, added))
            # A Saver could not restore an older checkpoint into a graph with more variables.
            if not self._runtime.is_graph():
                slots[COUNT] = self._make(COUNT, 0, (), self._counter_dtype(), variable)
        return Item(
            settings.recipe(path, ops.shape(variable)),
            variable,
            slots,
            option_slots=option_slots,
            by_row=frozenset(slot.name for slot in own if slot.shape is None),
            copies=tuple(slot.name for slot in own + added if slot.initial == "weight"),
            is_scale=is_scale(variable),
            path=path,
        )

    def _make(self, name: str, initial: Any, shape: tuple[int, ...], dtype: str, owner: Any = None) -> Any:
        # A variable that is made inside a traced step has no value yet. The first step copies it.
        start = initial if isinstance(initial, int | float) or self._runtime.has_value(initial) else 0.0
        variable = self._platform.new_variable(self.name, name, start, shape, dtype, owner)
        self._initial[id(variable)] = initial
        self.created.append((owner, variable))
        return variable

    def replan(self, settings: Settings, paths: list[Path]) -> None:
        """Works out again what the settings mean for each variable."""
        for (key, item), path in zip(list(self.items.items()), paths, strict=True):
            self.items[key] = dataclasses.replace(item, recipe=settings.recipe(path, ops.shape(item.variable)))

    def put_first(self, keys: Iterable[Hashable]) -> None:
        self.items = {key: self.items[key] for key in keys} | self.items

    def slot(self, variable: Any, name: str) -> Any:
        """Raises KeyError if there is none."""
        slots = self.items[self._runtime.key(variable)].slots
        if name == COUNT or name not in slots:
            raise KeyError(f"{path_of(variable)} has no slot {name!r}.")
        return slots[name]

    def slot_names(self) -> list[str]:
        return list(dict.fromkeys(name for item in self.items.values() for name in item.slots if name != COUNT))

    def initial(self, slot: Any) -> Any:
        """The number, or the variable, that a slot starts from."""
        return self._initial.get(id(slot), 0)
