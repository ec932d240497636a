"""What the legacy and v1 hosts share: slots that checkpoints find by variable and name."""

from typing import Any

import tensorflow as tf
from tensorflow.python.saved_model import save_context

from tfa_optreg import ops
from tfa_optreg.hosts.base import Hosted
from tfa_optreg.hosts.runtime import path_of
from tfa_optreg.hosts.settings import COMMON_OPTIONS
from tfa_optreg.hosts.tensorflow_runtime import TensorFlowRuntime, new_variable, plain


def mark_restored(position: Any, variable: Any) -> None:
    """Tells a checkpoint that `variable` has dealt with one of its values, so that `assert_consumed` passes."""
    variable._maybe_initialize_trackable()
    position.bind_object(variable)
    variable._update_uid = position.restore_uid


class NamedSlots(Hosted):
    _runtime = TensorFlowRuntime()
    _option_names = COMMON_OPTIONS

    _name: str
    _track_trackable: Any
    _handle_deferred_dependencies: Any

    def _name_in_config(self) -> str:
        return self._name

    def _variable_name(self, name: str, owner: Any) -> str:
        raise NotImplementedError

    def _new_variable(self, name: str, initial: Any, shape: tuple[int, ...], dtype: str, owner: Any = None) -> Any:
        variable = new_variable(self._variable_name(name, owner), initial, shape, dtype, is_shared=owner is None)
        if owner is None:
            self._track(name, variable)
        elif hasattr(plain(owner), "_sharded_container") or hasattr(owner, "_sharded_container"):
            self._track(f"{path_of(owner)}/{name}", variable)  # A checkpoint knows the whole, not its shards.
        return variable

    def _track(self, name: str, variable: Any) -> None:
        self._track_trackable(variable, name, overwrite=True)

    def get_slot_names(self) -> list[str]:
        """The names of the slots made so far."""
        return list(dict.fromkeys(name for item in self._ledger.items.values() for name in item.slots))

    def _slot_unless_hidden(self, variable: Any, name: str) -> Any:
        """A slot, but None to a SavedModel if its shape is its own: the loader would give it the variable's."""
        slot = self._slot(variable, name)
        return None if save_context.in_save_context() and ops.shape(slot) != ops.shape(variable) else slot

    def _create_or_restore_slot_variable(
        self, slot_variable_position: Any, slot_name: str, variable: Any, **_: Any
    ) -> Any:
        """Gives a checkpoint the slot to restore, making it first if need be."""
        self._build_for_restore(variable)
        slots = self._ledger.items[self._runtime.key(variable)].slots
        if slot_name not in slots:
            raise ValueError(
                f"The checkpoint has a slot {slot_name!r}, but this {type(self).__name__} has {list(slots)}."
            )
        slot, saved_shape = slots[slot_name], slot_variable_position.value_shape()
        if ops.shape(slot) or not saved_shape:
            return slot
        # Addons stores some scalars as a whole variable filled with that number.
        (saved,) = slot_variable_position.value_tensors().values()
        with self._runtime.creating():
            slot.assign(tf.cast(tf.reduce_max(saved), slot.dtype))
        return mark_restored(slot_variable_position, slot)

    def _build_for_restore(self, variable: Any) -> None:
        with tf.init_scope(), tf.name_scope(self._name):
            self._build([variable])
