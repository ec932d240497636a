"""Recomputes batch normalization's statistics, by a `fit` in which no trainable weight moves."""

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any, Protocol, cast

import numpy as np

from tfa_optreg import hosts
from tfa_optreg.interfaces.runtime import Runtime
from tfa_optreg.ops import Array
from tfa_optreg.protocols import Model, Variable
from tfa_optreg.training.scopes import strategy_scope


class BatchNorm(Protocol):
    momentum: float
    moving_mean: Variable
    moving_variance: Variable


def refit(model: Model, fit_args: tuple[Any, ...], fit_kwargs: dict[str, Any]) -> None:
    """If anything goes wrong, the statistics stay as they were."""
    host = hosts.of_model(model)
    if not model.built:
        raise ValueError("The model must be built first.")
    trainable = [layer for layer in host.layers(model) if layer.trainable]
    layers = [cast(BatchNorm, layer) for layer in trainable if hasattr(layer, "moving_variance")]
    statistics = [each for layer in layers for each in (layer.moving_mean, layer.moving_variance)]
    means = _RunningMeans(host.runtime, statistics)

    class Collect(host.library.callbacks.Callback):  # type: ignore[name-defined]
        def on_train_batch_end(self, *_: Any, **__: Any) -> None:
            _ = self.model  # On JAX, reading this brings the model's variables up to date.
            means.add_present_values()

    fit_signature = inspect.signature(host.library.Model.fit)
    arguments = fit_signature.bind(model, *fit_args, **fit_kwargs).arguments
    del arguments["self"]
    callbacks = [*(arguments.get("callbacks") or ()), Collect()]
    arguments |= {"epochs": 1, "initial_epoch": 0, "callbacks": callbacks}

    values = [host.runtime.numpy(variable) for variable in statistics]
    try:
        # A momentum of 0 would not clear a NaN.
        _assign_all(statistics, [np.ones_like(value) for value in values])
        with _without_momentum(layers):
            _forward_only(host.library, model).fit(**arguments)
        pairs = zip(means.result(), values, strict=True)
        values = [mean.astype(old.dtype) for mean, old in pairs]
    finally:
        _assign_all(statistics, values)


class _RunningMeans:
    """The mean of each variable's values, over batches and replicas."""

    def __init__(self, runtime: Runtime, variables: Sequence[Variable]) -> None:
        self._runtime = runtime
        # Keras 3 keeps statistics on each replica, and reading the variable gives only the first's.
        self._copies = [runtime.copies(variable) for variable in variables]
        self._totals = [np.zeros(tuple(variable.shape)) for variable in variables]
        self._count = 0

    def add_present_values(self) -> None:
        self._count += 1
        for total, copies in zip(self._totals, self._copies, strict=True):
            total += np.mean([self._runtime.numpy(copy) for copy in copies], axis=0)

    def result(self) -> list[np.ndarray]:
        return [total / self._count for total in self._totals]


def _assign_all(variables: Sequence[Variable], values: Sequence[np.ndarray]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


@contextlib.contextmanager
def _without_momentum(layers: Sequence[BatchNorm]) -> Iterator[None]:
    """A scope in which the layers' statistics are those of the latest batch."""
    momenta = [layer.momentum for layer in layers]
    try:
        for layer in layers:
            layer.momentum = 0.0
        yield
    finally:
        for layer, momentum in zip(layers, momenta, strict=True):
            layer.momentum = momentum


def _forward_only(library: ModuleType, model: Model) -> Model:
    """A model whose `fit` runs `model` in training mode, and trains only a weight of its own."""

    class Forward(library.Model):  # type: ignore[name-defined]
        def __init__(self) -> None:
            super().__init__()
            self.inner: Any = model
            self.idle = self.add_weight(shape=(), initializer="zeros")

        @property
        def trainable_weights(self) -> list[Variable]:
            return [self.idle]

        trainable_variables = trainable_weights

        def call(self, inputs: Array, training: bool | None = None) -> Array:
            return self.inner(inputs, training=training)

        def compute_loss(self, *_: Any, **__: Any) -> Array:
            return self.idle * 0.0

        def compute_metrics(self, *_: Any, **__: Any) -> dict[str, float]:
            return {"loss": 0.0}  # Some versions of Keras 3 fail on a step that returns nothing.

    with strategy_scope(model):
        forward = Forward()
        forward.built = True
        forward.compile(optimizer=library.optimizers.SGD(0.0))
    return forward
