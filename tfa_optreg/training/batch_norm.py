"""Recomputes batch normalization's statistics by running `fit` with no trainable weights moving."""

import contextlib
import inspect
from typing import Any

import numpy as np

from tfa_optreg import hosts


def refit(model: Any, fit_args: tuple[Any, ...], fit_kwargs: dict[str, Any]) -> None:
    host = hosts.of_model(model)
    library, as_numpy = host.library, host.runtime.numpy
    if not model.built:
        raise ValueError("The model must be built first.")
    layers = [
        layer
        for layer in host.layers(model)
        if hasattr(layer, "moving_variance") and layer.trainable
    ]
    statistics = [
        variable for layer in layers for variable in (layer.moving_mean, layer.moving_variance)
    ]
    momenta, values = (
        [layer.momentum for layer in layers],
        [as_numpy(variable) for variable in statistics],
    )
    totals, batches = [np.zeros(value.shape) for value in values], 0
    # Keras 3 keeps statistics on each replica, and reading the variable gives only the first one's.
    per_replica = [host.runtime.copies(variable) for variable in statistics]

    class Collect(library.callbacks.Callback):  # type: ignore[name-defined]
        def on_train_batch_end(self, *_: Any, **__: Any) -> None:
            nonlocal batches
            batches += (
                self.model is not None
            )  # On JAX, reading `model` brings its variables up to date.
            for total, copies in zip(totals, per_replica, strict=True):
                total += np.mean([as_numpy(copy) for copy in copies], axis=0)

    arguments = inspect.signature(library.Model.fit).bind(model, *fit_args, **fit_kwargs).arguments
    callbacks = [*(arguments.get("callbacks") or ()), Collect()]
    del arguments["self"]
    try:
        for layer in layers:
            layer.momentum = 0.0  # The statistics are then those of the latest batch.
        for variable, value in zip(statistics, values, strict=True):
            variable.assign(np.ones_like(value))  # A momentum of 0 would not clear a NaN.
        _forward_only(library, model).fit(
            **arguments | {"epochs": 1, "initial_epoch": 0, "callbacks": callbacks}
        )
        values = [
            (total / batches).astype(value.dtype)
            for total, value in zip(totals, values, strict=True)
        ]
    finally:
        for layer, momentum in zip(layers, momenta, strict=True):
            layer.momentum = momentum
        for variable, value in zip(statistics, values, strict=True):
            variable.assign(value)


def _forward_only(library: Any, model: Any) -> Any:
    """A model whose `fit` runs `model` in training mode, and trains only a weight of its own."""

    class Forward(library.Model):
        def __init__(self) -> None:
            super().__init__()
            self.inner, self.idle = model, self.add_weight(shape=(), initializer="zeros")

        trainable_weights = trainable_variables = property(lambda self: [self.idle])

        def call(self, inputs: Any, training: bool | None = None) -> Any:
            return self.inner(inputs, training=training)

        def compute_loss(self, *_: Any, **__: Any) -> Any:
            return self.idle * 0.0

        def compute_metrics(self, *_: Any, **__: Any) -> dict[str, Any]:
            return {"loss": 0.0}  # Some versions of Keras 3 fail on a step that returns nothing.

    strategy = getattr(model, "distribute_strategy", None)
    with strategy.scope() if strategy else contextlib.nullcontext():
        forward = Forward()
        forward.built = True
        forward.compile(optimizer=library.optimizers.SGD(0.0))
    return forward
