"""A `tf.train.Checkpoint` that holds each variable of the state as an object of its own.

TensorFlow still writes those in a v1 graph and in a SavedModel, under the names given here.
"""

import dataclasses
import functools
from collections.abc import Callable, Container, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from tfa_optreg import ops
from tfa_optreg.parts.paths import path_of
from tfa_optreg.protocols import Optimizer, Variable
from tfa_optreg.saving.identity import Description
from tfa_optreg.saving.manifest import FOREIGN, ArrayKey, Links, SavedArray, SavedState
from tfa_optreg.saving.positional import lists
from tfa_optreg.step.node import Node
from tfa_optreg.step.param import Param
from tfa_optreg.step.settings import RATE
from tfa_optreg.step.state import Purpose
from tfa_optreg.step.stepper import Stepper

# The child of a keras3 or keras2 optimizer that lists its count and slots, oldest first.
LIST_BY_AGE = "_variables"

# Children that Keras's own optimizers have in a checkpoint, and ours never had.
_STOCK_CHILDREN = {"_learning_rate", "_index_dict"}

_UNDESCRIBED = Description(stem="", name_order=0)

Children = dict[str, Variable | Optimizer]


# Writing: the names under which TensorFlow finds the variables


def children_of_new_style(stepper: Stepper) -> Children:
    """Those of a keras3 or keras2 optimizer, apart from `LIST_BY_AGE`."""
    names = {Purpose.COUNT: "_iterations", Purpose.RATE: "_rate_variable"}
    children: Children = {}
    for index, listed in enumerate(stepper.state_variables()):
        if listed.purpose is not Purpose.SLOT:
            children[names.get(listed.purpose, f"_extra_{index}")] = listed.variable
    return children | _inner_optimizers(stepper)


def list_by_age(stepper: Stepper) -> list[Variable]:
    state = stepper.state_variables()
    slot_ids = {id(listed.variable) for listed in state if listed.purpose is Purpose.SLOT}
    slots = [slot for slot, _ in stepper.state.slots_by_age() if id(slot) in slot_ids]
    return [stepper.iterations, *slots]


def children_of_old_style(
    stepper: Stepper, of_shards: Container[int], unloadable: Container[int]
) -> Children:
    """Those of a legacy or v1 optimizer. Its slots are mostly no children, but found by name.

    Args:
        stepper: The optimizer's.
        of_shards: The ids of the slots of shards, which a checkpoint knows only as a whole.
        unloadable: The ids of those that could not be loaded again as slots.
    """
    children: Children = {}
    for index, listed in enumerate(stepper.state_variables()):
        if listed.purpose is Purpose.COUNT:
            name = stepper.host.count_name
        elif listed.purpose in (Purpose.CHANGE, Purpose.TALLY, Purpose.ADDED):
            name = f"_extra_{index}"
        elif listed.owner is None:
            name = argument_name(listed.name)
        elif id(listed.variable) in of_shards:
            name = _shard_slot_name(listed.owner, listed.name)
        elif id(listed.variable) in unloadable:
            name = f"_extra_{index}"
        else:
            continue
        children[name] = listed.variable
    return children | _inner_optimizers(stepper)


def _inner_optimizers(stepper: Stepper) -> Children:
    optimizers = [inner.optimizer for inner in stepper.inners]
    return dict(zip(_inner_names(stepper), optimizers, strict=True))


def _inner_names(node: Node) -> list[str]:
    """The name of each inner optimizer. Those of wrappers are Addons'."""
    if node.kind == "MultiOptimizer":
        return [f"optimizer_{index}" for index in range(len(node.inners))]
    name = "lh_base_optimizer" if node.kind == "Lookahead" else "awg_optimizer"
    return [name] * len(node.inners)


def argument_name(argument: str) -> str:
    """Checkpoints spell Yogi's `beta1` as `beta_1`."""
    return {"beta1": "beta_1", "beta2": "beta_2"}.get(argument, argument)


def _shard_slot_name(shard: Variable, slot_name: str) -> str:
    return f"{path_of(shard)}/{slot_name}"


# Reading


class SavedSlot(NamedTuple):
    name: str
    owner_number: int  # The number of its variable in the checkpoint.
    array: SavedArray


class SavedObject(Protocol):
    """An object in a checkpoint: a variable if it has a value, and else an optimizer or a list."""

    value: SavedArray | None
    slots: Sequence[SavedSlot]

    def children(self) -> Mapping[str, "SavedObject"]: ...


def read(
    root: Stepper, saved_root: SavedObject, links_for: Callable[[Mapping[int, int]], Links]
) -> SavedState:
    """`links_for` finds the variables that exist by now, by their numbers in the checkpoint."""
    nodes = list(root.tree())
    objects = _objects_for(root, saved_root)
    if len(objects) < len(nodes) or any(map(_is_stock_in_our_place, nodes, objects)):
        return FOREIGN
    numbers = sorted({slot.owner_number for each in objects for slot in each.slots})
    index_of_number = {number: index for index, number in enumerate(numbers)}
    arrays: dict[ArrayKey, SavedArray] = {}
    for place, saved_object in enumerate(objects):
        arrays |= _scalars(nodes, place, saved_object)
        for slot in saved_object.slots:
            key = ArrayKey(place, "slot", slot.name, index_of_number[slot.owner_number])
            arrays[key] = slot.array

    links = functools.partial(links_for, dict(enumerate(numbers)))
    if any(LIST_BY_AGE in each.children() for each in objects):
        arrays = lists.without_zero_rates(arrays)
        read_rest = functools.partial(_read_by_age, root, objects, arrays, links)
        return SavedState(arrays, is_checkpoint=True, read_rest=read_rest)
    variables = [_UNDESCRIBED] * len(numbers)
    saved = SavedState(arrays, variables=variables, links=links, is_checkpoint=True)
    return dataclasses.replace(saved, read_rest=functools.partial(_read_by_slot_name, root, saved))


def _objects_for(node: Node, saved_object: SavedObject) -> list[SavedObject]:
    """The checkpoint's object for each optimizer of the tree, leaving out any that it lacks."""
    objects = [saved_object]
    for inner, name in zip(node.inners, _inner_names(node), strict=True):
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


def _read_by_slot_name(root: Stepper, saved: SavedState) -> SavedState:
    """A legacy or v1 checkpoint, or one of Addons'. It holds slots by their variable and name."""
    links = dict(saved.links())
    awaits_variables = len(links) < len(saved.variables)
    variable_count = len(saved.variables)
    linked = set(map(root.backend.key, links.values()))
    for param in root.state.params():
        if root.backend.key(param.variable) not in linked and _leaves_no_link(saved, param):
            links[variable_count] = param.variable
            variable_count += 1
    return SavedState(
        {**saved.arrays, **_slots_as_needed(root, saved, links)},
        variables=[_UNDESCRIBED] * variable_count,
        awaits_variables=awaits_variables,
        links=lambda: links,
    )


def _leaves_no_link(saved: SavedState, param: Param) -> bool:
    """Whether a variable may have been saved, though no saved slot points to it."""
    has_no_slots = not param.rule_arrays
    if has_no_slots or not saved.variables:
        return True
    prefix = f"{path_of(param.variable)}/"  # A shard's slots are children, named by its path.
    return any(key.name.startswith(prefix) for key in saved.arrays)


def _slots_as_needed(root: Stepper, saved: SavedState, links: Links) -> dict[ArrayKey, SavedArray]:
    """The linked variables' slots, under the keys and in the shapes that they have here."""
    index_by_key = {root.backend.key(variable): index for index, variable in links.items()}
    found = {}
    for place, listed in root.tree_state():
        if listed.owner is None or root.backend.key(listed.owner) not in index_by_key:
            continue
        key = ArrayKey.of(place, listed, index_by_key[root.backend.key(listed.owner)])
        as_shard = ArrayKey(place, "slot", _shard_slot_name(listed.owner, listed.name))
        array = saved.arrays.get(key) or saved.arrays.get(as_shard)
        if array is not None:
            found[key] = array if ops.shape(listed.variable) else _as_scalar(array)
    return found


def _as_scalar(array: SavedArray) -> SavedArray:
    """Addons stores some scalars as a whole variable that is filled with the number."""
    return SavedArray.of(np.max(array.read()))


def _read_by_age(
    root: Stepper,
    objects: Sequence[SavedObject],
    named: Mapping[ArrayKey, SavedArray],
    links: Callable[[], Links],
) -> SavedState:
    """A keras3 or keras2 checkpoint. Each optimizer has a list of its variables, oldest first.

    Args:
        root: The stepper to read it for.
        objects: One for each optimizer of the tree.
        named: The scalars, and the slots of any legacy optimizer inside.
        links: Gives the owners of those slots.
    """
    arrays = _with_present_owners(root, named, links())
    for place, node in enumerate(root.tree()):
        saved_list = objects[place].children().get(LIST_BY_AGE)
        if saved_list is None:
            continue
        listed = [child.value for child in saved_list.children().values() if child.value]
        order = lists.slots_by_age(root, place, node)
        scalar_count = len(listed) - len(order)  # The count, and perhaps the rate.
        expected = [()] * scalar_count + [position.shape for position in order]
        if scalar_count not in (1, 2) or [array.shape for array in listed] != expected:
            return FOREIGN
        for position, array in zip(order, listed[scalar_count:], strict=True):
            arrays[position.key] = array
    return lists.for_present_variables(root, arrays)


def _with_present_owners(
    root: Stepper, named: Mapping[ArrayKey, SavedArray], links: Links
) -> dict[ArrayKey, SavedArray]:
    owners = lists.Owners(root)
    arrays = {}
    for key, array in named.items():
        if key.owner_index is not None and key.owner_index in links:
            key = key.owned_by(owners.index_of(links[key.owner_index]))
        arrays[key] = array
    return arrays
