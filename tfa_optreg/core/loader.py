"""Gives saved state to the present variables. docs/saving.md has the table of outcomes."""

import dataclasses
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from tfa_optreg import ops
from tfa_optreg.core import format1, identity, saved
from tfa_optreg.core.node import Entry, Role
from tfa_optreg.core.runtime import path_of
from tfa_optreg.core.saved import Key, Saved, Value
from tfa_optreg.core.stepper import Stepper
from tfa_optreg.rules.base import Follower
from tfa_optreg.step import storage
from tfa_optreg.step.tasks import COUNT, STREAM

_HEAD = (Role.COUNT, Role.RATE, Role.HYPER, Role.CHANGE)

_IF_NOTHING_WAS_UNFROZEN = (
    " If you unfroze nothing, check model.trainable_weights: Keras 3's load_model thaws attention layers and drops "
    "their LoRA. To keep those, build the model, compile it, and call load_weights."
)


@dataclasses.dataclass
class _Waiting:
    """State that was loaded before the variables were known. Its count and rate are in place already, on trial."""

    state: Saved
    with_weights: bool
    trial: dict[
        int, tuple[np.ndarray, np.ndarray]
    ]  # By a variable's id: its value before, and the one tried.


class Loader:
    """Attributes:
    trains_model: Whether the optimizer is known to train exactly its model's trainable variables.
    convert: Reorders the next list of arrays, which another package saved.
    """

    def __init__(self, root: Stepper) -> None:
        self._root, self._runtime = root, root.runtime
        self.trains_model = False
        self.convert: Callable[[list[np.ndarray]], list[np.ndarray]] | None = None
        self.waiting: _Waiting | None = None
        self._unclaimed: Saved | None = (
            None  # From a checkpoint, for variables that did not exist yet.
        )

    def arrays(self) -> Iterator[np.ndarray]:
        """The state as `load_arrays` takes it, one array at a time."""
        if self.waiting is not None and self.waiting.state.arrays:
            return (array.read() for array in self.waiting.state.arrays)
        self.hurry()
        return map(self._runtime.numpy, saved.snapshot(self._root))

    def load_arrays(self, arrays: Sequence[Value], with_weights: bool = False) -> None:
        """`with_weights` says that the model's weights have just come from the same file."""
        convert, self.convert = self.convert, None
        self._root.make_head()
        if saved.has_manifest(arrays):
            return self.load(saved.parse(arrays), with_weights)
        if convert and not self._root.has_stepped:
            arrays = list(map(Value.of, convert([array.read() for array in arrays])))
        self.load(format1.from_list(self._root, arrays), with_weights)

    def load(self, state: Saved, with_weights: bool) -> None:
        root = self._root
        root.make_head()
        self._restore_head(Saved({}), count=False, arguments=False)  # Ends an earlier wait.
        if variables := self.model_variables():
            # A list may come before the weights that identify it.
            is_early = not (
                with_weights
                or root.state.items
                or state.late
                or self._by_value(state, variables, {})
            )
            if not is_early:
                root.build(variables)
        if root.state.items or self._is_foreign(state) or not (state.names or state.late):
            return self._decide(state, with_weights)
        if state.arrays:
            arrays = saved.in_memory(state.arrays)
            kept = saved.parse(arrays) if state.late is None else format1.from_list(root, arrays)
            state = dataclasses.replace(kept, located=state.located)
        trial = {}
        for key, entry in self._entries(_HEAD):
            if key in state.values:
                before = self._runtime.numpy(entry.variable)
                self._store(entry, state.values[key])
                trial[id(entry.variable)] = (before, self._runtime.numpy(entry.variable))
        self.waiting = _Waiting(state, with_weights, trial)

    def build(self, variables: Sequence[Any]) -> None:
        """Builds the optimizer, and gives it any state that has been waiting for these variables."""
        known = self._root.state.items.keys() | set() if self._unclaimed else set()
        self._root.build(variables)
        if self.waiting is not None and self._root.state.items:
            with self._runtime.creating():
                self._decide(self.waiting.state, self.waiting.with_weights)
        elif self._unclaimed is not None and len(self._root.state.items) > len(known):
            located = {
                self._runtime.key(v): place
                for place, v in self._unclaimed.located(self._root).items()
            }
            with self._runtime.creating():
                state = (
                    self._unclaimed.late(self._root) if self._unclaimed.late else self._unclaimed
                )
                for key, entries in self._by_owner().items():
                    if key in located and key not in known:
                        self._restore(state, entries, located[key])

    def hurry(self, offered: Sequence[Any] = ()) -> None:
        """Ends any wait now, if the variables can be told. `offered` are those that the caller takes it to train."""
        if self.waiting is not None:
            located = list(self.waiting.state.located(self._root).values())
            self.build(self.model_variables() or located or self._recognized(self.waiting, offered))

    def _recognized(self, waiting: _Waiting, offered: Sequence[Any]) -> list[Any]:
        """The waiting state's variables, among those offered and the model's."""
        state, model = waiting.state, self._root.model
        if state.late:
            return list(offered)
        has_model = model is not None and model.built
        candidates = list(model.trainable_variables if has_model else offered)
        pairs = self._by_value(state, candidates, {})
        # A list may come before the weights that identify it, and must then go on waiting.
        finds_all = all(
            name.is_idle or place in pairs.values() for place, name in enumerate(state.names)
        )
        is_final = finds_all or (waiting.with_weights and has_model)
        return [candidates[index] for index in sorted(pairs)] if is_final else []

    def hurry_if_located(self) -> None:
        """Ends the wait of a checkpoint, whose variables are certain."""
        if self.waiting is not None and not self.waiting.state.arrays:
            self.hurry()

    def expect(self, variables: Callable[[], list[Any]]) -> None:
        """Says whose the waiting state is, in case the optimizer goes on to train any of those variables."""

        def located(root: Stepper) -> dict[int, Any]:
            is_same = not root.state.items or root.state.items.keys() & set(
                map(self._runtime.key, variables())
            )
            return dict(enumerate(variables())) if is_same else {}

        if self.waiting is not None:
            self.waiting.state.located = located

    def reset(self) -> None:
        self.waiting = self._unclaimed = None
        for node in self._root.tree():
            node.reset(node.entries())

    def model_variables(self) -> list[Any]:
        model = self._root.model
        return (
            list(model.trainable_variables)
            if self.trains_model and model is not None and model.built
            else []
        )

    def _is_foreign(self, state: Saved) -> bool:
        return state.kinds not in (None, [node.kind for node in self._root.tree()])

    def _entries(self, roles: Sequence[Role]) -> list[tuple[Key, Entry]]:
        entries = self._root.all_entries()
        return [
            (Key.of(place, e), e) for place, e in entries if e.role in roles and e.owner is None
        ]

    def _by_owner(self) -> dict[Hashable, list[tuple[int, Entry]]]:
        found: dict[Hashable, list[tuple[int, Entry]]] = {key: [] for key in self._root.state.items}
        for place, entry in self._root.all_entries():
            if entry.owner is not None:
                found.setdefault(self._runtime.key(entry.owner), []).append((place, entry))
        return found

    def _store(self, entry: Entry, value: Value) -> None:
        array, dtype = np.asarray(value.read()), ops.dtype(entry.variable)
        if (
            "int" in dtype and array.dtype.kind == "f"
        ):  # The mean of equal counts may fall just short.
            array = np.rint(array)
        self._runtime.store(entry.variable, array.astype(dtype))

    def _by_value(
        self, state: Saved, variables: Sequence[Any], pairs: dict[int, int]
    ) -> dict[int, int]:
        """These pairs from present to saved, and more by fingerprints."""
        if state.prints is None or len(pairs) == len(state.names):
            return pairs
        samples = {
            index: self._runtime.numpy(identity.fingerprint(self._runtime.sampled(v))).astype(
                ops.dtype(v)
            )
            for index, v in enumerate(variables)
            if index not in pairs
        }
        theirs, ours = _rest(state, variables, {})
        return identity.pair_by_value(
            theirs, state.prints, ours, samples, pairs, self._root.model is not None
        )

    def _identify(
        self, state: Saved, variables: Sequence[Any]
    ) -> tuple[dict[int, int], dict[int, int]]:
        """Pairs from present to saved: the certain ones, and those of variables whose values are not the saved ones."""
        key = self._runtime.key
        located = {key(variable): place for place, variable in state.located(self._root).items()}
        pairs = {index: located[key(v)] for index, v in enumerate(variables) if key(v) in located}
        frozen = [v for v in self._root.known_variables() if key(v) not in self._root.state.items]
        everyone = self._by_value(state, [*variables, *frozen], pairs)
        pairs = {index: place for index, place in everyone.items() if index < len(variables)}
        theirs, ours = _rest(state, variables, pairs)
        order = identity.trusted_order(
            *_rest(state, variables, {}), pairs, self._root.model is not None
        )
        by_name = identity.pair_by_name(theirs, ours, order)
        is_whole = (
            state.prints is not None
            and everyone == pairs
            and len(by_name) == len(theirs) == len(ours)
        )
        return pairs, by_name if is_whole else {}

    def _decide(self, state: Saved, with_weights: bool) -> None:
        root, key = self._root, self._runtime.key
        self._build_located(state)
        unclaimed = (
            state if not state.arrays and len(state.located(root)) < len(state.names) else None
        )
        try:
            state = state.late(root) if state.late else state
        except RuntimeError:
            self._restore_head(Saved({}), count=False, arguments=False)
            raise
        is_foreign, variables = (
            self._is_foreign(state),
            [item.variable for item in root.state.items.values()],
        )
        pairs, changed = ({}, {}) if is_foreign else self._identify(state, variables)
        notes = []
        if changed and not with_weights:
            pairs, changed = pairs | changed, {}
            if root.model is None:
                notes.append(
                    "the weights are not those that it was saved with, so their names and order identify it"
                )

        by_owner, trained = self._by_owner(), {key(item.variable) for item in root.trained()}
        restored = {
            i
            for i, place in pairs.items()
            if self._restore(state, by_owner[key(variables[i])], place)
        }
        fresh = [variable for index, variable in enumerate(variables) if index not in restored]
        self._reset([pair for variable in fresh for pair in by_owner[key(variable)]])
        for shared, entry in self._entries((Role.SLOT, Role.TALLY, Role.ADDED)):
            if (restored or not state.names) and _fits(state.values.get(shared), entry):
                self._store(entry, state.values[shared])
            else:
                self._reset([(shared.place, entry)])

        found = pairs | changed
        new = [v for index, v in enumerate(variables) if index not in found and key(v) in trained]
        is_fewer = is_foreign or bool(state.names and (new or not restored | changed.keys()))
        lost = 0 if unclaimed and state.prints is None else len(state.names) - len(found)
        self._restore_head(state, count=not is_fewer, arguments=not is_fewer and not lost)
        self._unclaimed = unclaimed

        if is_foreign:
            notes = [
                f"it was saved by {' over '.join(state.kinds or ())}, so all state starts fresh"
            ]
        elif state.names and (anew := [path_of(v) for v in fresh if key(v) in trained]):
            reason = "have changed since" if changed else "have none that fits"
            notes.append(f"{len(anew)} variables {reason}, and start fresh: {anew[:5]}")
        if lost and not is_foreign:
            notes.append(f"the state of {lost} variables that are not trained here is dropped")
        if spare := _spare_slots(
            state, [(by_owner[key(variables[i])], pairs[i]) for i in restored]
        ):
            notes.append(f"the slots {spare} are not used here, and are dropped")
        if notes:
            kept = "step count and rate are" if is_fewer else "rate is" if lost else ""
            ending = f" The {kept} as configured." if kept else ""
            if new and not is_foreign:
                ending += _IF_NOTHING_WAS_UNFROZEN
            warnings.warn(
                f"Loading the state of {root.kind}: {'; '.join(notes)}.{ending}", stacklevel=2
            )

    def _build_located(self, state: Saved) -> None:
        """A checkpoint or a copy may know variables that the first call leaves out."""
        root, key = self._root, self._runtime.key
        trainable = set(map(key, self.model_variables()))
        located = [v for v in state.located(root).values() if key(v) not in root.state.items]
        if not state.arrays:
            located = [v for v in located if (key(v) in trainable if trainable else v.trainable)]
        if located and not self._is_foreign(state):
            root.build([item.variable for item in root.unretired()] + located)
            if root.model is not None:
                root.attach(root.model, retire=self.trains_model)

    def _restore(self, state: Saved, entries: list[tuple[int, Entry]], owner: int) -> bool:
        """Restores all of one variable's slots, or none."""
        values = [state.values.get(Key.of(place, entry, owner)) for place, entry in entries]
        for place, node in enumerate(self._root.tree()):
            own = [(index, entry) for index, (where, entry) in enumerate(entries) if where == place]
            if isinstance(node, Stepper) and any(
                values[i] is None and e.role is Role.SLOT for i, e in own
            ):
                arrays = {
                    key.name: value.read()
                    for key, value in state.of_owner(owner)
                    if key.place == place
                }
                arrays = node.converted(own[0][1].owner, arrays)
                for index, entry in own:
                    values[index] = Value.of(arrays[entry.name]) if entry.name in arrays else None
        if not all(
            _fits(v, e) or e.role is Role.TALLY for v, (_, e) in zip(values, entries, strict=True)
        ):
            return False
        for value, (place, entry) in zip(values, entries, strict=True):
            if value is not None or entry.name == COUNT:
                self._store(entry, value or Value.of(self._steps_from_the_start(state, place)))
        return True

    def _steps_from_the_start(self, state: Saved, place: int) -> int:
        """A variable's own count, where none was saved."""
        node = list(self._root.tree())[place]
        counts = sorted(
            (key.place, key)
            for key, _ in state.of_owner(None)
            if key.family == "count" and key.place >= place
        )
        rule = node.settings.rule if isinstance(node, Stepper) else None
        steps = int(state.values[counts[0][1]].read()) if counts else 0
        return max(steps - (rule.delay() if isinstance(rule, Follower) else 0), 0)

    def _reset(self, entries: list[tuple[int, Entry]]) -> None:
        for place, node in enumerate(self._root.tree()):
            if own := [entry for where, entry in entries if where == place]:
                node.reset(own)

    def _restore_head(self, state: Saved, count: bool, arguments: bool) -> None:
        """What the user has set since a trial began stays."""
        trial = {} if self.waiting is None else self.waiting.trial
        for key, entry in self._entries(_HEAD):
            tried = trial.get(id(entry.variable))
            if tried is not None and tried[1] != self._runtime.numpy(entry.variable):
                continue
            if key in state.values and (count if entry.role is Role.COUNT else arguments):
                self._store(entry, state.values[key])
            elif tried is not None:
                self._store(entry, Value.of(tried[0]))
        self.waiting = None


def _rest(
    state: Saved, variables: Sequence[Any], pairs: dict[int, int]
) -> tuple[dict[int, Any], dict[int, Any]]:
    """The names of the saved and of the present variables that are not paired yet."""
    taken = set(pairs.values())
    theirs = {place: name for place, name in enumerate(state.names) if place not in taken}
    return theirs, {
        index: name for index, name in enumerate(saved.described(variables)) if index not in pairs
    }


def _fits(value: Value | None, entry: Entry) -> bool:
    return value is not None and value.shape == ops.shape(entry.variable)


def _spare_slots(state: Saved, restored: list[tuple[list[tuple[int, Entry]], int]]) -> list[str]:
    spare: set[str] = set()
    for entries, owner in restored:
        saved_names = _slot_names(key.name for key, _ in state.of_owner(owner))
        spare |= saved_names - _slot_names(entry.name for _, entry in entries)
    return sorted(spare - {COUNT, STREAM})


def _slot_names(stored: Iterable[str]) -> set[str]:
    return {slot for name in stored for slot in storage.slots_in(name)}
