"""`Loader`: takes a source, waits until the variables are known, then plans and applies the load.

Whatever a load waits for, its source is kept in one place, and each build looks there:

    load()    applies the source if the optimizer has or can tell its variables. Else it is kept.
    build()   applies a kept source, now that there are variables.
              A checkpoint that links more variables than exist is kept further, and each later
              build restores only the variables that it adds.

Code that needs the state before any build calls `apply_waiting_load`, which guesses the variables
and builds with those.
"""

import dataclasses
import warnings
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tfa_optreg.ops import Array
from tfa_optreg.pairing import Pairs
from tfa_optreg.protocols import Variable
from tfa_optreg.saving import applying, formats, inventory, manifest, plan, report
from tfa_optreg.saving.configuration import Configuration
from tfa_optreg.saving.formats import OtherOrder
from tfa_optreg.saving.preview import Preview
from tfa_optreg.saving.saved import ArrayKey, SavedArray, SavedState
from tfa_optreg.saving.sources import CopySource, Source
from tfa_optreg.step.varying import SCHEDULE_START
from tfa_optreg.steppers import models, outside_changes
from tfa_optreg.steppers.base import Stepper
from tfa_optreg.steppers.rule import rule_steppers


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
    """A facade builds its stepper only through its loader.

    So a load can wait for any step or build, without the caller's knowing.
    """

    def __init__(self, root: Stepper) -> None:
        self._root = root
        self._configuration = Configuration(root)
        self._waiting: _Waiting | None = None
        self._trains_whole_model = False
        self._other_order: OtherOrder | None = None

    def note_model(self, is_all_it_trains: bool) -> None:
        """If the optimizer trains just its model's trainable variables, no load need wait."""
        self._trains_whole_model = is_all_it_trains

    def expect_order(self, other_order: OtherOrder) -> None:
        """Says that another package will have saved the next list."""
        self._other_order = other_order

    # Taking a source

    def read_list(self, arrays: Sequence[SavedArray]) -> Source:
        """Raises if the list's manifest shows damage."""
        other_order, self._other_order = self._other_order, None
        self._root.build_scalars()
        return formats.read_list(self._root, arrays, other_order)

    def load(self, source: Source, with_weights: bool = False) -> None:
        """`with_weights` says that the model's weights have just come from the same file."""
        root = self._root
        root.build_scalars()
        self._stop_waiting()
        if source.saved.has_former_defaults is not None and self._needs_variables(source):
            root.follow_defaults(source.saved.has_former_defaults)
        variables = self.model_variables()
        if variables and not self._has_come_before_weights(source, with_weights, variables):
            root.build(variables)
        if not root.state.is_empty() or not self._needs_variables(source):
            self._deliver(source, with_weights)
            return
        if source.raw_arrays:  # Its file may be closed, or its list changed, before the wait ends.
            source = formats.read_list(root, [array.in_memory() for array in source.raw_arrays])
        preview = Preview(root, self._configuration.restorable(source.saved, with_weights))
        self._waiting = _Waiting(source, with_weights, preview)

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

    def has_unapplied_load(self) -> bool:
        return self._waiting is not None and not self._waiting.is_applied

    def build(self, variables: Sequence[Variable]) -> None:
        """Builds the optimizer, and gives it any state that has waited for these variables."""
        root, waiting = self._root, self._waiting
        newcomers = [each for each in variables if not root.state.has(each)] if waiting else []
        was_empty = root.state.is_empty()
        root.build(variables)
        if was_empty:
            outside_changes.watch(root)
        if waiting is None or root.state.is_empty():
            return
        with root.runtime.creating():
            if not waiting.is_applied:
                self._deliver(waiting.source, waiting.with_weights)
            elif newcomers:
                self._deliver_to_newcomers(waiting.source, newcomers)

    def apply_waiting_load(self, offered: Sequence[Variable] = ()) -> None:
        """Builds now, if a load is waiting and its variables can be guessed.

        `offered` are the variables that the caller takes the optimizer to train.
        """
        waiting = self._waiting
        if waiting is not None and not waiting.is_applied:
            self.build(self._guess_variables(waiting, offered))

    def apply_waiting_checkpoint(self) -> None:
        """For callers that Keras runs at any time. A list waits on, as its weights may follow."""
        if self._waiting is not None and self._waiting.source.is_checkpoint:
            self.apply_waiting_load()

    def _guess_variables(self, waiting: _Waiting, offered: Sequence[Variable]) -> list[Variable]:
        """By the surest evidence that there is. None, if the wait had better go on."""
        in_model = self.model_variables()
        if in_model:
            return in_model
        linked = waiting.source.links(self._root)
        if linked:
            return list(linked.values())
        if not waiting.source.is_complete:  # It has nothing to recognize a variable by.
            return list(offered)
        return self._recognized_variables(waiting, offered)

    def _recognized_variables(
        self, waiting: _Waiting, offered: Sequence[Variable]
    ) -> list[Variable]:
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

    def _stop_waiting(self) -> set[ArrayKey]:
        """Gives the counts and arguments that the user has set during the wait."""
        waiting, self._waiting = self._waiting, None
        if waiting is None or waiting.preview is None:
            return set()
        return waiting.preview.take_back()

    def model_variables(self) -> list[Variable]:
        """Those that the optimizer is known to train, before any step has shown them."""
        model = self._root.surroundings.built_model()
        if model is None or not self._trains_whole_model:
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
        if root.follow_defaults(self._needs_former_defaults(saved, load_plan)):
            present = inventory.present_state(root, links, with_fingerprints)
            load_plan = plan.plan_load(saved, present, with_weights)
        restorable = self._configuration.restorable(saved, with_weights)
        applying.apply(load_plan, restorable, root, set_by_user=self._stop_waiting())
        if load_plan.restores_arguments:
            self._configuration.continue_run(saved)
        if with_weights:  # Copies that another rate has carried far off would pull the weights on.
            for stepper in self._configuration.with_another_rate(saved):
                outside_changes.restart_rule(stepper)
        self._mark_weights(load_plan, saved)
        for stepper in rule_steppers(root) if root.runtime.is_eager() else ():
            stepper.count_at_load = stepper.present_count()

        has_unmade_variables = len(source.links(root)) < len(source.saved.variables)
        if source.is_checkpoint and has_unmade_variables:
            self._waiting = _Waiting(source, with_weights, is_applied=True)
        message = report.warning_for(load_plan, saved, present)
        if message:
            warnings.warn(message, stacklevel=2)

    def _mark_weights(self, load_plan: plan.LoadPlan, saved: SavedState) -> None:
        """The loaded copies belong to the weights that were saved, which may be still to come."""
        root, prints = self._root, saved.fingerprints
        keys = list(root.state.indices())
        to_come = {keys[at]: prints[of] for at, of in load_plan.matches if prints is not None}
        outside_changes.watch(root)
        outside_changes.mark(root, also=to_come)

    def _needs_former_defaults(self, saved: SavedState, load_plan: plan.LoadPlan) -> bool:
        """They are only for a run that goes on. Format 1 shows them by the slots of its tokens."""
        if not load_plan.restores_step_count or not saved.variables:
            return False
        if saved.has_former_defaults is not None:
            return saved.has_former_defaults
        root = self._root
        matched = {match.present for match in load_plan.matches}
        unmatched = [each for i, each in enumerate(root.state.variables()) if i not in matched]
        paths = root.surroundings.paths(unmatched, selectors=(), reads_model=bool(unmatched))
        lacks_tokens_slots = any(path.anatomy.is_learned_input for path in paths)
        return root.surroundings.has_former_defaults or lacks_tokens_slots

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
        if source.is_checkpoint:
            linked = self._trainable_among(linked)
        if not linked or source.saved.is_foreign_to(inventory.kinds_of(root)):
            return
        root.build(root.state.unretired_variables() + linked)
        model = root.surroundings.model()
        if model is not None:
            models.attach(root, model)
            if self._trains_whole_model:
                models.retire_frozen(root, model)

    def _trainable_among(self, variables: Sequence[Variable]) -> list[Variable]:
        key = self._root.runtime.key
        in_model = set(map(key, self.model_variables()))
        if in_model:
            return [variable for variable in variables if key(variable) in in_model]
        return [variable for variable in variables if variable.trainable]

    # The state as a whole

    def arrays(self) -> Iterator[np.ndarray]:
        """The state as `read_list` takes it, one array at a time. A waiting list is given back."""
        if self._waiting is not None and self._waiting.source.raw_arrays:
            return (array.read() for array in self._waiting.source.raw_arrays)
        self.apply_waiting_load()
        return map(self._root.runtime.numpy, self.tensors())

    def tensors(self, every_argument: bool = False) -> Iterator[Array]:
        """The present state in its saved form. See `manifest.listed_state`."""
        return manifest.write(self._root, self._configuration, every_argument)

    def reset(self) -> None:
        """Drops any waiting state, and starts the count and all slots afresh."""
        self._waiting = None
        for node in self._root.tree():
            node.reset(node.state_variables())
        for stepper in self._root.steppers():
            stepper.arguments.steer(SCHEDULE_START, 0.0)
