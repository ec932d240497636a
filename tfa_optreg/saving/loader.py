"""Gives saved state to an optimizer: waits until its variables are known, plans, and assigns.

A load that cannot tell the variables yet is left with the stepper, whose next build applies it.
Code that needs the state before any build asks for `Loader.loaded_stepper`, which guesses them.
"""

import dataclasses
import functools
import warnings
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeAlias, cast

import numpy as np

from tfa_optreg import ops
from tfa_optreg.backends.base import Backend
from tfa_optreg.ops import Array
from tfa_optreg.parts.paths import Pairs, path_of
from tfa_optreg.protocols import Config, Variable
from tfa_optreg.rules.base import delay_of
from tfa_optreg.saving import manifest, plan
from tfa_optreg.saving.configuration import Configuration
from tfa_optreg.saving.identity import describe_variables
from tfa_optreg.saving.manifest import ArrayKey, Links, SavedArray, SavedState
from tfa_optreg.saving.plan import LoadPlan, Match, PresentArray, PresentState, PresentVariable
from tfa_optreg.saving.positional import lists as positional_lists
from tfa_optreg.step import outside_changes, packing, surroundings
from tfa_optreg.step.arguments import SCHEDULE_START
from tfa_optreg.step.options import OWN_COUNT
from tfa_optreg.step.state import Purpose, StateVariable, fingerprint
from tfa_optreg.step.stepper import Stepper, rule_steppers

# State variables by their keys, which have no owners.
_ByKey: TypeAlias = dict[ArrayKey, StateVariable]

_SCALAR_PURPOSES = (Purpose.COUNT, Purpose.RATE, Purpose.HYPER, Purpose.CHANGE)


class OtherOrder(Protocol):
    """The order in which another package lists an optimizer's state."""

    def rearranged(self, root: Stepper, arrays: Sequence[SavedArray]) -> Sequence[SavedArray]:
        """The arrays in the order that we read by position."""


class Loader:
    """Saves and loads the state of one tree of optimizers."""

    def __init__(self, root: Stepper) -> None:
        self.root = root
        self.configuration = Configuration(root)
        self.trains_whole_model = False
        self._other_order: OtherOrder | None = None

    def note_model(self, is_all_it_trains: bool) -> None:
        """If the optimizer trains just its model's trainable variables, no load need wait."""
        self.trains_whole_model = is_all_it_trains

    def model_variables(self) -> list[Variable]:
        """Those that the optimizer is known to train, before any step has shown them."""
        model = self.root.surroundings.built_model()
        if model is None or not self.trains_whole_model:
            return []
        return list(model.trainable_variables)

    def expect_order(self, other_order: OtherOrder) -> None:
        """Says that another package will have saved the next list."""
        self._other_order = other_order

    # Loading

    def read_list(self, arrays: Sequence[SavedArray]) -> SavedState:
        """Raises if the list's manifest shows damage."""
        other_order, self._other_order = self._other_order, None
        self.root.build_scalars()
        return _read_list(self.root, arrays, other_order)

    def load(self, saved: SavedState, with_weights: bool = False) -> None:
        """`with_weights` says that the model's weights have just come from the same file."""
        self.root.build_scalars()
        if self._waiting is not None:
            self._waiting.stop_waiting()
        _Load(self, saved, with_weights).start()

    def reset(self) -> None:
        """Drops any waiting state, and starts the count and all slots afresh."""
        self.root.waiting_load = None
        for node in self.root.tree():
            node.reset(node.state_variables())
        for stepper in self.root.steppers():
            stepper.arguments.steer(SCHEDULE_START, 0.0)

    # While a load waits

    @property
    def _waiting(self) -> "_Load | None":
        return cast("_Load | None", self.root.waiting_load)

    def has_unapplied_load(self) -> bool:
        return self._waiting is not None and not self._waiting.is_applied

    def loaded_stepper(self, offered: Sequence[Variable] = ()) -> Stepper:
        """The stepper, built now if a load is waiting and its variables can be guessed.

        `offered` are the variables that the caller takes the optimizer to train.
        """
        waiting = self._waiting
        if waiting is not None and not waiting.is_applied:
            self.root.build(waiting.guess_variables(offered))
        return self.root

    def restored_stepper(self) -> Stepper:
        """The same for callers that Keras runs at any time, and so only for a checkpoint.

        A list waits on, as its weights may follow.
        """
        is_checkpoint = self._waiting is not None and self._waiting.saved.is_checkpoint
        return self.loaded_stepper() if is_checkpoint else self.root

    def link_to_copies(self, originals: Sequence[Variable], memo: Mapping[int, Variable]) -> None:
        """Says whose the waiting state is, in an optimizer that `copy.deepcopy` has made.

        Args:
            originals: The variables that it was for.
            memo: That of `deepcopy`. It will have their copies, if the same call copies them too.
        """
        if self._waiting is not None and originals:
            links = functools.partial(_links_to_copies, self.root, originals, memo)
            self._waiting.saved = dataclasses.replace(self._waiting.saved, links=links)

    # Saving

    def arrays(self) -> Iterator[np.ndarray]:
        """The state as `read_list` takes it, one array at a time. A waiting list is given back."""
        if self._waiting is not None and self._waiting.saved.raw_arrays:
            return (array.read() for array in self._waiting.saved.raw_arrays)
        return map(self.loaded_stepper().backend.numpy, self.tensors())

    def tensors(self, every_argument: bool = False) -> Iterator[Array]:
        """The present state in its saved form. See `manifest.listed_state`."""
        return manifest.write(self.root, self.configuration.signatures(), every_argument)


def resume_plans(root: Stepper, plans: Mapping[int, Config]) -> None:
    """Gives each Auto its saved choices, which say what slots there are to load."""
    for place, node in enumerate(root.tree()):
        if isinstance(node, Stepper) and node.planner and place in plans:
            node.planner.resume(plans[place])


def _read_list(
    root: Stepper, arrays: Sequence[SavedArray], other_order: OtherOrder | None = None
) -> SavedState:
    if manifest.ends_list(arrays):
        return manifest.read(arrays)
    if other_order is not None and not root.has_stepped:
        arrays = other_order.rearranged(root, arrays)
    return positional_lists.read(root, arrays)


def _links_to_copies(
    root: Stepper, originals: Sequence[Variable], memo: Mapping[int, Variable]
) -> Links:
    variables = [memo.get(id(original), original) for original in originals]
    trains_others = not root.state.is_empty() and not any(map(root.state.has, variables))
    return {} if trains_others else dict(enumerate(variables))


class _Shown(NamedTuple):
    """A count or an argument that has its saved value while the load waits."""

    variable: Variable
    before: np.ndarray
    shown: np.ndarray


class _Load:
    """One load, from its start until all of it is applied.

    Attributes:
        is_applied: A checkpoint waits on even then, if some of its variables are still to be made.
    """

    def __init__(self, loader: Loader, saved: SavedState, with_weights: bool) -> None:
        self.saved = saved
        self.is_applied = False
        self._loader = loader
        self._root = loader.root
        self._with_weights = with_weights
        self._shown: dict[ArrayKey, _Shown] = {}

    def start(self) -> None:
        """Applies the load if the optimizer has or can tell its variables, or else waits."""
        root, saved = self._root, self.saved
        if saved.has_former_defaults is not None and self._needs_variables():
            root.follow_defaults(saved.has_former_defaults)
        if not saved.is_foreign_to(root.kinds()):
            resume_plans(root, saved.plans)
        variables = self._loader.model_variables()
        if variables and not self._has_come_before_weights(variables):
            root.make_state(variables)
        if root.state.is_empty() and self._needs_variables():
            self._wait()
        else:
            self._apply()

    def _needs_variables(self) -> bool:
        if self.saved.is_foreign_to(self._root.kinds()):
            return False
        return bool(self.saved.variables) or self.saved.read_rest is not None

    def _has_come_before_weights(self, variables: Sequence[Variable]) -> bool:
        """A program may call `set_weights` on the optimizer first, and on the model second."""
        is_positional = self.saved.read_rest is not None
        if self._with_weights or not self._root.state.is_empty() or is_positional:
            return False
        return not self._recognize(variables)

    # Waiting

    def _wait(self) -> None:
        """Meanwhile the saved counts and arguments show, although the plan may not restore them."""
        root, backend = self._root, self._root.backend
        if self.saved.raw_arrays:  # Its file may be closed, or its list changed, before long.
            self.saved = _read_list(root, [array.in_memory() for array in self.saved.raw_arrays])
        arrays = self._loader.configuration.restorable(self.saved, self._with_weights).arrays
        for key, listed in _inventory_of(root).scalars.items():
            if key in arrays:
                before = backend.numpy(listed.variable)
                _assign(backend, listed.variable, arrays[key])
                self._shown[key] = _Shown(listed.variable, before, backend.numpy(listed.variable))
        root.waiting_load = self

    def stop_waiting(self) -> set[ArrayKey]:
        """Takes back what was shown, except where the user has set it since. Gives those."""
        backend = self._root.backend
        self._root.waiting_load = None
        set_by_user = set()
        for key, (variable, before, shown) in self._shown.items():
            if backend.numpy(variable) != shown:
                set_by_user.add(key)
            else:
                _assign(backend, variable, SavedArray.of(before))
        self._shown = {}
        return set_by_user

    def after_build(self, newcomers: Sequence[Variable]) -> None:
        if not self.is_applied:
            self._apply()
        elif newcomers:
            self._apply_to_newcomers(newcomers)

    def guess_variables(self, offered: Sequence[Variable]) -> list[Variable]:
        """By the surest evidence that there is. Empty if the wait had better go on."""
        in_model = self._loader.model_variables()
        if in_model:
            return in_model
        linked = self.saved.links()
        if linked:
            return list(linked.values())
        if self.saved.read_rest is not None:  # It has nothing to recognize a variable by.
            return list(offered)
        return self._recognized_variables(offered)

    def _recognized_variables(self, offered: Sequence[Variable]) -> list[Variable]:
        model = self._root.surroundings.built_model()
        candidates = list(offered if model is None else model.trainable_variables)
        pairs = self._recognize(candidates)
        trained = {index for index, each in enumerate(self.saved.variables) if not each.is_idle}
        finds_all = trained <= set(pairs.values())
        has_final_weights = self._with_weights and model is not None
        if finds_all or has_final_weights:
            return [candidates[index] for index in sorted(pairs)]
        return []

    def _recognize(self, variables: Sequence[Variable]) -> Pairs:
        if self.saved.fingerprints is None or not self.saved.variables:
            return {}
        looked_at = _look_at(variables, self._root.backend, with_fingerprints=True)
        return plan.recognize(self.saved, looked_at, self._root.surroundings.model() is not None)

    # Applying

    def _apply(self) -> None:
        root, configuration = self._root, self._loader.configuration
        with_weights = self._with_weights
        self._make_linked_state()
        try:
            saved = self.saved.completed()
        except RuntimeError:  # It is damaged.
            self.stop_waiting()
            raise
        links = saved.links()
        with_fingerprints = _needs_fingerprints(root, saved, links)
        present = _present_state(root, links, with_fingerprints)

        load_plan = plan.plan_load(saved, present, with_weights)
        if root.follow_defaults(_needs_former_defaults(root, saved, load_plan)):
            present = _present_state(root, links, with_fingerprints)
            load_plan = plan.plan_load(saved, present, with_weights)
        restorable = configuration.restorable(saved, with_weights)
        _carry_out(load_plan, restorable, root, set_by_user=self.stop_waiting())
        self.is_applied = True

        if load_plan.restores_arguments:
            configuration.continue_run(saved)
        if with_weights:  # Copies that another rate has carried far off would pull the weights on.
            for stepper in configuration.with_another_rate(saved):
                outside_changes.restart_rule(stepper)
        _mark_weights(root, saved, load_plan)
        for stepper in rule_steppers(root) if root.backend.is_eager() else ():
            stepper.count_at_load = stepper.present_count()
            stepper.state.note_phases()

        has_unmade_variables = len(self.saved.links()) < len(self.saved.variables)
        if self.saved.is_checkpoint and has_unmade_variables:
            root.waiting_load = self
        message = plan.warning_for(load_plan, saved, present)
        if message:
            warnings.warn(message, stacklevel=2)

    def _apply_to_newcomers(self, newcomers: Sequence[Variable]) -> None:
        root = self._root
        keys = set(map(root.backend.key, newcomers))
        links = self.saved.links()
        links = {index: each for index, each in links.items() if root.backend.key(each) in keys}
        if links:
            saved = self.saved.completed()
            present = _present_state(root, links, with_fingerprints=False)
            _restore_slots(plan.linked_matches(saved, present), saved, root)

    def _make_linked_state(self) -> None:
        """A checkpoint or a copy may know of variables that the first step leaves out."""
        root = self._root
        linked = [each for each in self.saved.links().values() if not root.state.has(each)]
        if self.saved.is_checkpoint:
            linked = self._trainable_among(linked)
        if not linked or self.saved.is_foreign_to(root.kinds()):
            return
        root.make_state(root.state.unretired_variables() + linked)
        model = root.surroundings.model()
        if model is not None:
            surroundings.attach_model(root, model)
            if self._loader.trains_whole_model:
                surroundings.retire_frozen(root, model)

    def _trainable_among(self, variables: Sequence[Variable]) -> list[Variable]:
        key = self._root.backend.key
        in_model = set(map(key, self._loader.model_variables()))
        if in_model:
            return [variable for variable in variables if key(variable) in in_model]
        return [variable for variable in variables if variable.trainable]


def _needs_former_defaults(root: Stepper, saved: SavedState, load_plan: LoadPlan) -> bool:
    """They are only for a run that goes on. Format 1 shows them by the slots of its tokens."""
    if not load_plan.restores_step_count or not saved.variables:
        return False
    if saved.has_former_defaults is not None:
        return saved.has_former_defaults
    matched = {match.present for match in load_plan.matches}
    unmatched = [each for i, each in enumerate(root.state.variables()) if i not in matched]
    paths = root.surroundings.paths(unmatched, selectors=(), reads_model=bool(unmatched))
    lacks_tokens_slots = any(path.anatomy.is_learned_input for path in paths)
    return root.surroundings.has_former_defaults or lacks_tokens_slots


def _mark_weights(root: Stepper, saved: SavedState, load_plan: LoadPlan) -> None:
    """The loaded copies belong to the weights that were saved, which may be still to come."""
    prints = saved.fingerprints
    keys = list(root.state.indices())
    to_come = {keys[at]: prints[of] for at, of in load_plan.matches if prints is not None}
    outside_changes.watch(root)
    outside_changes.mark(root, also=to_come)


# Describing the live tree as plain data, for the plan


class _Inventory(NamedTuple):
    """All state of a tree, sorted by what a load does with it.

    Attributes:
        scalars: The counts and the arguments.
        shared: The other state that is common to all variables.
        owned: The state of each of `Store.variables`, in their order.
    """

    scalars: _ByKey
    shared: _ByKey
    owned: list[_ByKey]


def _inventory_of(root: Stepper) -> _Inventory:
    indices = root.state.indices()
    found = _Inventory(scalars={}, shared={}, owned=[{} for _ in indices])
    for place, listed in root.tree_state():
        if listed.owner is None:
            part = found.scalars if listed.purpose in _SCALAR_PURPOSES else found.shared
        elif root.state.has(listed.owner):
            part = found.owned[indices[root.backend.key(listed.owner)]]
        else:
            continue  # An inner optimizer has also trained variables outside this tree.
        part[ArrayKey.of(place, listed)] = listed
    return found


def _needs_fingerprints(root: Stepper, saved: SavedState, links: Links) -> bool:
    """Taking them reads from every weight, so it is spared where they could decide nothing."""
    if saved.fingerprints is None or saved.is_foreign_to(root.kinds()):
        return False
    linked_with_state = [variable for variable in links.values() if root.state.has(variable)]
    return len(linked_with_state) < len(saved.variables)


def _present_state(root: Stepper, links: Links, with_fingerprints: bool) -> PresentState:
    key = root.backend.key
    inventory = _inventory_of(root)
    with_state = root.state.variables()
    without_state = [each for each in root.known_variables() if not root.state.has(each)]
    looked_at = _look_at([*with_state, *without_state], root.backend, with_fingerprints)

    link_by_key = {key(variable): index for index, variable in links.items()}
    trained = {key(param.variable) for param in root.state.trained()}
    variables = [
        dataclasses.replace(
            looks,
            link=link_by_key.get(key(variable)),
            arrays=_as_present(state),
            is_trained=key(variable) in trained,
        )
        for variable, looks, state in zip(with_state, looked_at, inventory.owned, strict=False)
    ]
    return PresentState(
        root.kinds(),
        variables,
        others=looked_at[len(with_state) :],
        shared=_as_present(inventory.shared),
        knows_model=root.surroundings.model() is not None,
    )


def _look_at(
    variables: Sequence[Variable], backend: Backend, with_fingerprints: bool
) -> list[PresentVariable]:
    """What can be told of the variables from themselves."""
    found = []
    for variable, description in zip(variables, describe_variables(variables), strict=True):
        values = _fingerprint(variable, backend) if with_fingerprints else None
        found.append(PresentVariable(path_of(variable), description, fingerprint=values))
    return found


def _fingerprint(variable: Variable, backend: Backend) -> np.ndarray:
    as_float32 = backend.numpy(fingerprint(backend.readable(variable)))
    return as_float32.astype(ops.dtype(variable))


def _as_present(state: _ByKey) -> list[PresentArray]:
    return [
        PresentArray(key, ops.shape(listed.variable), is_optional=listed.purpose is Purpose.TALLY)
        for key, listed in state.items()
    ]


# Carrying out the plan


def _carry_out(
    load_plan: LoadPlan, saved: SavedState, root: Stepper, set_by_user: Container[ArrayKey]
) -> None:
    """Assigns what the plan restores, and resets the rest. What is in `set_by_user` stays."""
    state = _inventory_of(root)
    _restore_slots(load_plan.matches, saved, root)

    restored = {match.present for match in load_plan.matches}
    fresh = [(key, listed) for key, listed in state.shared.items() if key not in load_plan.shared]
    for index, owned in enumerate(state.owned):
        if index not in restored:
            fresh += owned.items()
    _reset(root, fresh)

    for key in load_plan.shared:
        _assign(root.backend, state.shared[key].variable, saved.arrays[key])
    for key, listed in state.scalars.items():
        is_count = listed.purpose is Purpose.COUNT or listed.name == SCHEDULE_START
        is_wanted = load_plan.restores_step_count if is_count else load_plan.restores_arguments
        if is_wanted and key in saved.arrays and key not in set_by_user:
            _assign(root.backend, listed.variable, saved.arrays[key])


def _restore_slots(matches: Sequence[Match], saved: SavedState, root: Stepper) -> None:
    """Gives each matched variable its slots."""
    owned = _inventory_of(root).owned
    variables = root.state.variables()
    for match in matches:
        variable = variables[match.present]
        state = owned[match.present]
        arrays = _arrays_for(variable, state, saved, match.saved, root)
        for key, listed in state.items():
            if key in arrays:
                _assign(root.backend, listed.variable, arrays[key])
            elif key.name == OWN_COUNT:
                _assign(
                    root.backend, listed.variable, _steps_from_the_start(saved, root, key.place)
                )


def _assign(backend: Backend, variable: Variable, saved: SavedArray) -> None:
    array = np.asarray(saved.read())
    dtype = ops.dtype(variable)
    if "int" in dtype and array.dtype.kind == "f":
        array = np.rint(array)  # Lists get averaged, and the mean of equal counts may fall short.
    backend.set_value(variable, array.astype(dtype))


def _reset(root: Stepper, state: Sequence[tuple[ArrayKey, StateVariable]]) -> None:
    for place, node in enumerate(root.tree()):
        own = [listed for key, listed in state if key.place == place]
        if own:
            node.reset(own)


def _arrays_for(
    variable: Variable, state: _ByKey, saved: SavedState, owner: int, root: Stepper
) -> dict[ArrayKey, SavedArray]:
    """One saved variable's arrays, packed as the present one's are, and keyed without an owner."""
    arrays = {key.owned_by(None): array for key, array in saved.arrays_of(owner).items()}
    slots = [key for key, listed in state.items() if listed.purpose is Purpose.SLOT]
    places_to_repack = {key.place for key in slots if key not in arrays}
    for place, node in enumerate(root.tree()):
        if place in places_to_repack and isinstance(node, Stepper):
            stored = {key.name: array.read() for key, array in arrays.items() if key.place == place}
            unpacked = packing.unpack(packing.from_names(stored), stored)
            repacked = packing.pack(
                node.state.param_of(variable).packings, unpacked, random_key=None
            )
            for name, array in repacked.items():
                arrays[ArrayKey(place, "slot", name)] = SavedArray.of(array)
    return arrays


def _steps_from_the_start(saved: SavedState, root: Stepper, place: int) -> SavedArray:
    """A variable's own count where none was saved, as in a v1 graph: it took part in every step."""
    # A wrapper has no count of its own. That of its inner optimizer is the next in the tree.
    counts = [key for key in saved.arrays_of(None) if key.family == "count" and key.place >= place]
    steps = int(saved.arrays[min(counts)].read()) if counts else 0
    node = list(root.tree())[place]
    delay = delay_of(node.settings.rule) if isinstance(node, Stepper) else 0
    return SavedArray.of(max(steps - delay, 0))
