"""What happens around the callbacks of a `fit`, for a model that holds one of our optimizers."""

import contextlib
import dataclasses
import math
import weakref
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from tfa_optreg import hosts
from tfa_optreg.hosts import holders, keras_training, lora, patches
from tfa_optreg.hosts.internals import Ours, loader_of, stepper_of, synced_stepper_of
from tfa_optreg.hosts.keras_host import KerasHost
from tfa_optreg.hosts.patches import CallbackList
from tfa_optreg.interfaces.host import Host
from tfa_optreg.protocols import Model
from tfa_optreg.step.backends.base import Scope
from tfa_optreg.steppers import outside_changes, requests
from tfa_optreg.steppers.averages import (
    is_at_evaluation_point,
    schedule_free,
    to_evaluation_point,
    to_training_point,
)
from tfa_optreg.steppers.rule import rule_steppers
from tfa_optreg.training import averages, skips
from tfa_optreg.training.recipes import staleness
from tfa_optreg.training.schedule_watch import ScheduleWatch, scheduled_counts
from tfa_optreg.training.step_watch import StepWatch


class JudgesAverages:
    """Marks a callback under which validation sees the averaged weights."""


class GoesFirst:
    """Marks a callback whose work the others should see. The lowest `turn` is the very first."""

    turn = 0


@dataclasses.dataclass
class _WatchedFit:
    step_watch: StepWatch
    schedule_watch: ScheduleWatch
    skip_watch: skips.SkipWatch | None
    steps_in_a_call: int
    shows_evaluation_weights: bool = False


_watched_fits: weakref.WeakKeyDictionary[CallbackList, _WatchedFit] = weakref.WeakKeyDictionary()

# The models with a schedule-free optimizer whose latest training was by `train_on_batch`.
_trained_on_batches: weakref.WeakSet[Model] = weakref.WeakSet()


def install_patches(host: Host) -> None:
    """Makes the patches that an optimizer of this host needs."""
    if host.runtime.backend().name == "tensorflow":
        patches.surround_restoring(_around_restoring)
    if isinstance(host, KerasHost):
        patches.install(host)
        patches.tell_of_optimizers(skips.guard)
        patches.surround_model(host.library, "train_on_batch", _around_train_on_batch)
        for method in ("fit", "train_on_batch"):
            patches.surround_model(host.library, method, _while_training)
        patches.surround_model(host.library, "fit", _around_fit)
        for method in ("evaluate", "predict", "test_on_batch", "predict_on_batch"):
            patches.surround_model(host.library, method, averages.at_evaluation_point)
        for method in ("save", "save_weights", "export"):
            patches.surround_model(host.library, method, _around_saving)
        patches.surround_checkpoint(host.library, _around_checkpoint)
        patches.surround_setting_weights(host.library, _around_setting_weights)
        watch_fit(host.library)


def watch_fit(library: ModuleType) -> None:
    patches.surround_callbacks(library, "on_train_begin", _around_train_begin)
    patches.surround_epoch_begin(library, _around_epoch_begin)
    patches.surround_callbacks(library, "on_train_batch_begin", _around_batch_begin)
    patches.surround_callbacks(library, "on_train_batch_end", _around_batch_end)
    patches.surround_callbacks(library, "on_epoch_end", _around_epoch_end)
    patches.surround_callbacks(library, "on_train_end", _around_train_end)


@contextlib.contextmanager
def _while_training(model: Model) -> Iterator[None]:
    skips.guard(model)  # It may hold optimizers in ways that no assignment has shown.
    try:
        with keras_training.in_progress():
            yield
    except Exception:
        if not all(stepper.has_stepped for stepper in holders.steppers_of(model)):
            # A tf.function whose first trace has raised would do nothing at the next try.
            model.train_function = None
        raise


@contextlib.contextmanager
def _around_fit(model: Model) -> Iterator[None]:
    """Keras calls no `on_train_end` after an error."""
    try:
        yield
    except KeyboardInterrupt:
        _switch_to_evaluation(model)
        raise
    finally:
        _note_fit(model, is_in_fit=False)


def _switch_to_evaluation(model: Model) -> None:
    for optimizer in _schedule_free_optimizers(model):
        to_evaluation_point(synced_stepper_of(optimizer))


@contextlib.contextmanager
def _around_saving(model: Model) -> Iterator[None]:
    """The next `train_on_batch` switches back, here as in a run that resumes from the file."""
    if model in _trained_on_batches:
        _switch_to_evaluation(model)
    yield


@contextlib.contextmanager
def _around_train_begin(callbacks: CallbackList) -> Iterator[None]:
    model = callbacks.model
    has_ours = bool(holders.steppers_of(model))
    if has_ours and hosts.of_model_if_any(model):
        _trained_on_batches.discard(model)
    if has_ours or _judges_averages(callbacks):
        holders.attach(model)
        callbacks.callbacks.sort(key=_turn_of)
    _notice_changed_weights(model, is_between_steps=False)
    _note_fit(model, is_in_fit=True)
    counts_before = scheduled_counts(model)

    yield  # The rest comes after the callbacks, because one of them may restore a backup.

    # A loop of the user's own may give its callbacks any object as their model.
    host = hosts.of_model_if_any(model) if has_ours else None
    if host is not None:
        _prepare(host, model)
        backup_class = host.library.callbacks.BackupAndRestore
        has_backup = any(isinstance(each, backup_class) for each in callbacks.callbacks)
        is_restored = has_backup and scheduled_counts(model) != counts_before
        _watched_fits[callbacks] = _watch(host, model, is_restored)
    for optimizer in _schedule_free_optimizers(model):
        loader_of(optimizer).apply_waiting_load(model.trainable_variables)
        to_training_point(synced_stepper_of(optimizer))


def _prepare(host: KerasHost, model: Model) -> None:
    """Makes the optimizers ready for the weights that the `fit` begins with, or raises."""
    host.sync(model)
    lora.revive(host, model)
    staleness.review(model)
    _note_fit(model, is_in_fit=True)  # Again, since the recipe may have chosen anew.
    for stepper in holders.steppers_of(model):
        requests.check_tree(stepper)  # On JAX, an error in a step loses the model's weights.


def _notice_changed_weights(model: Model, is_between_steps: bool) -> None:
    for root in holders.steppers_of(model):
        outside_changes.notice(root, is_between_steps)


def _note_fit(model: Model, is_in_fit: bool) -> None:
    for stepper in holders.rule_steppers_of(model):
        stepper.is_in_fit = is_in_fit


def _watch(host: KerasHost, model: Model, is_restored: bool) -> _WatchedFit:
    skip_watch = skips.SkipWatch.of(model)
    # Only the skip watch needs this number, and Keras 2 keeps it in a variable.
    steps_in_a_call = 1 if skip_watch is None else host.steps_per_execution(model)
    return _WatchedFit(
        StepWatch(model), ScheduleWatch(model, is_restored), skip_watch, steps_in_a_call
    )


@contextlib.contextmanager
def _around_epoch_begin(callbacks: CallbackList, epoch: int) -> Iterator[None]:
    if callbacks in _watched_fits:
        _watched_fits[callbacks].schedule_watch.before_epoch(_batches_to_come(callbacks, epoch))
    yield
    _notice_changed_weights(callbacks.model, is_between_steps=True)


@contextlib.contextmanager
def _around_batch_begin(callbacks: CallbackList) -> Iterator[None]:
    yield
    watched = _watched_fits.get(callbacks)
    if watched is not None and watched.shows_evaluation_weights:
        watched.shows_evaluation_weights = False
        for optimizer in _schedule_free_optimizers(callbacks.model):
            to_training_point(synced_stepper_of(optimizer))


@contextlib.contextmanager
def _around_batch_end(callbacks: CallbackList) -> Iterator[None]:
    watched = _watched_fits.get(callbacks)
    if watched is not None and watched.skip_watch is not None:
        watched.skip_watch.count(watched.steps_in_a_call)
    yield


@contextlib.contextmanager
def _around_epoch_end(callbacks: CallbackList) -> Iterator[None]:
    """Where validation has judged the averages, those are the best weights to keep."""
    _notice_changed_weights(callbacks.model, is_between_steps=True)
    _show_evaluation_weights(callbacks)
    stoppers = _restoring_stoppers(callbacks) if _judges_averages(callbacks) else []
    earlier_best = [stopper.best_weights for stopper in stoppers]
    yield
    for stopper, earlier in zip(stoppers, earlier_best, strict=True):
        if stopper.best_weights is not earlier:
            with averages.averaged_weights(callbacks.model):
                stopper.best_weights = callbacks.model.get_weights()
    if callbacks in _watched_fits:
        _watched_fits[callbacks].schedule_watch.after_epoch()


@contextlib.contextmanager
def _around_checkpoint(checkpoint: object) -> Iterator[None]:
    """For one that is written in the middle of an epoch."""
    for callbacks in list(_watched_fits):
        if any(callback is checkpoint for callback in callbacks.callbacks):
            _show_evaluation_weights(callbacks)
    yield


def _show_evaluation_weights(callbacks: CallbackList) -> None:
    """The way back rounds. It is the way that a resumed run takes too, so the two stay equal."""
    watched = _watched_fits.get(callbacks)
    if watched is None:
        return
    for optimizer in _schedule_free_optimizers(callbacks.model):
        to_evaluation_point(synced_stepper_of(optimizer))
        watched.shows_evaluation_weights = True


@contextlib.contextmanager
def _around_train_end(callbacks: CallbackList) -> Iterator[None]:
    model = callbacks.model
    _note_fit(model, is_in_fit=False)
    _switch_to_evaluation(model)
    _notice_changed_weights(model, is_between_steps=True)
    # Keras 2 restores the best weights before the end, and averages have been put over them since.
    for stopper in _restoring_stoppers(callbacks) if _judges_averages(callbacks) else ():
        if stopper.best_weights is not None:
            model.set_weights(stopper.best_weights)

    yield

    watched = _watched_fits.pop(callbacks, None)
    if watched is not None:
        watched.step_watch.warn_if_no_step()
        watched.schedule_watch.after_fit()


@contextlib.contextmanager
def _around_train_on_batch(model: Model) -> Iterator[None]:
    """Does the work of the callbacks of a `fit`, since this method takes none."""
    roots = holders.steppers_of(model)
    if any(map(schedule_free, roots)):
        _trained_on_batches.add(model)
    with contextlib.ExitStack() as scopes:
        for root in roots:
            scopes.enter_context(outside_changes.stepping(root))
            if schedule_free(root) and is_at_evaluation_point(root):
                to_training_point(root)
            for stepper in rule_steppers(root):
                stepper.look_at_schedule_if_due()
        yield
    skip_watch = skips.SkipWatch.of(model)
    if skip_watch is not None:
        skip_watch.count(1)


def _around_setting_weights(layer: Model) -> Scope:
    # Keras 2 refuses to list the weights of a model that is not built.
    return outside_changes.changing(layer.weights if layer.built else ())


def _around_restoring(checkpoint: object) -> Scope:
    return outside_changes.changing(None)


def _batches_to_come(callbacks: CallbackList, epoch: int) -> int | None:
    """None for data of unknown length."""
    plan = callbacks.params or {}
    epochs, batches = plan.get("epochs"), plan.get("steps")
    return (epochs - epoch) * batches if epochs and batches else None


def _turn_of(callback: object) -> float:
    return callback.turn if isinstance(callback, GoesFirst) else math.inf


def _schedule_free_optimizers(model: Model) -> list[Ours]:
    optimizers = holders.ours(holders.optimizers_of(model))
    return [optimizer for optimizer in optimizers if schedule_free(stepper_of(optimizer))]


def _judges_averages(callbacks: CallbackList) -> bool:
    return any(isinstance(callback, JudgesAverages) for callback in callbacks.callbacks)


def _restoring_stoppers(callbacks: CallbackList) -> list[Any]:
    """The callbacks like `EarlyStopping(restore_best_weights=True)`."""
    return [each for each in callbacks.callbacks if getattr(each, "restore_best_weights", False)]
