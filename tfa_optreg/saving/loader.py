"""`Loader`: takes a source, waits until the variables are known, then plans and applies the load.

There is one way of waiting. The source is kept, and each build offers it the optimizer's variables.
"""

import dataclasses
import warnings
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tfa_optreg.protocols import Variable
from tfa_optreg.saving import applying, formats, inventory, manifest, plan, report
from tfa_optreg.saving.formats import OtherOrder
from tfa_optreg.saving.preview import Preview
from tfa_optreg.saving.saved import Key, SavedArray, SavedState
from tfa_optreg.saving.sources import CopySource, Source
from tfa_optreg.settings.pairing import Pairs
from tfa_optreg.steppers import models
from tfa_optreg.steppers.base import Stepper


@dataclasses.dataclass
class _Waiting:
    """A source that waits for variables.

    Attributes:
        with_weights: Whether the model's weights came from the same file.
        preview: Of its counts and arguments, while the optimizer has no variables at all.
        is_applied: True for a checkpoint that has been loaded, and now waits for more variables.
    """

    source: Source
    with_weights: bool
    preview: Preview | None = None
    is_applied: bool = False


class Loader:
    """Every build of an optimizer goes through its loader.

    Attributes:
        trains_whole_model: Whether the optimizer is known to train just its model's trainable
            variables, so that a load need not wait for a step to learn them.
        other_order: That of the next list, if another package will have saved it.
    """

    def __init__(self, root: Stepper) -> None:
        self.trains_whole_model = False
        self.other_order: OtherOrder | None = None
        self._root = root
        self._waiting: _Waiting | None = None

    # Taking a source

    def load_list(self, arrays: Sequence[SavedArray], with_weights: bool = False) -> None:
        other_order, self.other_order = self.other_order, None
        self._root.build_scalars()
        self.load(formats.read_list(self._root, arrays, other_order), with_weights)

    def load(self, source: Source, with_weights: bool) -> None:
        """`with_weights` says that the model's weights have just come from the same file."""
        root = self._root
        root.build_scalars()
        self._stop_waiting()
        variables = self.model_variables()
        if variables and not self._has_come_before_weights(source, with_weights, variables):
            root.build(variables)
        if not root.state.is_empty() or not self._needs_variables(source):
            self._deliver(source, with_weights)
            return
        if source.as_list:  # Its file may be closed, or its list changed, before the wait ends.
            source = formats.read_list(root, [array.in_memory() for array in source.as_list])
        self._waiting = _Waiting(source, with_weights, Preview(root, source.saved))

    def _needs_variables(self, source: Source) -> bool:
        if source.saved.is_foreign_to(inventory.kinds_of(self._root)):
            return False
        return bool(source.saved.variables) or not source.is_complete

    def _has_come_before_weights(
        self, source: Source, with_weights: bool, variables: Sequence[Variable]
    ) -> bool:
        """A program may call `set_weights` on the optimizer first, and on the model second."""
        if with_weights or not self._root.state.is_empty() or not source.is_complete:
            return False
        return not self._recognize(source.saved, variables)

    def link_to_copies(self, originals: Sequence[Variable], memo: Mapping[int, Variable]) -> None:
        """Says whose the waiting state is. See `CopySource`."""
        if self._waiting is not None and originals:
            self._waiting.source = CopySource(self._waiting.source, originals, memo)

    # Waiting

    def is_waiting(self) -> bool:
        """Whether a load has not been applied yet."""
        return self._waiting is not None and not self._waiting.is_applied

    def build(self, variables: Sequence[Variable]) -> None:
        """Builds the optimizer, and gives it any state that has waited for these variables."""
        root, waiting = self._root, self._waiting
        newcomers = [each for each in variables if not root.state.has(each)] if waiting else []
        root.build(variables)
        if waiting is None or root.state.is_empty():
            return
        with root.runtime.creating():
            if not waiting.is_applied:
                self._deliver(waiting.source, waiting.with_weights)
            elif newcomers:
                self._deliver_to_newcomers(waiting.source, newcomers)

    def settle(self, offered: Sequence[Variable] = ()) -> None:
        """Builds now if a load is waiting and its variables can be told, because state is needed.

        `offered` are the variables that the caller takes the optimizer to train.
        """
        waiting = self._waiting
        if waiting is None or waiting.is_applied:
            return
        linked = list(waiting.source.links(self._root).values())
        self.build(self.model_variables() or linked or self._likely_variables(waiting, offered))

    def settle_checkpoint(self) -> None:
        """`settle`, but not for a list, whose identifying weights may be still to come."""
        if self._waiting is not None and not self._waiting.source.as_list:
            self.settle()

    def _likely_variables(self, waiting: _Waiting, offered: Sequence[Variable]) -> list[Variable]:
        """The saved variables among the model's or the offered, or none if that is not sure yet."""
        if not waiting.source.is_complete:
            return list(offered)
        saved = waiting.source.saved
        model = self._root.surroundings.built_model()
        candidates = list(offered if model is None else model.trainable_variables)
        pairs = self._recognize(saved, candidates)
        trained = {index for index, each in enumerate(saved.variables) if not each.is_idle}
        finds_all = trained <= set(pairs.values())
        has_final_weights = waiting.with_weights and model is not None
        if finds_all or has_final_weights:
            return [candidates[index] for index in sorted(pairs)]
        return []

    def _recognize(self, saved: SavedState, variables: Sequence[Variable]) -> Pairs:
        if saved.fingerprints is None or not saved.variables:
            return {}
        looked_at = inventory.look_at(variables, self._root.runtime, with_fingerprints=True)
        return plan.recognize(saved, looked_at, self._root.surroundings.model() is not None)

    def _stop_waiting(self) -> set[Key]:
        """Gives the counts and arguments that the user has set during the wait."""
        waiting, self._waiting = self._waiting, None
        if waiting is None or waiting.preview is None:
            return set()
        return waiting.preview.take_back()

    def model_variables(self) -> list[Variable]:
        """Those that the optimizer is known to train, before any step has shown them."""
        model = self._root.surroundings.built_model()
        if model is None or not self.trains_whole_model:
            return []
        return list(model.trainable_variables)

    # Delivering

    def _deliver(self, source: Source, with_weights: bool) -> None:
        root = self._root
        self._build_linked(source)
        try:
            complete = source.completed(root)
        except RuntimeError:  # It is damaged.
            self._stop_waiting()
            raise
        saved = complete.saved
        links = complete.links(root)
        with_fingerprints = inventory.needs_fingerprints(root, saved, links)
        present = inventory.present_state(root, links, with_fingerprints)

        load_plan = plan.plan_load(saved, present, with_weights)
        applying.apply(load_plan, saved, root, set_by_user=self._stop_waiting())

        has_unmade_variables = len(source.links(root)) < len(source.saved.variables)
        if has_unmade_variables and not source.as_list:
            self._waiting = _Waiting(source, with_weights, is_applied=True)
        message = report.warning_for(load_plan, saved, present)
        if message:
            warnings.warn(message, stacklevel=2)

    def _deliver_to_newcomers(self, source: Source, newcomers: Sequence[Variable]) -> None:
        root = self._root
        keys = set(map(root.runtime.key, newcomers))
        links = source.links(root)
        links = {index: each for index, each in links.items() if root.runtime.key(each) in keys}
        if links:
            saved = source.completed(root).saved
            present = inventory.present_state(root, links, with_fingerprints=False)
            applying.restore_matches(plan.linked_matches(saved, present), saved, root)

    def _build_linked(self, source: Source) -> None:
        """A checkpoint or a copy may know of variables that the first step leaves out."""
        root = self._root
        linked = [each for each in source.links(root).values() if not root.state.has(each)]
        if not source.as_list:
            linked = self._trainable_among(linked)
        if not linked or source.saved.is_foreign_to(inventory.kinds_of(root)):
            return
        root.build(root.state.unretired_variables() + linked)
        model = root.surroundings.model()
        if model is not None:
            models.attach(root, model)
            if self.trains_whole_model:
                models.retire_frozen(root, model)

    def _trainable_among(self, variables: Sequence[Variable]) -> list[Variable]:
        key = self._root.runtime.key
        in_model = set(map(key, self.model_variables()))
        if in_model:
            return [variable for variable in variables if key(variable) in in_model]
        return [variable for variable in variables if variable.trainable]

    # The state as a whole

    def arrays(self) -> Iterator[np.ndarray]:
        """The state as `load_list` takes it, one array at a time. A waiting list is given back."""
        if self._waiting is not None and self._waiting.source.as_list:
            return (array.read() for array in self._waiting.source.as_list)
        self.settle()
        return map(self._root.runtime.numpy, manifest.write(self._root))

    def reset(self) -> None:
        """Drops any waiting state, and starts the count and all slots afresh."""
        self._waiting = None
        for node in self._root.tree():
            node.reset(node.state_variables())
