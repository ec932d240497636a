"""The one owner of an optimizer's counts and slots. State belongs to a variable, not to a position."""

import collections
import zlib
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

from tfa_optreg import ops
from tfa_optreg.core import identity, own_arguments
from tfa_optreg.core.runtime import Platform, path_of
from tfa_optreg.core.settings import Settings
from tfa_optreg.rules.arguments import Path, seeds
from tfa_optreg.rules.base import Slot
from tfa_optreg.step import step, storage, tasks
from tfa_optreg.step.tasks import ACCUMULATED, COUNT, STREAM, Item


class Piece(NamedTuple):
    """One array of a variable's state. `initial` is a number, or "weight"."""

    shape: tuple[int, ...]
    dtype: str
    initial: Any


class Layout(NamedTuple):
    """A variable's arrays: those that hold its rule's slots, and those that options add."""

    own: dict[str, Piece]
    added: dict[str, Piece]
    is_random: bool

    @classmethod
    def of(cls, settings: Settings, variable: Any, path: Path) -> "Layout":
        shape, dtype, recipe = (
            ops.shape(variable),
            tasks.working_dtype(variable),
            settings.recipe(path, variable),
        )
        own, added = (
            {slot.name: Piece(slot.shape_for(shape), dtype, slot.initial) for slot in slots}
            for slots in (recipe.rule.slots(), step.option_slots(settings.options, shape))
        )
        if is_scale(variable):
            return cls(
                {}, {name: piece for name, piece in added.items() if name != step.EMA}, False
            )
        summing = sum_plan(settings, variable)
        own = _packed(own, recipe.stored, recipe.rule.slots(), shape)
        added = _packed(added, summing, step.option_slots(settings.options, shape), shape)
        return cls(
            own, added, bool(recipe.stored or summing or recipe.rounds or seeds(type(recipe.rule)))
        )


def sum_plan(settings: Settings, variable: Any) -> tuple[storage.Stored, ...]:
    """How a variable's accumulated gradient is stored, if in fewer bits."""
    if not settings.options.accumulates or is_scale(variable):
        return ()
    return storage.plan_for_sum(ACCUMULATED, ops.shape(variable), settings.options.state_dtype)


def _packed(
    pieces: dict[str, Piece],
    plan: tuple[storage.Stored, ...],
    slots: list[Slot],
    shape: tuple[int, ...],
) -> dict[str, Piece]:
    """The pieces, with the plan's arrays in place of the slots that they hold."""
    for stored in plan:
        numbers = storage.initial_numbers(stored, slots)
        pieces = {name: piece for name, piece in pieces.items() if name not in stored.names}
        pieces |= {name: Piece(*form, numbers[name]) for name, form in stored.arrays(shape).items()}
    return pieces


def _rows(slots: list[Slot], shape: tuple[int, ...]) -> tuple[set[str], list[str]]:
    """The slots that do not follow a variable's rows, and those of which that cannot be told."""
    whole, unplaced = set(), []
    for slot in slots:
        if slot.axes is not None:
            follows = bool(shape) and 0 in [axis % len(shape) for axis in slot.axes]
        else:
            follows = slot.shape is None or (bool(slot.shape) and slot.shape[:1] == shape[:1])
            is_column = slot.shape is not None and slot.shape[1:] == (1,) * (len(shape) - 1)
            if follows and slot.shape is not None and shape[0] in shape[1:] and not is_column:
                unplaced.append(slot.name)
        if not follows:
            whole.add(slot.name)
    return whole, unplaced


def is_scale(variable: Any) -> bool:
    return bool(getattr(variable, "overwrite_with_gradient", False))


def shared_slots(settings: Settings) -> list[Slot]:
    return settings.rule.shared_slots() + [
        Slot(name, ()) for name in step.counters(settings.options)
    ]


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
        self._streams: collections.Counter[str] = collections.Counter()
        self._initial: dict[int, Any] = {}

    @property
    def iterations(self) -> Any:
        if self.count is None:
            with self._runtime.creating():
                self.count = self._platform.new_variable(
                    self.name, self._platform.count_name, 0, (), "int64"
                )
        return self.count

    def add(self, variables: Iterable[tuple[Any, Path]], settings: Settings) -> None:
        """Makes the slots of new variables, and with the first of them the shared ones."""
        for variable, path in variables:
            self.items[self._runtime.key(variable)] = self._new_item(variable, path, settings)
        first, counters = next(iter(self.items.values())).variable, step.counters(settings.options)
        for slot in shared_slots(settings):
            if slot.name not in self.shared:
                dtype = (
                    self._counter_dtype()
                    if slot.name in counters
                    else tasks.widest(self.items.values())
                )
                with self._runtime.creating(beside=first):
                    self.shared[slot.name] = self._make(slot.name, slot.initial, (), dtype)

        options = settings.options
        counts_runs = options.skip_nonfinite and (
            options.max_consecutive_skips or not self._runtime.is_graph()
        )
        if counts_runs and step.SKIPS_IN_A_ROW not in self.shared:
            with self._runtime.creating(beside=first):
                self.shared[step.SKIPS_IN_A_ROW] = self._make(
                    step.SKIPS_IN_A_ROW, 0, (), self._counter_dtype()
                )

    def _counter_dtype(self) -> str:
        # A Saver refuses another type than it saved.
        return "int32" if self._runtime.is_graph() else self._runtime.counter_dtype

    def _new_item(self, variable: Any, path: Path, settings: Settings) -> Item:
        layout, recipe = Layout.of(settings, variable, path), settings.recipe(path, variable)

        def make(name: str, piece: Piece) -> Any:
            return self._make(
                name, variable if piece.initial == "weight" else piece.initial, *piece[:2], variable
            )

        with self._runtime.creating(beside=variable):
            slots, option_slots = (
                {name: make(name, p) for name, p in part.items()} for part in layout[:2]
            )
            # A Saver could not restore an older checkpoint into a graph with more variables.
            if not self._runtime.is_graph():
                slots[COUNT] = self._make(COUNT, 0, (), self._runtime.counter_dtype, variable)
            if layout.is_random:
                slots[STREAM] = self._make(
                    STREAM, self._new_stream(path), (), self._runtime.counter_dtype, variable
                )
        whole, unplaced = _rows(recipe.rule.slots(), ops.shape(variable))
        return Item(
            recipe,
            variable,
            slots,
            factor=settings.factor(path),
            per_variable=own_arguments.find(settings.rule, path, ops.shape(variable)),
            option_slots=option_slots,
            by_row=frozenset(layout.own.keys() - whole),
            unplaced=tuple(unplaced),
            copies=tuple(
                name
                for name, piece in (layout.own | layout.added).items()
                if piece.initial == "weight"
            ),
            is_scale=is_scale(variable),
            path=path,
            dtype=tasks.working_dtype(variable),
        )

    def _new_stream(self, path: str) -> int:
        """The same for a variable in every run, whatever automatic names it gets."""
        stem = identity.names([path])[0].stem
        self._streams[stem] += 1
        return zlib.crc32(f"{stem} {self._streams[stem]}".encode()) >> 1

    def _make(
        self, name: str, initial: Any, shape: tuple[int, ...], dtype: str, owner: Any = None
    ) -> Any:
        # A variable that is made inside a traced step has no value yet. The first step copies it.
        start = (
            initial if isinstance(initial, int | float) or self._runtime.has_value(initial) else 0.0
        )
        with self._runtime.filling(start, shape, dtype):
            variable = self._platform.new_variable(self.name, name, start, shape, dtype, owner)
        self._initial[id(variable)] = initial
        self.created.append((owner, variable))
        return variable

    def replan(self, settings: Settings, paths: list[Path]) -> None:
        """Works out again what the settings mean for each variable."""
        for (key, item), path in zip(list(self.items.items()), paths, strict=True):
            self.items[key] = item._replace(
                recipe=settings.recipe(path, item.variable),
                factor=settings.factor(path),
                per_variable=own_arguments.find(settings.rule, path, ops.shape(item.variable)),
            )

    def put_first(self, keys: Iterable[Hashable]) -> None:
        self.items = {key: self.items[key] for key in keys} | self.items

    def slot(self, variable: Any, name: str, as_stored: bool = False) -> Any:
        """A slot's variable or, if it is stored in fewer bits, its present values. Raises KeyError if there is none."""
        item = self.items[self._runtime.key(variable)]
        name = dict(item.recipe.rule._legacy_slot_names).get(name, name)
        for stored in () if as_stored else item.recipe.stored:
            if name in stored.names:
                arrays = {
                    part: self._runtime.engine().read(item.slots[part])
                    for part in stored.arrays((1, 1))
                }
                return storage.decode([stored], arrays)[name]
        if name in (COUNT, STREAM) or name not in item.slots:
            raise KeyError(f"{path_of(variable)} has no slot {name!r}.")
        return item.slots[name]

    def slot_names(self, as_stored: bool = False) -> list[str]:
        found = [
            item.slots
            if as_stored or item.is_scale
            else [slot.name for slot in item.recipe.rule.slots()]
            for item in self.items.values()
        ]
        return list(
            dict.fromkeys(name for names in found for name in names if name not in (COUNT, STREAM))
        )

    def initial(self, slot: Any) -> Any:
        """The number, or the variable, that a slot starts from."""
        return self._initial.get(id(slot), 0)
