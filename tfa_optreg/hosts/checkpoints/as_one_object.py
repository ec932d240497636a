"""The part of every facade on TensorFlow that checkpoints call."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfa_optreg import hosts
from tfa_optreg.hosts import private
from tfa_optreg.hosts.checkpoints import tracking
from tfa_optreg.hosts.checkpoints.reader import Reader, Restore
from tfa_optreg.hosts.checkpoints.tracking import STATE_CHILD
from tfa_optreg.hosts.checkpoints.writer import Writer
from tfa_optreg.hosts.internals import Ours
from tfa_optreg.saving.format1 import children as format1_children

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


class Checkpointed(Ours):
    """Its own attributes begin with "_self_", which keeps TensorFlow from tracking them."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        tracking.report_broken_protocol()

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
        tracking.require_protocol()
        is_native = tracking.saves_natively()
        # Noted for later calls: a SavedModel asks for the slots again after it has left its scope.
        vars(self).update(_self_is_native=is_native, _self_is_exported=tracking.is_exporting())
        own = self._native_children() if is_native else {STATE_CHILD: self._writer()}
        return self._children_of_subclass() | own

    def _children_of_subclass(self) -> dict[str, Any]:
        trackable: Any = self
        trackable._maybe_initialize_trackable()
        tracked = trackable._self_unconditional_dependency_names
        return {name: child for name, child in tracked.items() if name not in _UNSAVED_CHILDREN}

    def _native_children(self) -> dict[str, Any]:
        stepper = self._internals.stepper
        as_trackable = private.find(tf, "__internal__.tracking.wrap")
        by_age = as_trackable(format1_children.list_by_age(stepper))
        return format1_children.of_new_style(stepper) | {format1_children.LIST_BY_AGE: by_age}

    def _writer(self) -> Writer:
        if "_self_writer" not in vars(self):
            # In a list, where Keras's own walk over attributes does not take it for a child.
            vars(self)["_self_writer"] = [Writer(self._internals)]
        return vars(self)["_self_writer"][0]

    # Restoring

    def _lookup_dependency(self, name: str, cached_dependencies: Any = None) -> Any:
        """Outside a v1 graph a restore finds no child here, and so defers each of them."""
        if self._is_started() and hosts.in_v1_graph():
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

    def _load_when_restore_ends(self, restore: Restore) -> None:
        """A restore has bound and loaded all else when its `restore_saveables` returns."""
        already_waiting = restore.__dict__.setdefault("_tfa_optreg_readers", set())
        is_restored_natively = (
            hosts.in_v1_graph() and STATE_CHILD not in self._deferred_dependencies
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

    def _load_from(self, restore: Restore) -> None:
        bound = list(restore.object_by_proto_id.items())
        number = next(number for number, found in bound if self._is_bound_as(found))
        reader = Reader(restore, self._writer())
        # Under a number that no object has, for a checkpoint that holds no value of ours.
        reader.consume(-id(self))
        stepper = self._internals.stepper
        with tf.init_scope():
            stepper.build_scalars()
            self._internals.loader.load(reader.source(stepper, number), with_weights=False)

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

    def __init__(self, on_deferral: Callable[[Restore], None]) -> None:
        self._on_deferral = on_deferral

    def setdefault(self, name: str, default: Any = None) -> list[Any]:
        return super().setdefault(name, _WatchedPositions(self._on_deferral))


class _WatchedPositions(list[Any]):
    def __init__(self, on_deferral: Callable[[Restore], None]) -> None:
        self._on_deferral = on_deferral

    def append(self, position: Any) -> None:
        super().append(position)
        self._on_deferral(position.checkpoint)
