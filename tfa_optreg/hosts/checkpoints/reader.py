"""Reads an optimizer's part of a checkpoint, once a restore has bound all other objects."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from tfa_optreg.hosts.checkpoints.tracking import LINKS, STATE_CHILD
from tfa_optreg.protocols import Variable, is_variable
from tfa_optreg.saving import manifest
from tfa_optreg.saving.format1 import checkpoints as format1_checkpoints
from tfa_optreg.saving.format1.checkpoints import SavedSlot
from tfa_optreg.saving.format1.children import LIST_BY_AGE
from tfa_optreg.saving.saved import SavedArray
from tfa_optreg.saving.sources import CheckpointSource, Source
from tfa_optreg.steppers.base import Stepper

# TensorFlow's private record of one restore. It numbers the checkpoint's objects.
Restore: TypeAlias = Any


class Reader:
    """What the loader sees of a checkpoint.

    Args:
        restore: The one in progress.
        consumer: Any trackable object of ours. It is named as having taken what is read here.
    """

    def __init__(self, restore: Restore, consumer: Any) -> None:
        self._restore = restore
        self._consumer = consumer
        self._nodes = restore.object_graph_proto.nodes
        self._file = tf.train.load_checkpoint(restore.save_path_string)

    def source(self, root: Stepper, number: int) -> Source:
        """The state of the optimizer that has this number in the checkpoint."""
        state_number = self.child_numbers(number).get(STATE_CHILD)
        if state_number is None:
            return format1_checkpoints.read(root, _SavedObject(self, number), self)
        self.consume(state_number)
        node = self._nodes[state_number]
        arrays = {part.name: self._array(part.checkpoint_key) for part in node.attributes}
        linked_indices = arrays.pop(LINKS).read().tolist()
        linked_numbers = [link.original_variable_node_id for link in node.slot_variables]
        saved = manifest.read([arrays[name] for name in sorted(arrays, key=int)])
        numbers = dict(zip(linked_indices, linked_numbers, strict=True))
        return CheckpointSource(saved, self, numbers)

    def variable(self, number: int) -> Variable | None:
        """See `sources.Checkpoint`."""
        found = self._restore.object_by_proto_id.get(number)
        is_sharded = hasattr(found, "variables")
        return found if is_variable(found) and not is_sharded else None

    def consume(self, number: int) -> None:
        """Marks an object as restored, so that `assert_consumed` passes."""
        self._consumer._maybe_initialize_trackable()
        self._consumer._update_uid = self._restore.restore_uid
        self._restore.matched_proto_ids.add(number)
        self._restore.object_by_proto_id.setdefault(number, self._consumer)

    def child_numbers(self, number: int) -> dict[str, int]:
        return {child.local_name: child.node_id for child in self._nodes[number].children}

    def take_value(self, number: int) -> SavedArray | None:
        """A variable's value, which then counts as restored. None for any other object."""
        attributes = self._nodes[number].attributes
        if not attributes:
            return None
        self.consume(number)
        return self._array(attributes[0].checkpoint_key)

    def take_slots(self, number: int) -> list[SavedSlot]:
        slots = []
        for slot in self._nodes[number].slot_variables:
            value = self.take_value(slot.slot_variable_node_id)
            if value is not None:
                slots.append(SavedSlot(slot.slot_name, slot.original_variable_node_id, value))
        return slots

    def _array(self, key: str) -> SavedArray:
        shape = tuple(self._restore.shape_map[key])
        return SavedArray(shape, functools.partial(self._file.get_tensor, key))


class _SavedObject:
    """See `format1.checkpoints.SavedObject`. Whatever is made here counts as restored."""

    def __init__(self, reader: Reader, number: int) -> None:
        self.value = reader.take_value(number)
        self.slots: Sequence[SavedSlot] = reader.take_slots(number)
        self._reader = reader
        self._child_numbers = reader.child_numbers(number)
        if LIST_BY_AGE in self._child_numbers:
            # It is read only when the variables are known, but `assert_consumed` may come first.
            self.children()[LIST_BY_AGE].children()

    def children(self) -> Mapping[str, "_SavedObject"]:
        return self._children

    @functools.cached_property
    def _children(self) -> dict[str, "_SavedObject"]:
        numbers = self._child_numbers.items()
        return {name: _SavedObject(self._reader, number) for name, number in numbers}
