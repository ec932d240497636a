"""The object that stands for an optimizer's whole state in an eager checkpoint."""

from collections.abc import Hashable
from typing import Any

import tensorflow as tf

from tfa_optreg.hosts.checkpoints.tracking import LINKS, Trackable
from tfa_optreg.hosts.internals import Internals
from tfa_optreg.protocols import is_variable


class Writer(Trackable):
    """Holds the list of `get_weights`.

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
        self._internals.loader.apply_waiting_checkpoint()
        self._linked.clear()
        self._indices = self._internals.stepper.state.indices()
        return ["link"]

    def get_slot(self, saved_object: Any, _: str) -> Any:
        if not is_variable(saved_object):
            return None
        index = self._indices.get(self._internals.stepper.runtime.key(saved_object))
        if index is None:
            return None
        self._linked.append(index)
        return Trackable()

    def _serialize_to_tensors(self) -> dict[str, tf.Tensor]:
        tensors = self._frozen_tensors or self._tensors()
        return tensors | {LINKS: tf.constant(self._linked, "int64")}

    def _restore_from_tensors(self, _: dict[str, tf.Tensor]) -> None:
        """Never called, because no restore is shown this object."""

    def _copy_trackable_to_cpu(self, object_map: dict[Any, Any]) -> None:
        """For checkpoints that are written while training goes on."""
        copy = object_map.setdefault(self, Writer(self._internals))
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
