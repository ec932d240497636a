"""What happens around `fit` and `train_on_batch`, for a model that holds one of our optimizers.

Each is wrapped once. The wrapper of `fit` puts one callback before the user's, and one after them.
"""

import contextlib
import math
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any, TypeGuard

from tfa_optreg import hosts
from tfa_optreg.hosts import holders, hooks, lora, patches
from tfa_optreg.hosts.base import Host, KerasHost
from tfa_optreg.hosts.facade import (
    Ours,
    loaded_stepper_of,
    stepper_of,
    synced_stepper_of,
)
from tfa_optreg.parts.calls import leaves
from tfa_optreg.protocols import Config, Model, Scope, Value, Variable, Varying
from tfa_optreg.rules.rates import WarmupStableDecay
from tfa_optreg.step import fits, outside_changes, requests, schedules
from tfa_optreg.step.averages import (
    is_at_evaluation_point,
    schedule_free,
    to_evaluation_point,
    to_training_point,
)
from tfa_optreg.step.node import Node
from tfa_optreg.step.options import SKIPPED_STEPS
from tfa_optreg.step.stepper import RuleStepper, Stepper, rule_steppers
from tfa_optreg.training import averages, skips
from tfa_optreg.training.recipes import staleness
from tfa_optreg.training.recipes.fits import FitReader, before_batch

# The first arguments of the two methods, in either Keras.
_FIT_ARGUMENTS = (
    *("x", "y", "batch_size", "epochs", "verbose", "callbacks", "validation_split"),
    *("validation_data", "shuffle", "class_weight", "sample_weight"),
)
_BATCH_ARGUMENTS = ("x", "y", "sample_weight", "class_weight")
_CALLBACKS_POSITION = _FIT_ARGUMENTS.index("callbacks")

# The models with a schedule-free optimizer whose latest training was by `train_on_batch`.
_trained_on_batches: weakref.WeakSet[Model] = weakref.WeakSet()


class JudgesAverages:
    """Marks a callback under which validation sees the averaged weights."""


class GoesFirst:
    """Marks a callback whose work the others should see. The lowest `turn` is the very first."""

    turn = 0


class WatchesBatches(GoesFirst):
    """Marks a callback that must see each batch begin after all the others have."""

    def before_batch(self, batch: int) -> None:
        raise NotImplementedError

    def replaces(self, callback: object) -> bool:
        """Whether it does another one's job, so that `fit` must leave that out."""
        return False

    def after_fit(self) -> None:
        """Unlike `on_train_end`, this comes after an error too."""


def install_patches(host: Host) -> None:
    """Makes the patches that an optimizer of this host needs."""
    if host.backend.name == "tensorflow":
        patches.surround_restoring(_around_restoring)
    if not isinstance(host, KerasHost):
        return
    patches.install(host)
    patches.tell_of_optimizers(_guard)
    watch_fit(host.library)
    patches.wrap_model(host.library, "train_on_batch", _train_on_batch)
    for method in ("evaluate", "predict", "test_on_batch", "predict_on_batch"):
        patches.surround_model(host.library, method, averages.at_evaluation_point)
    for method in ("save", "save_weights", "export"):
        patches.surround_model(host.library, method, _around_saving)
    patches.surround_checkpoint(host.library, _around_checkpoint)
    patches.surround_setting_weights(host.library, _around_setting_weights)


def watch_fit(library: ModuleType) -> None:
    """This cannot wait. In `fit(callbacks=[Rescue()])`, Python finds the method first."""
    patches.wrap_model_in_graphs_too(library, "fit", _fit)


# The two wrappers


def _fit(original: Callable[..., Value], model: Model, /, *args: Value, **kwargs: Value) -> Value:
    named = _by_name(_FIT_ARGUMENTS, args, kwargs)
    given = named.get("callbacks")
    listed = leaves(getattr(given, "callbacks", given))
    has_our_callbacks = any(isinstance(each, GoesFirst | JudgesAverages) for each in listed)
    if not has_our_callbacks and not holders.steppers_of(model):
        with fits.in_progress():  # Its `train_step` may use one of ours that it does not hold.
            return original(model, *args, **kwargs)
    staleness.review(model)
    roots = holders.steppers_of(model)
    is_by_position = len(args) > _CALLBACKS_POSITION
    skips.refuse_mostly_wild_targets(model, roots, named)
    fit = _Fit(model, roots, named)

    with _training(model, roots, fit), fit.running() as callbacks:
        if is_by_position:
            args = (*args[:_CALLBACKS_POSITION], callbacks, *args[_CALLBACKS_POSITION + 1 :])
        elif callbacks is not given:
            kwargs["callbacks"] = callbacks
        return original(model, *args, **kwargs)


def _train_on_batch(
    original: Callable[..., Value], model: Model, /, *args: Value, **kwargs: Value
) -> Value:
    """Does the work of the callbacks of a `fit`, since this method takes none."""
    staleness.review_before_batch(model)
    before_batch(model, _by_name(_BATCH_ARGUMENTS, args, kwargs))
    roots = holders.steppers_of(model)
    with _training(model, roots), contextlib.ExitStack() as scopes:
        for root in roots:
            scopes.enter_context(outside_changes.stepping(root))
            _prepare_for_batch(model, root)
        logs = original(model, *args, **kwargs)
    skip_watch = skips.SkipWatch.of(model, roots)
    if skip_watch is not None:
        skip_watch.count(1)
    skips.tell_after_batch(roots)
    return logs


def _by_name(names: Sequence[str], args: Sequence[Value], kwargs: Config) -> Config:
    return dict(zip(names, args, strict=False)) | kwargs


def _prepare_for_batch(model: Model, root: Stepper) -> None:
    if schedule_free(root):
        _trained_on_batches.add(model)
        if is_at_evaluation_point(root):
            to_training_point(root)
    is_eager = not model.jit_compile and root.backend.name == "torch"
    if not is_eager:  # An eager step looks by itself.
        for stepper in rule_steppers(root):
            stepper.look_at_schedule_if_due()


@contextlib.contextmanager
def _training(model: Model, roots: list[Stepper], fit: "_Fit | None" = None) -> Iterator[None]:
    skips.guard(model, roots)  # It may hold optimizers in ways that no assignment has shown.
    try:
        with fits.in_progress(fit):
            yield
    except Exception:
        if not all(stepper.has_stepped for stepper in holders.steppers_of(model)):
            # A tf.function whose first trace has raised would do nothing at the next try.
            model.train_function = None
        raise


def _guard(model: Model) -> None:
    skips.guard(model, holders.steppers_of(model))


# One fit


class _Fit:
    """One call of `fit`. Its hooks run before and after those of the user's callbacks.

    Args:
        roots: The steppers of our optimizers in the model, if it has any.
        arguments: Those of `fit`, by their names.
    """

    # These four are made once the user's callbacks have begun.
    _step_watch: "_StepWatch"
    _schedule_watch: "_ScheduleWatch"
    _skip_watch: skips.SkipWatch | None
    _skip_tallies: list[skips.SkipTally]

    def __init__(self, model: Model, roots: list[Stepper], arguments: Config) -> None:
        self._model = model
        self._host = hosts.of_model(model)
        given: Any = arguments.get("callbacks")  # None, nested lists or a `CallbackList`.
        self._given = given
        library = self._host.library
        self._is_callback_list = isinstance(given, library.callbacks.CallbackList)
        listed = given.callbacks if self._is_callback_list else given
        self.callbacks = sorted(hooks.nest_of(library).flatten(listed or []), key=_turn_of)

        self.inputs, self.targets = arguments.get("x"), arguments.get("y")
        self._reader = FitReader(model, arguments, self.callbacks)
        self._has_ours = bool(roots)
        self._judges_averages = any(isinstance(each, JudgesAverages) for each in self.callbacks)
        is_skip_watched = skips.SkipWatch.of(model, roots) is not None
        self._watchers = [each for each in self.callbacks if isinstance(each, WatchesBatches)]
        is_schedule_free = any(map(schedule_free, roots))
        self._needs_batch_hook = is_skip_watched or is_schedule_free or bool(self._watchers)

        self._params: dict[str, Any] = {}
        self._counts_before: list[int] = []
        self._state_before: list[Variable] = []
        self._earlier_best: list[Value] = []
        self._steps_in_a_call = 1
        self._uncounted_steps = 0
        self._shows_evaluation_weights = False

    @contextlib.contextmanager
    def running(self) -> Iterator[Any]:
        """Gives the callbacks to pass on. Keras calls no `on_train_end` after an error."""
        if not (self._has_ours or self._judges_averages or self._watchers):
            yield self._given
            return
        try:
            with self._with_our_callbacks() as callbacks:
                yield callbacks
        except KeyboardInterrupt:
            _switch_to_evaluation(self._model)
            raise
        finally:
            self._note_fit(is_in_fit=False)
            for watcher in self._watchers:
                watcher.after_fit()

    @contextlib.contextmanager
    def _with_our_callbacks(self) -> Iterator[Any]:
        first, last = self._our_callbacks()
        replaced = [c for c in self.callbacks if any(w.replaces(c) for w in self._watchers)]
        surrounded = [first, *(c for c in self.callbacks if c not in replaced), last]
        if not self._is_callback_list:
            yield surrounded
            return
        # Keras uses a `CallbackList` as it is, so ours join it for this call.
        given = self._given
        self._set_params(getattr(given, "params", None))
        given.callbacks = surrounded
        batch_hooks = hooks.calling_batch_hooks(given)
        try:
            with batch_hooks if self._needs_batch_hook else contextlib.nullcontext():
                yield given
        finally:
            given.callbacks = [c for c in given.callbacks if c is not first and c is not last]
            given.callbacks += replaced

    def _our_callbacks(self) -> tuple[Any, Any]:
        before: dict[str, Callable[..., None]] = {
            "set_params": self._set_params,
            "on_train_begin": self._before_train_begin,
            "on_epoch_begin": self._before_epoch_begin,
            "on_epoch_end": self._before_epoch_end,
            "on_train_end": self._before_train_end,
        }
        after: dict[str, Callable[..., None]] = {
            "on_train_begin": self._after_train_begin,
            "on_epoch_begin": self._after_epoch_begin,
            "on_epoch_end": self._after_epoch_end,
            "on_train_end": self._after_train_end,
        }
        # A hook at a batch's end would turn off Keras 3's asynchronous dispatch.
        if self._needs_batch_hook:
            after["on_train_batch_begin"] = self._after_batch_begin
        library = self._host.library
        return hooks.new_callback(library, before), hooks.new_callback(library, after)

    # The hooks, in the order in which they run

    def _set_params(self, params: dict[str, Any] | None) -> None:
        self._params = params or {}

    def _before_train_begin(self, logs: Value = None) -> None:
        _trained_on_batches.discard(self._model)
        self._state_before = self._listed_state()
        holders.attach(self._model)
        self._reader.before_training(self._params)
        self._notice_changed_weights(is_between_steps=False)
        self._note_fit(is_in_fit=True)
        self._counts_before = _scheduled_counts(self._model)

    def _after_train_begin(self, logs: Value = None) -> None:
        """One of the user's callbacks may have restored a backup."""
        model = self._model
        if self._has_ours:
            self._prepare_optimizers()
        self._step_watch = _StepWatch(model)
        self._schedule_watch = _ScheduleWatch(model, self._is_restored())
        self._skip_watch = skips.SkipWatch.of(model, holders.steppers_of(model))
        if self._skip_watch is not None:  # Only it needs this, which Keras 2 keeps in a variable.
            self._steps_in_a_call = self._host.steps_per_execution(model)
        for optimizer in _schedule_free_optimizers(model):
            loaded_stepper_of(optimizer, model.trainable_variables)
        _switch_to_training(model)
        self._skip_tallies = skips.SkipTally.all_of(holders.steppers_of(model))
        if list(map(id, self._listed_state())) != list(map(id, self._state_before)):
            model.make_train_function(force=True)  # It fixes the old variables' shardings.
        self._state_before = []

    def _before_epoch_begin(self, epoch: int, logs: Value = None) -> None:
        epochs, batches = self._params.get("epochs"), self._params.get("steps")
        batches_to_come = (epochs - epoch) * batches if epochs and batches else None
        self._schedule_watch.before_epoch(batches_to_come)
        self._reader.before_epoch(epoch)

    def _after_epoch_begin(self, epoch: int, logs: Value = None) -> None:
        self._notice_changed_weights(is_between_steps=True)

    def _after_batch_begin(self, batch: int, logs: Value = None) -> None:
        self._count_steps()
        self._uncounted_steps = self._steps_in_a_call
        if self._shows_evaluation_weights:
            self._shows_evaluation_weights = False
            _switch_to_training(self._model)
        for watcher in self._watchers:
            watcher.before_batch(batch)

    def _before_epoch_end(self, epoch: int, logs: Value = None) -> None:
        self._count_steps()
        for tally in self._skip_tallies:
            tally.after_epoch(epoch)
        self._reader.after_epoch()
        self._notice_changed_weights(is_between_steps=True)
        self.show_evaluation_weights()
        self._earlier_best = [stopper.best_weights for stopper in self._stoppers_on_averages()]

    def _after_epoch_end(self, epoch: int, logs: Value = None) -> None:
        """Where validation has judged the averages, those are the best weights to keep."""
        for stopper, earlier in zip(self._stoppers_on_averages(), self._earlier_best, strict=True):
            if stopper.best_weights is not earlier:
                with averages.averaged_weights(self._model):
                    stopper.best_weights = self._model.get_weights()
        self._schedule_watch.after_epoch()

    def _before_train_end(self, logs: Value = None) -> None:
        self._note_fit(is_in_fit=False)
        _switch_to_evaluation(self._model)
        self._notice_changed_weights(is_between_steps=True)
        # Keras 2 restores the best weights before the end, and averages have overwritten them.
        for stopper in self._stoppers_on_averages():
            if stopper.best_weights is not None:
                self._model.set_weights(stopper.best_weights)

    def _after_train_end(self, logs: Value = None) -> None:
        for tally in self._skip_tallies:
            tally.after_fit()
        self._step_watch.warn_if_no_step()
        self._schedule_watch.after_fit()

    # What they do

    def show_evaluation_weights(self) -> None:
        """Until the next batch. The way back rounds, as in a resumed run, so the two stay equal."""
        _switch_to_evaluation(self._model)
        self._shows_evaluation_weights = True

    def _prepare_optimizers(self) -> None:
        """Makes them ready for the weights that the `fit` begins with, or raises."""
        self._host.sync(self._model)
        lora.revive(self._host, self._model)
        staleness.review(self._model)
        self._reader.review()
        self._note_fit(is_in_fit=True)  # Again, since the recipe may have chosen anew.
        for stepper in holders.steppers_of(self._model):
            requests.check_tree(stepper)  # On JAX, an error in a step loses the model's weights.

    def _listed_state(self) -> list[Variable]:
        """What a stateless step is given. Auto's choices, or a backup's, may change it."""
        is_listed = self._has_ours and self._host.backend.has_stateless_steps
        return list(getattr(self._model.optimizer, "variables", ())) if is_listed else []

    def _is_restored(self) -> bool:
        backup_class = self._host.library.callbacks.BackupAndRestore
        has_backup = any(isinstance(each, backup_class) for each in self.callbacks)
        return has_backup and _scheduled_counts(self._model) != self._counts_before

    def _count_steps(self) -> None:
        """Tells the skip watch of the latest batch."""
        steps, self._uncounted_steps = self._uncounted_steps, 0
        if steps and self._skip_watch is not None:
            self._skip_watch.count(steps)

    def _notice_changed_weights(self, is_between_steps: bool) -> None:
        for root in holders.steppers_of(self._model):
            outside_changes.notice(root, is_between_steps)

    def _note_fit(self, is_in_fit: bool) -> None:
        for stepper in holders.rule_steppers_of(self._model):
            stepper.is_in_fit = is_in_fit

    def _stoppers_on_averages(self) -> list[Any]:
        """The callbacks like `EarlyStopping(restore_best_weights=True)`, if they judge averages."""
        if not self._judges_averages:
            return []
        return [each for each in self.callbacks if getattr(each, "restore_best_weights", False)]


def fit_with(callback: object) -> _Fit | None:
    """The call in progress that was given this callback."""
    calls = [call for call in fits.calls() if isinstance(call, _Fit)]
    return next((call for call in calls if any(c is callback for c in call.callbacks)), None)


def _turn_of(callback: object) -> float:
    return callback.turn if isinstance(callback, GoesFirst) else math.inf


# Saving and loading


@contextlib.contextmanager
def _around_saving(model: Model) -> Iterator[None]:
    """The next `train_on_batch` switches back, here as in a run that resumes from the file."""
    if model in _trained_on_batches:
        _switch_to_evaluation(model)
    yield


@contextlib.contextmanager
def _around_checkpoint(checkpoint: object) -> Iterator[None]:
    """For one that is written in the middle of an epoch."""
    if (fit := fit_with(checkpoint)) is not None:
        fit.show_evaluation_weights()
    yield


def _around_setting_weights(layer: Model) -> Scope:
    # Keras 2 refuses to list the weights of a model that is not built.
    return outside_changes.changing(layer.weights if layer.built else ())


def _around_restoring(checkpoint: object) -> Scope:
    return outside_changes.changing(None)


# The two sets of weights of a schedule-free optimizer


def _switch_to_evaluation(model: Model) -> None:
    for optimizer in _schedule_free_optimizers(model):
        to_evaluation_point(synced_stepper_of(optimizer))


def _switch_to_training(model: Model) -> None:
    for optimizer in _schedule_free_optimizers(model):
        to_training_point(synced_stepper_of(optimizer))


def _schedule_free_optimizers(model: Model) -> list[Ours]:
    optimizers = holders.ours(holders.optimizers_of(model))
    return [optimizer for optimizer in optimizers if schedule_free(stepper_of(optimizer))]


# A schedule that has ended

# A count of batches that was rounded down is no mistake.
_TOLERATED_OVERRUN = 1.25


class _ScheduleWatch:
    """Keeps a `fit` from training at the rate of a schedule that has ended.

    Args:
        is_restored: Whether the `fit` has restored its own backup, and so goes on as it would have.
    """

    def __init__(self, model: Model, is_restored: bool) -> None:
        self._scheduled = _scheduled(model)
        self._is_restored = is_restored
        self._epochs = 0

    def before_epoch(self, batches_to_come: int | None) -> None:
        """At the first, restarts a schedule that has ended, or raises if it may not."""
        if self._epochs or self._is_restored:
            return
        ended = [n for n in self._scheduled if schedules.has_ended(n, schedules.position(n))]
        restartable = [node for node in ended if _may_restart(node)]
        for node in ended:
            if node not in restartable:
                raise _ended_error(node)
        for node in restartable:
            schedules.restart(node, _step_to_restart_at(node, batches_to_come))
            node.warn_once(
                "restart",
                f"{node.kind}'s schedule had ended, so this fit begins it again. For one run in "
                "several calls of fit, give the recipe or the schedule the steps of them all.",
            )

    def after_epoch(self) -> None:
        self._epochs += 1
        for stepper in self._steppers():
            stepper.warn_if_schedule_has_ended(
                int(schedules.position(stepper) / _TOLERATED_OVERRUN)
            )

    def after_fit(self) -> None:
        if self._epochs < 2:  # A loop of the user's may call `fit` for each epoch.
            return
        for stepper in self._steppers():
            taken = schedules.position(stepper)
            warmup_steps = getattr(stepper.given_rate(), "warmup_steps", None) or 0
            if taken < warmup_steps:
                stepper.warn_once(
                    "warming up",
                    f"This fit has ended at step {taken}, inside {stepper.kind}'s warm-up of "
                    f"{warmup_steps}. Give the recipe or the schedule this run's steps: epochs "
                    "times batches.",
                )

    def _steppers(self) -> list[RuleStepper]:
        return [node for node in self._scheduled if isinstance(node, RuleStepper)]


def _scheduled_counts(model: Model) -> list[int]:
    return [int(node.backend.numpy(node.iterations)) for node in _scheduled(model)]


def _scheduled(model: Model) -> list[Node]:
    nodes = [node for root in holders.steppers_of(model) for node in root.tree()]
    trainers = [node for node in nodes if not node.inners and node.backend.is_eager()]
    return list(filter(schedules.has_schedule, trainers))


def _may_restart(node: Node) -> TypeGuard[RuleStepper]:
    """The recipe's schedule may, and one whose end a load has brought. Of others we cannot know."""
    if not isinstance(node, RuleStepper):
        return False
    is_loaded = not node.has_stepped or node.is_at(node.count_at_load)
    return is_loaded or _is_like_the_recipes(node.given_rate())


def _is_like_the_recipes(rate: Varying) -> bool:
    return type(rate).__name__ == WarmupStableDecay.__name__ and rate.final > 0


def _step_to_restart_at(stepper: RuleStepper, batches_to_come: int | None) -> int:
    """A shorter fit takes the last part of the recipe's schedule, so that it ends on a low rate."""
    rate = stepper.given_rate()
    if batches_to_come is None or not _is_like_the_recipes(rate):
        return 0
    steps_to_come = batches_to_come // (stepper.settings.options.gradient_accumulation_steps or 1)
    planned = int(rate.warmup_steps + rate.stable_steps + rate.decay_steps)
    return max(planned - steps_to_come, 0)


def _ended_error(node: Node) -> ValueError:
    message = f"The schedule of {node.kind} has ended, so this fit would learn nothing."
    if isinstance(node, RuleStepper) and node.settings.overrides_rate():
        message += " An overridden learning_rate follows it, as an lr_multiplier does."
    return ValueError(f"{message} Compile a new optimizer, or give the schedule all of your steps.")


# A fit without a step


class _StepWatch:
    """Warns of a `fit` in which an optimizer had batches, but took no step."""

    def __init__(self, model: Model) -> None:
        steppers = holders.rule_steppers_of(model)
        watched = filter(_may_hold_back, steppers)
        self._at_start = {
            stepper: (_steps(stepper), _skipped_steps(stepper)) for stepper in watched
        }

    def warn_if_no_step(self) -> None:
        for stepper, (steps, skipped) in self._at_start.items():
            if _steps(stepper) != steps:
                continue
            held = stepper.accumulated_batches()
            if held:
                cycle = stepper.settings.options.gradient_accumulation_steps
                warnings.warn(
                    f"This fit took no step: {stepper.kind} holds {held} of the {cycle} batches of "
                    "gradient_accumulation_steps. Pass tfa_optreg.callbacks.FinishAccumulation() "
                    f"to fit, or call finish_accumulation() on the {stepper.kind}.",
                    stacklevel=2,
                )
            elif _skipped_steps(stepper) > skipped:
                warnings.warn(
                    f"This fit took no step: {stepper.kind} skipped every batch, because the "
                    "gradients held NaN or infinity.",
                    stacklevel=2,
                )


def _may_hold_back(stepper: RuleStepper) -> bool:
    options = stepper.settings.options
    return (options.accumulates or options.skips) and not stepper.backend.in_v1_graph()


def _steps(stepper: RuleStepper) -> int:
    return int(stepper.backend.numpy(stepper.iterations))


def _skipped_steps(stepper: RuleStepper) -> int:
    return stepper.count_of(SKIPPED_STEPS)
