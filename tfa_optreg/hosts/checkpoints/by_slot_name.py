"""The further part of the legacy and v1 facades, whose slots a native save finds by their names.

A saver calls `_trackable_children`, then `get_slot_names`, then `get_slot` with each name. Users
call the last two as well, but they want slots unpacked, and a saver wants them as they are stored.
So the first call notes that a saver is asking, and the names that it then gets have a class of
their own, by which `get_slot` knows them.
"""

from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from tfa_optreg import hosts, ops
from tfa_optreg.hosts.checkpoints import tracking
from tfa_optreg.hosts.checkpoints.as_one_object import Checkpointed
from tfa_optreg.hosts.runtimes.tensorflow_variables import unwrapped
from tfa_optreg.ops import Array
from tfa_optreg.protocols import Variable
from tfa_optreg.saving.format1 import children as format1_children


class _NameForSaver(str):
    """The name of a stored array, as `get_slot_names` has given it to a saver."""


class _NameForSavedModel(_NameForSaver):
    """The same, where the saver writes a SavedModel."""


class CheckpointedBySlotName(Checkpointed):
    _name: str
    _create_all_weights: Callable[[Iterable[Variable]], None]
    _handle_deferred_dependencies: Callable[[str, Any], None]

    # Saving

    def _shows_slots_to_saver(self) -> bool:
        return bool(vars(self).get("_self_is_native", hosts.in_v1_graph()))

    def _slot_names_for_asker(self) -> list[str]:
        self._internals.loader.apply_waiting_checkpoint()
        state = self._internals.stepper.state
        if not self._shows_slots_to_saver():
            return state.slot_names()
        is_exported = vars(self).get("_self_is_exported")
        if is_exported and not tracking.is_exporting():
            # A SavedModel asks a second time, outside its scope, and then the save is over.
            vars(self).update(_self_is_native=tracking.saves_natively(), _self_is_exported=False)
        name_class = _NameForSavedModel if is_exported else _NameForSaver
        return [name_class(name) for name in state.stored_array_names()]

    def _slot_for_asker(self, variable: Variable, name: str) -> Array:
        self._internals.loader.apply_waiting_load()
        state = self._internals.stepper.state
        if not isinstance(name, _NameForSaver):
            return state.slot(variable, name)
        stored = state.stored_array(variable, name)
        if isinstance(name, _NameForSavedModel) and not self._loads_as_slot(variable, stored):
            return None
        return stored

    def _loads_as_slot(self, variable: Variable, slot: Variable) -> bool:
        """A SavedModel's loader remakes a slot by `add_slot`, in its variable's shape and type."""
        has_same_shape = ops.shape(slot) == ops.shape(variable)
        has_same_type = ops.dtype(slot) == ops.dtype(unwrapped(variable))
        return has_same_shape and has_same_type and hasattr(self, "add_slot")

    def _native_children(self) -> dict[str, Any]:
        stepper = self._internals.stepper
        of_shards, unloadable = set(), set()
        for _, _, slot, owner in stepper.state_variables():
            if owner is None:
                continue
            if hasattr(unwrapped(owner), "_sharded_container"):
                of_shards.add(id(slot))
            elif tracking.is_exporting() and not self._loads_as_slot(owner, slot):
                unloadable.add(id(slot))
        return format1_children.of_old_style(stepper, of_shards, unloadable)

    # Restoring in a v1 graph

    def _restore_in_graph(self) -> None:
        """Gives new variables the values that a restore has left for them."""
        if not hosts.in_v1_graph():
            return
        stepper = self._internals.stepper
        # A wrapper has no count of its own, but Addons saved the inner one's in that place.
        children = self._native_children() | {stepper.host.count_name: stepper.iterations}
        for name, child in children.items():
            self._handle_deferred_dependencies(name, child)
        # Addons also saved arguments that are constants here.
        for argument in stepper.settings.values():
            name = format1_children.argument_name(argument)
            for position in self._deferred_dependencies.pop(name, ()):
                _mark_restored(position, stepper.iterations)
        for inner in stepper.inners:
            if isinstance(inner.optimizer, CheckpointedBySlotName):
                inner.optimizer._restore_in_graph()

    def _create_or_restore_slot_variable(  # type: ignore[override]
        self, slot_variable_position: Any, slot_name: str, variable: Variable, **_: Any
    ) -> Variable | None:
        """A restore calls this for each saved slot, and assigns to the variable that it gives."""
        if not hosts.in_v1_graph():
            self._load_when_restore_ends(slot_variable_position.checkpoint)
            return None
        with tf.name_scope(self._name):
            self._create_all_weights([variable])
        state = self._internals.stepper.state
        if slot_name not in state.stored_array_names():
            raise ValueError(
                f"The checkpoint has a slot {slot_name!r}, "
                f"but this optimizer has {state.stored_array_names()}."
            )
        slot = state.stored_array(variable, slot_name)
        if not ops.shape(slot) and slot_variable_position.value_shape():
            _mark_restored(slot_variable_position, slot)  # Addons' scalar, as a whole variable.
            return None
        return slot


def _mark_restored(position: Any, variable: tf.Variable) -> None:
    """Tells a restore that `variable` has dealt with a value, so that `assert_consumed` passes."""
    variable._maybe_initialize_trackable()
    position.bind_object(variable)
    variable._update_uid = position.restore_uid
