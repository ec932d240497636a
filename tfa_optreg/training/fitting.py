"""What happens around the callbacks of a `fit`, for a model that holds one of our optimizers."""

import contextlib
import math
import weakref
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

from tfa_optreg import hosts
from tfa_optreg.hosts import holders, keras_training, lora, patches
from tfa_optreg.hosts.internals import Ours, loader_of, stepper_of, synced_stepper_of
from tfa_optreg.hosts.keras_host import KerasHost
from tfa_optreg.hosts.patches import CallbackList
from tfa_optreg.interfaces.host import Host
from tfa_optreg.protocols import Model
from tfa_optreg.step.backends.base import Scope
from tfa_optreg.steppers.averages import schedule_free, to_evaluation_point, to_training_point
from tfa_optreg.training import averages, skips
from tfa_optreg.training.recipes import staleness
from tfa_optreg.training.schedule_watch import ScheduleWatch
from tfa_optreg.training.step_watch import StepWatch


class JudgesAverages:
    """Marks a callback under which validation sees the averaged weights."""


class GoesFirst:
    """Marks a callback whose work the others should see. The lowest `turn` is the very first."""

    turn = 0


class _WatchedFit(NamedTuple):
    step_watch: StepWatch
    schedule_watch: ScheduleWatch
    skip_watch: skips.SkipWatch | None
    steps_in_a_call: int


_watched_fits: weakref.WeakKeyDictionary[CallbackList, _WatchedFit] = weakref.WeakKeyDictionary()


def install_patches(host: Host) -> None:
    """Makes the patches that an optimizer of this host needs."""
    if isinstance(host, KerasHost):
        patches.install(host)
        patches.surround_model(host.library, "train_on_batch", _around_train_on_batch)
        for method in ("fit", "train_on_batch"):
            patches.surround_model(host.library, method, _while_training)
        watch_fit(host.library)


def watch_fit(library: ModuleType) -> None:
    patches.surround_callbacks(library, "on_train_begin", _around_train_begin)
    patches.surround_callbacks(library, "on_train_batch_end", _around_batch_end)
    patches.surround_callbacks(library, "on_epoch_end", _around_epoch_end)
    patches.surround_callbacks(library, "on_train_end", _around_train_end)


def _while_training(model: Model) -> Scope:
    return keras_training.in_progress()


@contextlib.contextmanager
def _around_train_begin(callbacks: CallbackList) -> Iterator[None]:
    model = callbacks.model
    has_ours = bool(holders.steppers_of(model))
    schedule_free_optimizers = _schedule_free_optimizers(model)
    if has_ours or _judges_averages(callbacks):
        holders.attach(model)
        callbacks.callbacks.sort(key=_turn_of)

    yield  # The rest comes after the callbacks, because one of them may restore a backup.

    # A loop of the user's own may give its callbacks any object as their model.
    host = hosts.of_model_if_any(model) if has_ours else None
    if host is not None:
        host.sync(model)
        lora.revive(host, model)
        staleness.warn_of_new_variables(model)
        _watched_fits[callbacks] = _watch(host, model)
    for optimizer in schedule_free_optimizers:
        loader_of(optimizer).apply_waiting_load(model.trainable_variables)
        to_training_point(synced_stepper_of(optimizer))


def _watch(host: KerasHost, model: Model) -> _WatchedFit:
    skip_watch = skips.SkipWatch.of(model)
    # Only the skip watch needs this number, and Keras 2 keeps it in a variable.
    steps_in_a_call = 1 if skip_watch is None else host.steps_per_execution(model)
    return _WatchedFit(StepWatch(model), ScheduleWatch(model), skip_watch, steps_in_a_call)


@contextlib.contextmanager
def _around_batch_end(callbacks: CallbackList) -> Iterator[None]:
    watched = _watched_fits.get(callbacks)
    if watched is not None and watched.skip_watch is not None:
        watched.skip_watch.count(watched.steps_in_a_call)
    yield


@contextlib.contextmanager
def _around_epoch_end(callbacks: CallbackList) -> Iterator[None]:
    """Where validation has judged the averages, those are the best weights to keep."""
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
def _around_train_end(callbacks: CallbackList) -> Iterator[None]:
    model = callbacks.model
    schedule_free_optimizers = _schedule_free_optimizers(model)
    for optimizer in schedule_free_optimizers:
        to_evaluation_point(synced_stepper_of(optimizer))
    # Keras 2 restores the best weights before the end, and averages have been put over them since.
    for stopper in _restoring_stoppers(callbacks):
        was_overwritten = bool(schedule_free_optimizers) and stopper.stopped_epoch
        if (_judges_averages(callbacks) or was_overwritten) and stopper.best_weights is not None:
            model.set_weights(stopper.best_weights)

    yield

    if holders.steppers_of(model) and hosts.of_model_if_any(model) is not None:
        skips.warn_of_spoiled_statistics(model)
    watched = _watched_fits.pop(callbacks, None)
    if watched is not None:
        watched.step_watch.warn_if_no_step()
        watched.schedule_watch.after_fit()


@contextlib.contextmanager
def _around_train_on_batch(model: Model) -> Iterator[None]:
    """Looks at the skips afterwards, since this method takes no callbacks."""
    yield
    skip_watch = skips.SkipWatch.of(model)
    if skip_watch is not None:
        skip_watch.count(1)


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
