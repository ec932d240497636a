"""The callbacks, which are made once for each Keras."""

import contextlib
import functools
import os
import weakref
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from tfa_optreg import hosts
from tfa_optreg.hosts import holders, hooks, patches
from tfa_optreg.protocols import Model
from tfa_optreg.step import measuring
from tfa_optreg.training import averages, fitting
from tfa_optreg.training.report.callback import TrainingReport
from tfa_optreg.training.rescue import Rescue
from tfa_optreg.training.watching import Logs

# The `AveragedEvaluation`s that are holding averaged weights in a model.
_holding: weakref.WeakSet[Any] = weakref.WeakSet()


@functools.cache
def classes(host: str) -> dict[str, type]:
    library = hosts.keras(host).library
    makers = (_checkpoint_class, _evaluation_class, _metrics_class, _finishing_class)
    made = [make(library) for make in makers]
    for own in (Rescue, TrainingReport):
        made.append(type(own.__name__, (own, library.callbacks.Callback), {"__doc__": own.__doc__}))
    for cls in made:
        cls.__module__ = "tfa_optreg.callbacks"
        cls.__qualname__ = cls.__name__
    return {cls.__name__: cls for cls in made}


def _checkpoint_class(library: ModuleType) -> type:
    class AverageModelCheckpoint(library.callbacks.ModelCheckpoint):  # type: ignore[name-defined]
        """A `ModelCheckpoint` that saves the averaged weights.

        Args:
            update_weights: Whether the averages stay in the model after each save. If not, the
                trained weights come back.
            filepath: This and all further arguments are `ModelCheckpoint`'s.
        """

        def __init__(
            self, update_weights: bool, filepath: str | os.PathLike[str], *args: Any, **kwargs: Any
        ) -> None:
            if update_weights not in (True, False):
                raise TypeError(
                    "The first argument is update_weights, True or False. "
                    f"Received: {update_weights!r}"
                )
            hooks.require_model_saving_hook(library)
            super().__init__(filepath, *args, **kwargs)
            self.update_weights = update_weights

        def set_model(self, model: Model) -> None:
            averages.roots_with_averages(model)
            super().set_model(model)

    @contextlib.contextmanager
    def with_averages(callback: AverageModelCheckpoint) -> Iterator[None]:
        model = callback.model
        with averages.averaged_weights(model):
            yield
        if callback.update_weights:
            averages.assign_averages(averages.roots_with_averages(model), model.trainable_variables)

    hooks.surround_model_saving(AverageModelCheckpoint, with_averages)
    return AverageModelCheckpoint


def _evaluation_class(library: ModuleType) -> type:
    class AveragedEvaluation(library.callbacks.Callback, fitting.JudgesAverages):  # type: ignore[name-defined]
        """Validates, evaluates and predicts with the averaged weights. It takes no arguments.

        The trained weights come back afterwards, also after an error.
        """

        def __init__(self) -> None:
            super().__init__()
            self._scope = contextlib.ExitStack()
            patches.surround_model(library, "evaluate", _restored_after_errors)
            patches.surround_model(library, "predict", _restored_after_errors)

        def set_model(self, model: Model) -> None:
            averages.roots_with_averages(model)
            super().set_model(model)

        def on_test_begin(self, logs: Logs | None = None) -> None:
            self._scope.close()
            self._scope.enter_context(averages.averaged_weights(self.model))
            _holding.add(self)

        def on_test_end(self, logs: Logs | None = None) -> None:
            _holding.discard(self)
            self._scope.close()

        on_predict_begin = on_test_begin
        on_predict_end = on_test_end

    return AveragedEvaluation


@contextlib.contextmanager
def _restored_after_errors(model: Model) -> Iterator[None]:
    """Keras calls no `on_test_end` after an error, which would leave the averages in the model."""
    earlier = set(_holding)
    try:
        yield
    finally:
        for callback in set(_holding) - earlier:
            if callback.model is model:
                callback.on_test_end()


def _metrics_class(library: ModuleType) -> type:
    class OptimizerMetrics(library.callbacks.Callback, fitting.GoesFirst):  # type: ignore[name-defined]
        """Adds what the optimizer did to each epoch's logs. It takes no arguments.

        `gradient_norm` (before clipping), `clipped_fraction` and `update_ratio` are means over the
        epoch's steps. `effective_learning_rate` is that of the last step, and `skipped_steps`
        counts all so far.
        """

        def on_train_begin(self, logs: Logs | None = None) -> None:
            roots = holders.steppers_of(self.model)
            found = [stepper for root in roots for stepper in measuring.measurable(root)]
            self._measured = list(dict.fromkeys(found))
            if not self._measured:
                raise TypeError(
                    'OptimizerMetrics needs one of tfa_optreg\'s rules, such as "tfa_optreg>Adam".'
                )
            # Those that the user has turned on stay on after `fit`.
            self._started = [stepper for stepper in self._measured if not stepper.metric_totals]
            for stepper in self._started:
                measuring.start(stepper)
            self._trace_step_again()
            measuring.read(self._measured)  # Drops what earlier steps have added.

        def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
            logs.update(measuring.read(self._measured))

        def on_train_end(self, logs: Logs | None = None) -> None:
            for stepper in self._started:
                measuring.stop(stepper)
            self._trace_step_again()

        def _trace_step_again(self) -> None:
            if self._started:
                self.model.make_train_function(force=True)

    return OptimizerMetrics


def _finishing_class(library: ModuleType) -> type:
    class FinishAccumulation(library.callbacks.Callback, fitting.GoesFirst):  # type: ignore[name-defined]
        """Calls `finish_accumulation` after each epoch's last batch. It takes no arguments.

        Validation and the other callbacks then see weights that have learnt from every batch.
        """

        turn = -1  # `OptimizerMetrics` should count this step too.
        _is_in_epoch = False

        def on_train_begin(self, logs: Logs | None = None) -> None:
            for root in averages.outermost_nodes(self.model):
                root.check_can_finish_accumulation()

        def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
            self._is_in_epoch = True

        def on_test_begin(self, logs: Logs | None = None) -> None:
            self._finish()

        def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
            self._finish()

        def _finish(self) -> None:
            if self._is_in_epoch:
                for root in averages.outermost_nodes(self.model):
                    root.finish_accumulation()
            self._is_in_epoch = False

    return FinishAccumulation
