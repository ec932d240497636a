"""`tf.train.Checkpoint` and SavedModel.

In eager code an optimizer is saved as one object that holds its list, and it reads any format
itself once a restore has bound the variables. In a v1 graph and a SavedModel, TensorFlow finds,
saves and restores each variable by itself. That is called saving natively here.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from tfa_optreg import backends, ops, private
from tfa_optreg.backends.tensorflow.variables import unwrapped
from tfa_optreg.hosts.facade import Internals, Ours, loaded_stepper_of
from tfa_optreg.ops import Array
from tfa_optreg.protocols import Variable, is_variable
from tfa_optreg.saving import manifest
from tfa_optreg.saving.manifest import Links, SavedArray, SavedState
from tfa_optreg.saving.positional import checkpoints as positional
from tfa_optreg.saving.positional.checkpoints import LIST_BY_AGE, SavedSlot
from tfa_optreg.step.stepper import Stepper

_Trackable: Any = private.find(tf, "__internal__.tracking.Trackable")

# TensorFlow's private record of one restore. It numbers the checkpoint's objects.
_Restore: TypeAlias = Any

# The name of the one child that holds our state in an eager checkpoint.
_STATE_CHILD = "tfa_optreg_state"

# That child's array that says, for each of its link slots, which saved variable it stands for.
_LINKS = "links"

# What the APIs' base classes and our facades track, and what is saved in other ways or not at all.
_UNSAVED_CHILDREN = {
    "_variables",
    "_iterations",
    "iterations",
    "_trainable_variables",
    "_trainable_variables_indices",
    "_hooks",
    "_sharded_variable_builders",
}


# What a checkpoint calls on every facade


class Checkpointed(Ours):
    """Its own attributes begin with "_self_", which keeps TensorFlow from tracking them."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _report_broken_protocol()

    # Saving

    def __dir__(self) -> list[str]:
        """A checkpoint saves the slots of any object that lists `get_slot_names`."""
        names = list(super().__dir__())
        if self._shows_slots_to_saver():
            return names
        return [name for name in names if name != "get_slot_names"]

    def _shows_slots_to_saver(self) -> bool:
        return False

    def _trackable_children(self, save_type: Any = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        _require_protocol()
        is_native = _saves_natively()
        # Noted for later calls: a SavedModel asks for the slots again after it has left its scope.
        vars(self).update(_self_is_native=is_native, _self_is_exported=_is_exporting())
        own = self._native_children() if is_native else {_STATE_CHILD: self._writer()}
        return self._children_of_subclass() | own

    def _children_of_subclass(self) -> dict[str, Any]:
        trackable: Any = self
        trackable._maybe_initialize_trackable()
        tracked = trackable._self_unconditional_dependency_names
        return {name: child for name, child in tracked.items() if name not in _UNSAVED_CHILDREN}

    def _native_children(self) -> dict[str, Any]:
        stepper = self._internals.stepper
        as_trackable = private.find(tf, "__internal__.tracking.wrap")
        by_age = as_trackable(positional.list_by_age(stepper))
        return positional.children_of_new_style(stepper) | {LIST_BY_AGE: by_age}

    def _writer(self) -> "_Writer":
        if "_self_writer" not in vars(self):
            # In a list, where Keras's own walk over attributes does not take it for a child.
            vars(self)["_self_writer"] = [_Writer(self._internals)]
        return vars(self)["_self_writer"][0]

    # Restoring

    def _lookup_dependency(self, name: str, cached_dependencies: Any = None) -> Any:
        """Outside a v1 graph a restore finds no child here, and so defers each of them."""
        if self._is_started() and backends.in_v1_graph():
            native = self._native_children()
            if name in native:
                return native[name]
        if name in _UNSAVED_CHILDREN:
            return None
        return super()._lookup_dependency(name)  # type: ignore[misc]

    @property
    def _deferred_dependencies(self) -> dict[str, list[Any]]:
        if "_self_deferred" not in vars(self):
            vars(self)["_self_deferred"] = _WatchedDeferrals(self._load_when_restore_ends)
        return vars(self)["_self_deferred"]

    def _load_when_restore_ends(self, restore: _Restore) -> None:
        """A restore has bound and loaded all else when its `restore_saveables` returns."""
        already_waiting = restore.__dict__.setdefault("_tfa_optreg_readers", set())
        is_restored_natively = (
            backends.in_v1_graph() and _STATE_CHILD not in self._deferred_dependencies
        )
        if id(self) in already_waiting or is_restored_natively:
            return
        already_waiting.add(id(self))
        original = restore.restore_saveables

        def restore_saveables(*args: Any, **kwargs: Any) -> Any:
            restore.restore_saveables = original
            result = original(*args, **kwargs)
            self._load_from(restore)
            return result

        restore.restore_saveables = restore_saveables

    def _load_from(self, restore: _Restore) -> None:
        bound = list(restore.object_by_proto_id.items())
        number = next(number for number, found in bound if self._is_bound_as(found))
        reader = _Reader(restore, self._writer())
        # Under a number that no object has, for a checkpoint that holds no value of ours.
        reader.consume(-id(self))
        stepper = self._internals.stepper
        with tf.init_scope():
            stepper.build_scalars()
            self._internals.loader.load(reader.saved_state(stepper, number), with_weights=False)

    def _is_bound_as(self, found: object) -> bool:
        """A legacy LossScaleOptimizer stands in for the optimizer inside it."""
        return found is self or vars(found).get("_trackable") is self

    def _create_or_restore_slot_variable(self, **_: Any) -> Any:
        """A restore calls this for each slot that was saved by its name."""
        raise ValueError(
            "This checkpoint is from TensorFlow Addons or another legacy optimizer. "
            f"Restore it into tfa_optreg.optimizers.legacy.{type(self).__name__}."
        )


class _WatchedDeferrals(dict[str, list[Any]]):
    """A restore leaves here the children that it finds no object for, and so shows itself."""

    def __init__(self, on_deferral: Callable[[_Restore], None]) -> None:
        self._on_deferral = on_deferral

    def setdefault(self, name: str, default: Any = None) -> list[Any]:
        return super().setdefault(name, _WatchedPositions(self._on_deferral))


class _WatchedPositions(list[Any]):
    def __init__(self, on_deferral: Callable[[_Restore], None]) -> None:
        self._on_deferral = on_deferral

    def append(self, position: Any) -> None:
        super().append(position)
        self._on_deferral(position.checkpoint)


def _is_exporting() -> bool:
    """Whether a SavedModel is being written."""
    return bool(private.find(tf, "python.saved_model.save_context.in_save_context")())


def _saves_natively() -> bool:
    return backends.in_v1_graph() or _is_exporting()


def _require_protocol() -> None:
    """Raises unless checkpoints still speak to objects by the names that this file answers to."""
    probe = _Trackable()
    private.require(tf, probe, "_trackable_children", "_lookup_dependency", "_serialize_to_tensors")
    private.require(tf, probe, "_maybe_initialize_trackable", "_handle_deferred_dependencies")
    probe._maybe_initialize_trackable()
    private.require(tf, probe, "_deferred_dependencies", "_update_uid")
    private.require(tf, probe, "_self_unconditional_dependency_names")


@functools.cache
def _report_broken_protocol() -> None:
    """A checkpoint with other names would never call us, and leave the state out without a word."""
    try:
        _require_protocol()
    except private.MissingName as problem:
        private.report(problem)


# Writing and reading in eager code


class _Writer(_Trackable):
    """Stands for an optimizer's whole state, and holds the list of `get_weights`.

    It also poses as a legacy optimizer with one empty slot for each variable. The checkpoint then
    records which of its objects each of the saved variables is.
    """

    def __init__(self, internals: Internals) -> None:
        self._internals = internals
        self._indices: dict[Hashable, int] = {}
        self._linked: list[int] = []
        self._frozen_tensors: dict[str, tf.Tensor] | None = None

    def get_slot_names(self) -> list[str]:
        """A saver calls this first, and then `get_slot` with every object that it saves."""
        self._linked.clear()
        self._indices = self._internals.loader.restored_stepper().state.indices()
        return ["link"]

    def get_slot(self, saved_object: Any, _: str) -> Any:
        if not is_variable(saved_object):
            return None
        index = self._indices.get(self._internals.stepper.backend.key(saved_object))
        if index is None:
            return None
        self._linked.append(index)
        return _Trackable()

    def _serialize_to_tensors(self) -> dict[str, tf.Tensor]:
        tensors = self._frozen_tensors or self._tensors()
        return tensors | {_LINKS: tf.constant(self._linked, "int64")}

    def _restore_from_tensors(self, _: dict[str, tf.Tensor]) -> None:
        """Never called, because no restore is shown this object."""

    def _copy_trackable_to_cpu(self, object_map: dict[Any, Any]) -> None:
        """For checkpoints that are written while training goes on."""
        copy = object_map.setdefault(self, _Writer(self._internals))
        with tf.device("CPU"):
            copy._frozen_tensors = {key: tf.identity(each) for key, each in self._tensors().items()}
        copy._linked = self._linked

    def _tensors(self) -> dict[str, tf.Tensor]:
        loader = self._internals.loader
        if loader.has_unapplied_load():
            arrays = loader.arrays()
        else:
            arrays = loader.tensors(every_argument=True)
        return {str(index): tf.convert_to_tensor(array) for index, array in enumerate(arrays)}


class _Reader:
    """Reads an optimizer's part of a checkpoint, once a restore has bound all other objects.

    Args:
        restore: The one in progress.
        consumer: Any trackable object of ours. It is named as having taken what is read here.
    """

    def __init__(self, restore: _Restore, consumer: Any) -> None:
        self._restore = restore
        self._consumer = consumer
        self._nodes = restore.object_graph_proto.nodes
        self._file = tf.train.load_checkpoint(restore.save_path_string)

    def saved_state(self, root: Stepper, number: int) -> SavedState:
        """The state of the optimizer that has this number in the checkpoint."""
        state_number = self.child_numbers(number).get(_STATE_CHILD)
        if state_number is None:
            return positional.read(root, _SavedObject(self, number), self._links)
        self.consume(state_number)
        node = self._nodes[state_number]
        arrays = {part.name: self._array(part.checkpoint_key) for part in node.attributes}
        linked_indices = arrays.pop(_LINKS).read().tolist()
        linked_numbers = [link.original_variable_node_id for link in node.slot_variables]
        saved = manifest.read([arrays[name] for name in sorted(arrays, key=int)])
        numbers = dict(zip(linked_indices, linked_numbers, strict=True))
        links = functools.partial(self._links, numbers)
        # No save may pass this list on as it is, since the links are not in it.
        return dataclasses.replace(saved, raw_arrays=(), links=links, is_checkpoint=True)

    def _links(self, numbers: Mapping[int, int]) -> Links:
        """`numbers` has each saved variable's number in the checkpoint, by its index."""
        found = {index: self._variable(number) for index, number in numbers.items()}
        return {index: variable for index, variable in found.items() if variable is not None}

    def _variable(self, number: int) -> Variable | None:
        """The one that was restored from the object with this number, or None if none is yet."""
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
    """See `positional.SavedObject`. Whatever is made here counts as restored."""

    def __init__(self, reader: _Reader, number: int) -> None:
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


# The legacy and v1 facades, whose slots a native save finds by their names


class _NameForSaver(str):
    """The name of a stored array, as `get_slot_names` has given it to a saver."""


class _NameForSavedModel(_NameForSaver):
    """The same, where the saver writes a SavedModel."""


class CheckpointedBySlotName(Checkpointed):
    """A saver calls `_trackable_children`, then `get_slot_names`, then `get_slot` with each name.

    Users call the last two as well, but they want slots unpacked, and a saver wants them as they
    are stored. So the first call notes that a saver is asking, and the names that it then gets have
    a class of their own, by which `get_slot` knows them.
    """

    _name: str
    _create_all_weights: Callable[[Iterable[Variable]], None]
    _handle_deferred_dependencies: Callable[[str, Any], None]

    # Saving

    def _shows_slots_to_saver(self) -> bool:
        return bool(vars(self).get("_self_is_native", backends.in_v1_graph()))

    def _slot_names_for_asker(self) -> list[str]:
        state = self._internals.loader.restored_stepper().state
        if not self._shows_slots_to_saver():
            return state.slot_names()
        is_exported = vars(self).get("_self_is_exported")
        if is_exported and not _is_exporting():
            # A SavedModel asks a second time, outside its scope, and then the save is over.
            vars(self).update(_self_is_native=_saves_natively(), _self_is_exported=False)
        name_class = _NameForSavedModel if is_exported else _NameForSaver
        return [name_class(name) for name in state.stored_array_names()]

    def _slot_for_asker(self, variable: Variable, name: str) -> Array:
        state = loaded_stepper_of(self).state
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
            elif _is_exporting() and not self._loads_as_slot(owner, slot):
                unloadable.add(id(slot))
        return positional.children_of_old_style(stepper, of_shards, unloadable)

    # Restoring in a v1 graph

    def _restore_in_graph(self) -> None:
        """Gives new variables the values that a restore has left for them."""
        if not backends.in_v1_graph():
            return
        stepper = self._internals.stepper
        # A wrapper has no count of its own, but Addons saved the inner one's in that place.
        children = self._native_children() | {stepper.host.count_name: stepper.iterations}
        for name, child in children.items():
            self._handle_deferred_dependencies(name, child)
        # Addons also saved arguments that are constants here.
        for argument in stepper.settings.values():
            name = positional.argument_name(argument)
            for position in self._deferred_dependencies.pop(name, ()):
                _mark_restored(position, stepper.iterations)
        for inner in stepper.inners:
            if isinstance(inner.optimizer, CheckpointedBySlotName):
                inner.optimizer._restore_in_graph()

    def _create_or_restore_slot_variable(  # type: ignore[override]
        self, slot_variable_position: Any, slot_name: str, variable: Variable, **_: Any
    ) -> Variable | None:
        """A restore calls this for each saved slot, and assigns to the variable that it gives."""
        if not backends.in_v1_graph():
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
