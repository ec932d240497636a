"""A `tf.train.Checkpoint` that holds each variable of the state as an object of its own."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from tfa_optreg import ops
from tfa_optreg.paths import path_of
from tfa_optreg.saving.format1 import children, positions
from tfa_optreg.saving.identity import Description
from tfa_optreg.saving.inventory import Links
from tfa_optreg.saving.saved import FOREIGN, ArrayKey, SavedArray, SavedState
from tfa_optreg.saving.sources import Checkpoint, CheckpointSource, Source
from tfa_optreg.settings.settings import RATE
from tfa_optreg.state.record import Record
from tfa_optreg.steppers.base import Stepper
from tfa_optreg.steppers.node import Node

_UNDESCRIBED = Description(stem="", name_order=0)

# Children that Keras's own optimizers have in a checkpoint, and ours never had.
_STOCK_CHILDREN = {"_learning_rate", "_index_dict"}


class SavedSlot(NamedTuple):
    name: str
    owner_number: int  # The number of its variable in the checkpoint.
    array: SavedArray


class SavedObject(Protocol):
    """An object in a checkpoint: a variable if it has a value, and else an optimizer or a list."""

    value: SavedArray | None
    slots: Sequence[SavedSlot]

    def children(self) -> Mapping[str, "SavedObject"]: ...


def read(root: Stepper, saved_root: SavedObject, checkpoint: Checkpoint) -> Source:
    nodes = list(root.tree())
    objects = _objects_for(root, saved_root)
    if len(objects) < len(nodes) or any(map(_is_stock_in_our_place, nodes, objects)):
        return Source(FOREIGN)
    numbers = sorted({slot.owner_number for each in objects for slot in each.slots})
    index_of_number = {number: index for index, number in enumerate(numbers)}
    arrays: dict[ArrayKey, SavedArray] = {}
    for place, saved_object in enumerate(objects):
        arrays |= _scalars(nodes, place, saved_object)
        for slot in saved_object.slots:
            arrays[ArrayKey(place, "slot", slot.name, index_of_number[slot.owner_number])] = (
                slot.array
            )

    saved = SavedState(arrays, variables=[_UNDESCRIBED] * len(numbers))
    by_slot_name = _BySlotName(saved, checkpoint, dict(enumerate(numbers)))
    if any(children.LIST_BY_AGE in each.children() for each in objects):
        return _ByAge(objects, by_slot_name)
    return by_slot_name


def _objects_for(node: Node, saved_object: SavedObject) -> list[SavedObject]:
    """The checkpoint's object for each optimizer of the tree, leaving out any that it lacks."""
    objects = [saved_object]
    for inner, name in zip(node.inners, children.inner_names(node), strict=True):
        if name in saved_object.children():
            objects += _objects_for(inner.node, saved_object.children()[name])
    return objects


def _is_stock_in_our_place(node: Node, saved_object: SavedObject) -> bool:
    return isinstance(node, Stepper) and not _STOCK_CHILDREN.isdisjoint(saved_object.children())


def _scalars(
    nodes: Sequence[Node], place: int, saved_object: SavedObject
) -> dict[ArrayKey, SavedArray]:
    """An optimizer's counts, arguments and shared slots."""
    found: dict[ArrayKey, SavedArray] = {}
    for name, child in saved_object.children().items():
        if child.value is None:
            continue
        if nodes[place].has_own_count or "iter" not in name:
            found |= dict.fromkeys(_possible_keys(place, name), child.value)
        elif name == "iter":
            # Addons' wrappers hold their inner optimizer's count. Ours held one that never moved.
            counting = next(n for n in range(place, len(nodes)) if nodes[n].has_own_count)
            found[ArrayKey(counting, "count", "iterations")] = child.value
    return found


def _possible_keys(place: int, child_name: str) -> list[ArrayKey]:
    if child_name in ("iter", "iterations", "_iterations"):
        return [ArrayKey(place, "count", "iterations")]
    if child_name in ("_rate_variable", "_learning_rate"):
        return [ArrayKey(place, "argument", RATE)]
    return [
        ArrayKey(place, "argument", child_name),
        ArrayKey(place, "argument", child_name.replace("beta_", "beta")),
        ArrayKey(place, "slot", child_name),
    ]


class _BySlotName(CheckpointSource):
    """A legacy or v1 checkpoint, or one of Addons'. It holds slots by their variable and name."""

    is_complete = False

    def completed(self, root: Stepper) -> Source:
        links = dict(self.links(root))
        awaits_variables = len(links) < len(self.saved.variables)
        variable_count = len(self.saved.variables)
        linked = set(map(root.runtime.key, links.values()))
        for record in root.state.records():
            if root.runtime.key(record.variable) not in linked and self._leaves_no_link(record):
                links[variable_count] = record.variable
                variable_count += 1
        arrays = {**self.saved.arrays, **self._slots_as_needed(root, links)}
        variables = [_UNDESCRIBED] * variable_count
        saved = SavedState(arrays, variables=variables, awaits_variables=awaits_variables)
        return Source(saved, links=links)

    def _leaves_no_link(self, record: Record) -> bool:
        """Whether a variable may have been saved, though no saved slot points to it."""
        has_no_slots = not record.layout.rule_arrays
        if has_no_slots or not self.saved.variables:
            return True
        prefix = f"{path_of(record.variable)}/"  # A shard's slots are children, named by its path.
        return any(key.name.startswith(prefix) for key in self.saved.arrays)

    def _slots_as_needed(self, root: Stepper, links: Links) -> dict[ArrayKey, SavedArray]:
        """The linked variables' slots, under the keys and in the shapes that they have here."""
        index_by_key = {root.runtime.key(variable): index for index, variable in links.items()}
        found = {}
        for place, listed in root.tree_state():
            if listed.owner is None or root.runtime.key(listed.owner) not in index_by_key:
                continue
            key = ArrayKey.of(place, listed, index_by_key[root.runtime.key(listed.owner)])
            as_shard = ArrayKey(place, "slot", children.shard_slot_name(listed.owner, listed.name))
            array = self.saved.arrays.get(key) or self.saved.arrays.get(as_shard)
            if array is not None:
                found[key] = array if ops.shape(listed.variable) else as_scalar(array)
        return found


def as_scalar(array: SavedArray) -> SavedArray:
    """Addons stores some scalars as a whole variable that is filled with the number."""
    return SavedArray.of(np.max(array.read()))


class _ByAge(Source):
    """A keras3 or keras2 checkpoint. Each optimizer has a list of its variables, oldest first.

    Args:
        objects: One for each optimizer of the tree.
        by_slot_name: Has the scalars, and the slots of any legacy optimizer inside.
    """

    is_checkpoint = True
    is_complete = False

    def __init__(self, objects: Sequence[SavedObject], by_slot_name: Source) -> None:
        super().__init__(SavedState(positions.without_zero_rates(by_slot_name.saved.arrays)))
        self._objects = objects
        self._by_slot_name = by_slot_name

    def completed(self, root: Stepper) -> Source:
        arrays = self._with_present_owners(root)
        for place, node in enumerate(root.tree()):
            saved_list = self._objects[place].children().get(children.LIST_BY_AGE)
            if saved_list is None:
                continue
            listed = [child.value for child in saved_list.children().values() if child.value]
            order = positions.slots_by_age(root, place, node)
            scalar_count = len(listed) - len(order)  # The count, and perhaps the rate.
            expected = [()] * scalar_count + [position.shape for position in order]
            if scalar_count not in (1, 2) or [array.shape for array in listed] != expected:
                return Source(FOREIGN)
            for position, array in zip(order, listed[scalar_count:], strict=True):
                arrays[position.key] = array
        return positions.for_present_variables(root, arrays)

    def _with_present_owners(self, root: Stepper) -> dict[ArrayKey, SavedArray]:
        owners = positions.Owners(root)
        links = self._by_slot_name.links(root)
        arrays = {}
        for key, array in self.saved.arrays.items():
            if key.owner_index is not None and key.owner_index in links:
                key = key.owned_by(owners.index_of(links[key.owner_index]))
            arrays[key] = array
        return arrays
