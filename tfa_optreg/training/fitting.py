"""What happens around the callbacks of a `fit`, for a model that holds one of our optimizers."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from tfa_optreg import hosts
from tfa_optreg.hosts import adapters, holders, patches
from tfa_optreg.hosts.host import Host, KerasHost
from tfa_optreg.step import tasks
from tfa_optreg.training import averages, skips

# For the CallbackList of each `fit` whose skips are watched: the watch, and the steps in one call of the model.
_skip_watches: weakref.WeakKeyDictionary[Any, tuple[skips.SkipWatch, int]] = (
    weakref.WeakKeyDictionary()
)


class JudgesAverages:
    """Marks a callback under which validation sees the averaged weights."""


class GoesFirst:
    """Marks a callback that adds to the logs, which the others should see."""


def install_patches(host: Host) -> None:
    """Makes the patches that an optimizer of this host needs."""
    if isinstance(host, KerasHost):
        patches.install(host)
        patches.surround(host.library, "train_on_batch", _single_step)
        listen(host.library)


def listen(library: Any) -> None:
    patches.listen_to_fit(library, _listener)


def _listener(event: str, callbacks: Any, proceed: Callable[[], Any]) -> Any:
    if event == "on_train_batch_end":
        if callbacks in _skip_watches:
            skip_watch, steps = _skip_watches[callbacks]
            skip_watch.count(steps)
        return proceed()
    optimizers = holders.ours(holders.optimizers_of(callbacks.model))
    judges_averages = any(isinstance(callback, JudgesAverages) for callback in callbacks.callbacks)
    if not optimizers and not judges_averages:
        return proceed()
    stoppers = [
        callback
        for callback in callbacks.callbacks
        if getattr(callback, "restore_best_weights", False)
    ]
    switching = [
        o for o in optimizers if any(node.has("for_training") for node in o._parts.stepper.ours())
    ]

    if event == "on_train_begin":
        holders.attach(callbacks.model)
        callbacks.callbacks.sort(key=lambda callback: not isinstance(callback, GoesFirst))
        proceed()  # First, as a callback may restore a backup.
        if optimizers:
            _revive_lora_and_watch_skips(callbacks)
        for optimizer in switching:
            optimizer._parts.loader.hurry(callbacks.model.trainable_variables)
            optimizer._synced().switch(tasks.to_training)
    elif event == "on_epoch_end":
        earlier = [stopper.best_weights for stopper in stoppers]
        proceed()
        for stopper, weights in zip(stoppers, earlier, strict=True):
            if judges_averages and stopper.best_weights is not weights:
                with averages.averaged_weights(callbacks.model):
                    stopper.best_weights = callbacks.model.get_weights()
    else:
        for optimizer in switching:
            optimizer._synced().switch(tasks.to_evaluation)
        # Keras 2 restores the best weights before the end, and averages have been put over them since.
        for stopper in stoppers:
            if stopper.best_weights is not None and (
                judges_averages or (switching and stopper.stopped_epoch)
            ):
                callbacks.model.set_weights(stopper.best_weights)
        proceed()
        if hosts.find_of_model(callbacks.model) is not None:
            skips.warn_of_spoiled_statistics(callbacks.model)
    return None


def _revive_lora_and_watch_skips(callbacks: Any) -> None:
    model = callbacks.model
    if (
        host := hosts.find_of_model(model)
    ) is None:  # A loop of the user's own may give its callbacks any object.
        return
    host.sync(model)
    adapters.revive(host, model)
    if skip_watch := skips.SkipWatch.of(model):
        _skip_watches[callbacks] = (skip_watch, host.steps_per_execution(model))


@contextlib.contextmanager
def _single_step(model: Any) -> Iterator[None]:
    """Looks at the skips after `train_on_batch`, which takes no callbacks."""
    yield
    if skip_watch := skips.SkipWatch.of(model):
        skip_watch.count(1)
