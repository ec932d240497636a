"""What happens around the callbacks of a `fit`, for a model that holds one of our optimizers."""

from collections.abc import Callable
from typing import Any

from tfa_optreg import hosts
from tfa_optreg.core.steppers import rule_steppers
from tfa_optreg.hosts import patches
from tfa_optreg.hosts.host import Host, KerasHost
from tfa_optreg.step import tasks
from tfa_optreg.training import averages


class JudgesAverages:
    """Marks a callback under which validation sees the averaged weights."""


class GoesFirst:
    """Marks a callback that adds to the logs, which the others should see."""


def listen(host: Host) -> None:
    if isinstance(host, KerasHost):
        patches.listen_to_fit(host.library, _listener)


def _listener(event: str, callbacks: Any, proceed: Callable[[], Any]) -> Any:
    optimizers = patches.ours(patches.optimizers_of(callbacks.model))
    judges_averages = any(isinstance(callback, JudgesAverages) for callback in callbacks.callbacks)
    if not optimizers and not judges_averages:
        return proceed()
    stoppers = [callback for callback in callbacks.callbacks if getattr(callback, "restore_best_weights", False)]
    switching = [o for o in optimizers if any(node.has("for_training") for node in o._parts.stepper.ours())]

    if event == "on_train_begin":
        patches.attach(callbacks.model)
        callbacks.callbacks.sort(key=lambda callback: not isinstance(callback, GoesFirst))
        proceed()  # First, as a callback may restore a backup.
        _watch_skips(callbacks, optimizers)
        for optimizer in switching:
            optimizer._parts.loader.hurry(callbacks.model)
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
            if stopper.best_weights is not None and (judges_averages or (switching and stopper.stopped_epoch)):
                callbacks.model.set_weights(stopper.best_weights)
        proceed()
    return None


def _watch_skips(callbacks: Any, optimizers: list[Any]) -> None:
    """A step that TensorFlow compiles with XLA can neither warn nor raise."""
    nodes = [
        node for o in optimizers for node in rule_steppers(o._parts.stepper) if node.settings.options.skip_nonfinite
    ]
    if nodes and callbacks.model.jit_compile and not nodes[0].runtime.alarms_when_compiled:
        host = hosts.of_model(callbacks.model)

        def check(*_: Any, **__: Any) -> None:
            for node in nodes:
                node.check_skips()

        host.add_callback(callbacks, host.library.callbacks.LambdaCallback(on_train_batch_end=check))
