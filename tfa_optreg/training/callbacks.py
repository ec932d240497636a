"""The callbacks, for either Keras."""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

from tfa_optreg import hosts
from tfa_optreg.core import measuring
from tfa_optreg.hosts import holders, patches, private
from tfa_optreg.training import averages, fitting

# The callbacks that are holding averaged weights in a model.
_holding: weakref.WeakSet[Any] = weakref.WeakSet()


@functools.cache
def classes(host: str) -> dict[str, type]:
    library = hosts.keras(host).library

    class AverageModelCheckpoint(library.callbacks.ModelCheckpoint):  # type: ignore[name-defined]
        """A `ModelCheckpoint` that saves the averaged weights.

        Args:
            update_weights: True leaves the averages in the model; False puts the trained weights back.
            filepath: This and all further arguments are `ModelCheckpoint`'s.
        """

        def __init__(self, update_weights: bool, filepath: Any, *args: Any, **kwargs: Any) -> None:
            if update_weights not in (True, False):
                raise TypeError(
                    f"The first argument is update_weights, True or False. Received: {update_weights!r}"
                )
            private.require(library, library.callbacks.ModelCheckpoint, "_save_model")
            super().__init__(filepath, *args, **kwargs)
            self.update_weights = update_weights

        def set_model(self, model: Any) -> None:
            averages.require_averages(model)
            super().set_model(model)

        def _save_model(self, *args: Any, **kwargs: Any) -> None:
            with averages.averaged_weights(self.model):
                super()._save_model(*args, **kwargs)
            if self.update_weights:
                averages.assign_averages(
                    averages.nodes_of(self.model), self.model.trainable_variables
                )

    class AveragedEvaluation(library.callbacks.Callback, fitting.JudgesAverages):  # type: ignore[name-defined]
        """Validates, evaluates and predicts with the averaged weights, and then puts the trained ones back."""

        def __init__(self) -> None:
            super().__init__()
            self._scope = contextlib.ExitStack()
            fitting.listen(library)
            for method in ("evaluate", "predict"):
                patches.surround(library, method, _restored_after_errors)

        def set_model(self, model: Any) -> None:
            averages.require_averages(model)
            super().set_model(model)

        def on_test_begin(self, logs: Any = None) -> None:
            self._scope.close()
            self._scope.enter_context(averages.averaged_weights(self.model))
            _holding.add(self)

        def on_test_end(self, logs: Any = None) -> None:
            _holding.discard(self)
            self._scope.close()

        on_predict_begin, on_predict_end = on_test_begin, on_test_end

    class OptimizerMetrics(library.callbacks.Callback, fitting.GoesFirst):  # type: ignore[name-defined]
        """Adds what the optimizer did to each epoch's logs.

        `gradient_norm` (before clipping), `clipped_fraction` and `update_ratio` are means over the epoch's steps.
        `effective_learning_rate` is that of the last step, and `skipped_steps` counts all so far.
        """

        def on_train_begin(self, logs: Any = None) -> None:
            held = holders.ours(holders.optimizers_of(self.model))
            self._measured = list(
                dict.fromkeys(node for o in held for node in measuring.measurable(o._parts.stepper))
            )
            if not self._measured:
                raise TypeError(
                    'OptimizerMetrics needs one of tfa_optreg\'s rules, such as "tfa_optreg>Adam".'
                )
            self._turned_on = [node for node in self._measured if not node.totals]
            self._turn(True)
            measuring.read(self._measured)

        def _turn(self, is_on: bool) -> None:
            for node in self._turned_on:
                measuring.turn(node, is_on)
            if self._turned_on:
                self.model.make_train_function(force=True)

        def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
            logs.update(measuring.read(self._measured))

        def on_train_end(self, logs: Any = None) -> None:
            self._turn(False)

    made = (AverageModelCheckpoint, AveragedEvaluation, OptimizerMetrics)
    for cls in made:
        cls.__module__, cls.__qualname__ = "tfa_optreg.callbacks", cls.__name__
    return {cls.__name__: cls for cls in made}


@contextlib.contextmanager
def _restored_after_errors(model: Any) -> Iterator[None]:
    earlier = set(_holding)
    try:
        yield
    finally:
        for callback in set(_holding) - earlier:
            if callback.model is model:
                callback.on_test_end()
