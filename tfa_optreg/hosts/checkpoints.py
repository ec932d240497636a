"""`tf.train.Checkpoint` and SavedModel.

In eager code an optimizer is one object that holds a list with a manifest, and it reads any format itself once a
restore has bound the variables. In a v1 graph and a SavedModel, TensorFlow finds and restores each variable, in
format 1's places.
"""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfa_optreg import hosts, ops
from tfa_optreg.core import format1, saved
from tfa_optreg.core.node import Role
from tfa_optreg.core.runtime import path_of
from tfa_optreg.core.saved import Value
from tfa_optreg.hosts import private
from tfa_optreg.hosts.facade import Parts
from tfa_optreg.hosts.tensorflow_runtime import plain

Trackable = private.find(tf, "__internal__.tracking.Trackable")

_STATE = "tfa_optreg_state"
# What the base classes track, and what this module saves in other ways.
_BASE_CHILDREN = {
    "_variables",
    "_iterations",
    "iterations",
    "_trainable_variables",
    "_trainable_variables_indices",
}
_BASE_CHILDREN |= {"_hooks", "_sharded_variable_builders"}


def _is_exporting() -> bool:
    """Whether a SavedModel is being written."""
    return bool(private.find(tf, "python.saved_model.save_context.in_save_context")())


def _is_native() -> bool:
    return hosts.in_v1_graph() or _is_exporting()


def _require_protocol() -> None:
    """Raises unless checkpoints still speak to objects by the names that this module answers to."""
    probe = Trackable()
    private.require(tf, probe, "_trackable_children", "_lookup_dependency", "_serialize_to_tensors")
    private.require(tf, probe, "_maybe_initialize_trackable", "_handle_deferred_dependencies")
    probe._maybe_initialize_trackable()
    private.require(
        tf, probe, "_deferred_dependencies", "_self_unconditional_dependency_names", "_update_uid"
    )


@functools.cache
def _report_broken_protocol() -> None:
    """A checkpoint that has other names for these never calls us, and would leave the state out without a word."""
    try:
        _require_protocol()
    except private.MissingName as problem:
        private.report(problem)


class _Writer(Trackable):  # type: ignore[misc, valid-type]
    """The list of `get_weights` as one object. An empty slot for each variable makes the checkpoint link the two."""

    def __init__(self, parts: Parts) -> None:
        self._parts, self._linked = parts, []  # type: ignore[var-annotated]
        self.frozen: dict[str, Any] | None = None

    def get_slot_names(self) -> list[str]:
        self._parts.loader.hurry_if_located()
        self._linked.clear()
        self._places = {key: place for place, key in enumerate(self._parts.stepper.state.items)}
        return ["link"]

    def get_slot(self, variable: Any, _: str) -> Any:
        place = (
            self._places.get(self._parts.stepper.runtime.key(variable))
            if hasattr(variable, "assign")
            else None
        )
        if place is None:
            return None
        self._linked.append(place)
        return Trackable()

    def _tensors(self) -> dict[str, Any]:
        waiting = self._parts.loader.waiting
        arrays = (
            self._parts.loader.arrays()
            if waiting
            else saved.snapshot(self._parts.stepper, every_argument=True)
        )
        return {str(index): tf.convert_to_tensor(array) for index, array in enumerate(arrays)}

    def _serialize_to_tensors(self) -> dict[str, Any]:
        return (self.frozen or self._tensors()) | {"links": tf.constant(self._linked, "int64")}

    def _restore_from_tensors(self, _: Any) -> None:
        """Never called, because no restore is shown this object."""

    def _copy_trackable_to_cpu(self, object_map: dict[Any, Any]) -> None:
        """For checkpoints that are written while training goes on."""
        copy = object_map.setdefault(self, _Writer(self._parts))
        with tf.device("CPU"):
            copy.frozen = {name: tf.identity(tensor) for name, tensor in self._tensors().items()}
        copy._linked = self._linked


class _Arrivals(dict[str, list[Any]]):
    """A restore leaves each child that it finds no object for in this dict, and so shows us the checkpoint."""

    def __init__(self, notify: Callable[[Any], None]) -> None:
        self._notify = notify

    def setdefault(self, name: str, default: Any = None) -> Any:
        notify = self._notify

        class Positions(list[Any]):
            def append(self, position: Any) -> None:
                super().append(position)
                notify(position.checkpoint)

        return super().setdefault(name, Positions())


def _value(checkpoint: Any, reader: Any, key: str) -> Value:
    return Value(tuple(checkpoint.shape_map[key]), functools.partial(reader.get_tensor, key))


class _Reader:
    """One optimizer's part of a checkpoint that has just been restored."""

    def __init__(self, checkpoint: Any, writer: _Writer) -> None:
        self._writer = writer
        self._checkpoint, self._nodes = checkpoint, checkpoint.object_graph_proto.nodes
        self._file = tf.train.load_checkpoint(checkpoint.save_path_string)

    def locate(self, number: int) -> Any:
        found = self._checkpoint.object_by_proto_id.get(number)
        return found if hasattr(found, "assign") and not hasattr(found, "variables") else None

    def consume(self, number: int) -> None:
        """Lets `assert_consumed` pass."""
        by = self._writer
        by._maybe_initialize_trackable()
        by._update_uid = self._checkpoint.restore_uid
        self._checkpoint.matched_proto_ids.add(number)
        self._checkpoint.object_by_proto_id.setdefault(number, by)

    def object(self, number: int) -> format1.Object:
        node = self._nodes[number]
        value = None
        if node.attributes:
            self.consume(number)
            value = _value(self._checkpoint, self._file, node.attributes[0].checkpoint_key)
        slots = [
            (slot.slot_name, slot.original_variable_node_id, found)
            for slot in node.slot_variables
            if (found := self.object(slot.slot_variable_node_id).value) is not None
        ]
        children = functools.cache(
            lambda: {child.local_name: self.object(child.node_id) for child in node.children}
        )
        if "_variables" in (child.local_name for child in node.children):
            children()[
                "_variables"
            ].children()  # Consumed now, though it is read when the variables are known.
        return format1.Object(value, children, slots)

    def state(self, parts: Parts, number: int) -> saved.Saved:
        children = {child.local_name: child.node_id for child in self._nodes[number].children}
        if _STATE not in children:
            return format1.from_checkpoint(parts.stepper, self.object(number), self.locate)
        node = self._nodes[children[_STATE]]
        self.consume(children[_STATE])
        found = {
            part.name: _value(self._checkpoint, self._file, part.checkpoint_key)
            for part in node.attributes
        }
        links = dict(zip(found.pop("links").read().tolist(), node.slot_variables, strict=True))
        state = saved.parse([found[name] for name in sorted(found, key=int)])

        def located(_: Any) -> dict[int, Any]:
            variables = {
                place: self.locate(link.original_variable_node_id) for place, link in links.items()
            }
            return {
                place: variable for place, variable in variables.items() if variable is not None
            }

        state.located, state.arrays = located, ()
        return state


class Checkpointed:
    """The part of a facade that TensorFlow's checkpoints call."""

    _parts: Parts
    _is_started: Callable[[], bool]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _report_broken_protocol()

    def __dir__(self) -> list[str]:
        """A checkpoint saves the slots of whatever lists `get_slot_names`."""
        return [
            name
            for name in super().__dir__()
            if name != "get_slot_names" or self._has_native_slots()
        ]

    def _has_native_slots(self) -> bool:
        return False

    def _kept(self, name: str, make: Callable[[], Any]) -> Any:
        return vars(self)[name] if name in vars(self) else vars(self).setdefault(name, make())

    def _subclass_children(self) -> dict[str, Any]:
        self._maybe_initialize_trackable()  # type: ignore[attr-defined]
        tracked = self._self_unconditional_dependency_names  # type: ignore[attr-defined]
        return {name: child for name, child in tracked.items() if name not in _BASE_CHILDREN}

    def _trackable_children(self, save_type: Any = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        _require_protocol()
        # A SavedModel asks for the children once, and for the slots again when it writes their values.
        vars(self).update(_self_is_native=_is_native(), _self_is_exported=_is_exporting())
        own = self._native_children() if _is_native() else {_STATE: self._writer()}
        return self._subclass_children() | own

    def _writer(self) -> _Writer:
        return self._kept("_self_writer", lambda: [_Writer(self._parts)])[0]

    def _native_children(self) -> dict[str, Any]:
        stepper, children = self._parts.stepper, {}
        names = {Role.COUNT: "_iterations", Role.RATE: "_rate_variable"}
        for index, entry in enumerate(stepper.entries()):
            if entry.role is not Role.SLOT:
                children[names.get(entry.role, f"_extra_{index}")] = entry.variable
        slots = {id(entry.variable) for entry in stepper.entries() if entry.role is Role.SLOT}
        listed = [
            stepper.iterations,
            *(slot for _, slot in stepper.state.created if id(slot) in slots),
        ]
        inners = dict(
            zip(format1.edges(stepper), (inner.optimizer for inner in stepper.inners), strict=True)
        )
        return (
            children
            | inners
            | {"_variables": private.find(tf, "__internal__.tracking.wrap")(listed)}
        )

    def _lookup_dependency(self, name: str, cached_dependencies: Any = None) -> Any:
        native = self._native_children() if self._is_started() and hosts.in_v1_graph() else {}
        if name in native:
            return native[name]
        return None if name in _BASE_CHILDREN else super()._lookup_dependency(name)  # type: ignore[misc]

    @property
    def _deferred_dependencies(self) -> dict[str, list[Any]]:
        return self._kept("_self_arrivals", lambda: _Arrivals(self._read_after_restore))

    def _read_after_restore(self, checkpoint: Any) -> None:
        """Once a restore has bound and loaded all else, which is when `restore_saveables` returns."""
        waiting = vars(checkpoint).setdefault("_tfa_optreg_readers", set())
        if id(self) in waiting or (
            hosts.in_v1_graph() and _STATE not in self._deferred_dependencies
        ):
            return
        waiting.add(id(self))
        original = checkpoint.restore_saveables

        def restore_saveables(*args: Any, **kwargs: Any) -> Any:
            checkpoint.restore_saveables = original
            result = original(*args, **kwargs)
            # A LossScaleOptimizer stands in for the optimizer inside it.
            bound = list(checkpoint.object_by_proto_id.items())
            number = next(
                n for n, found in bound if found is self or vars(found).get("_trackable") is self
            )
            reader = _Reader(checkpoint, self._writer())
            reader.consume(-id(self))  # For a checkpoint that holds no value of ours.
            with tf.init_scope():
                self._parts.stepper.make_head()
                self._parts.loader.load(reader.state(self._parts, number), with_weights=False)
            return result

        checkpoint.restore_saveables = restore_saveables

    def _create_or_restore_slot_variable(self, **_: Any) -> None:
        raise ValueError(
            "This checkpoint is from TensorFlow Addons or another legacy optimizer. "
            f"Restore it into tfa_optreg.optimizers.legacy.{type(self).__name__}."
        )


class _StoredName(str):
    """The name of one of a variable's arrays as it is stored, by which TensorFlow will ask for it to save it."""


class _ExportedName(_StoredName):
    """The same for a SavedModel."""


class CheckpointedByName(Checkpointed):
    """For legacy and v1, whose slots TensorFlow finds by variable and name.

    A saver calls `_trackable_children`, then `get_slot_names`, then `get_slot` with each name. Users call the last two
    as well, and want slots unpacked. So the first call notes that a saver is asking, and the names that it gets have
    a class that tells `get_slot` so. A SavedModel repeats the last two calls once it has left its save context.
    """

    _name: str
    _create_all_weights: Callable[[list[Any]], None]
    _handle_deferred_dependencies: Any

    def _has_native_slots(self) -> bool:
        return bool(vars(self).get("_self_is_native", hosts.in_v1_graph()))

    def _loads_as_slot(self, variable: Any, slot: Any) -> bool:
        """A SavedModel's loader calls `add_slot` for a variable's shape and type. Any other is saved as a child."""
        is_alike = (ops.shape(slot), ops.dtype(slot)) == (
            ops.shape(variable),
            ops.dtype(plain(variable)),
        )
        return is_alike and hasattr(self, "add_slot")

    def _answer_saver_with_names(self) -> list[str]:
        is_exported = vars(self).get("_self_is_exported")
        if is_exported and not _is_exporting():  # The repeated call, after which the save is over.
            vars(self).update(_self_is_native=_is_native(), _self_is_exported=False)
        names = self._parts.stepper.state.slot_names(as_stored=True)
        return list(map(_ExportedName if is_exported else _StoredName, names))

    def _slot_of(self, variable: Any, name: str) -> Any:
        self._parts.loader.hurry()
        slot = self._parts.stepper.state.slot(
            variable, name, as_stored=isinstance(name, _StoredName)
        )
        return (
            None
            if isinstance(name, _ExportedName) and not self._loads_as_slot(variable, slot)
            else slot
        )

    def _names_of_slots(self) -> list[str]:
        self._parts.loader.hurry_if_located()
        return (
            self._answer_saver_with_names()
            if self._has_native_slots()
            else self._parts.stepper.state.slot_names()
        )

    def _native_children(self) -> dict[str, Any]:
        stepper, children = self._parts.stepper, {}
        for index, entry in enumerate(stepper.entries()):
            if entry.role is Role.COUNT:
                children[stepper.platform.count_name] = entry.variable
            elif entry.role in (Role.CHANGE, Role.TALLY, Role.ADDED):
                children[f"_extra_{index}"] = entry.variable
            elif entry.owner is None:
                children[_hyper_name(entry.name)] = entry.variable
            elif hasattr(
                plain(entry.owner), "_sharded_container"
            ):  # A checkpoint knows the whole, not its shards.
                children[f"{path_of(entry.owner)}/{entry.name}"] = entry.variable
            elif _is_exporting() and not self._loads_as_slot(entry.owner, entry.variable):
                children[f"_extra_{index}"] = entry.variable
        return children | dict(
            zip(format1.edges(stepper), (inner.optimizer for inner in stepper.inners), strict=True)
        )

    def _restore_in_graph(self) -> None:
        """Gives new variables the values that a restore has left for them, also where Addons keeps them elsewhere."""
        if not hosts.in_v1_graph():
            return
        stepper = self._parts.stepper
        for name, child in (
            self._native_children() | {stepper.platform.count_name: stepper.iterations}
        ).items():
            self._handle_deferred_dependencies(name, child)
        for name in map(_hyper_name, stepper.settings.values()):
            for position in self._deferred_dependencies.pop(
                name, ()
            ):  # Addons saved arguments that are constants here.
                _mark_restored(position, stepper.iterations)
        for inner in stepper.inners:
            getattr(inner.optimizer, "_restore_in_graph", list)()

    def _create_or_restore_slot_variable(  # type: ignore[override]
        self, slot_variable_position: Any, slot_name: str, variable: Any, **_: Any
    ) -> Any:
        if not hosts.in_v1_graph():
            return self._read_after_restore(slot_variable_position.checkpoint)
        with tf.name_scope(self._name):
            self._create_all_weights([variable])
        state = self._parts.stepper.state
        if slot_name not in state.slot_names(True):
            raise ValueError(
                f"The checkpoint has a slot {slot_name!r}, but this optimizer has {state.slot_names(True)}."
            )
        slot = state.slot(variable, slot_name, as_stored=True)
        if ops.shape(slot) or not slot_variable_position.value_shape():
            return slot
        return _mark_restored(
            slot_variable_position, slot
        )  # One of Addons' scalars in a whole variable.


def _hyper_name(argument: str) -> str:
    """Checkpoints spell `beta1` as `beta_1`."""
    return {"beta1": "beta_1", "beta2": "beta_2"}.get(argument, argument)


def _mark_restored(position: Any, variable: Any) -> None:
    """Tells a checkpoint that `variable` has dealt with one of its values, so that `assert_consumed` passes."""
    variable._maybe_initialize_trackable()
    position.bind_object(variable)
    variable._update_uid = position.restore_uid
