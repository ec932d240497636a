"""Averaged weights: those of MovingAverage, SWA, `use_ema` and the schedule-free rules.

Averaging leaves batch normalization's statistics stale, so they can be recomputed here too.
"""

import contextlib
import inspect
from collections.abc import Iterable, Iterator, Sequence
from types import ModuleType
from typing import Any, Protocol, cast

import numpy as np

from tfa_optreg import backends, hosts, ops
from tfa_optreg.backends.base import Backend
from tfa_optreg.hosts import holders
from tfa_optreg.ops import Array
from tfa_optreg.protocols import Model, Optimizer, Variable, is_variable
from tfa_optreg.step import averages, outside_changes
from tfa_optreg.step.node import Node
from tfa_optreg.step.stepper import Stepper

ModelOrVariables = Model | Iterable[Variable]


@contextlib.contextmanager
def averaged_weights(model: ModelOrVariables, optimizer: Optimizer | None = None) -> Iterator[None]:
    """A context in which a model has its averaged weights. The trained ones come back exactly.

    Args:
        model: A Keras model, or a list of variables.
        optimizer: An averaging wrapper, a schedule-free optimizer, or one with `use_ema`. Defaults
            to all that the model holds.
    """
    roots = roots_with_averages(model, optimizer)
    if backends.in_v1_graph():
        raise RuntimeError(
            "averaged_weights needs eager execution. In a v1 graph, run assign_average_vars."
        )
    weights = _trainable_weights(model)
    with _put_back_afterwards(roots, weights):
        assign_averages(roots, weights)
        yield


@contextlib.contextmanager
def at_evaluation_point(model: Model) -> Iterator[None]:
    """A scope in which a model's schedule-free optimizers show their evaluation weights."""
    roots = [root for root in holders.steppers_of(model) if averages.schedule_free(root)]
    if not roots or not roots[0].backend.is_eager():
        yield
        return
    roots[0].host.sync(model)
    moving = [root for root in roots if not averages.is_at_evaluation_point(root)]
    weights = [weight for root in moving for weight in root.state.unretired_variables()]
    with _put_back_afterwards(moving, weights):
        for root in moving:
            averages.to_evaluation_point(root)
        yield


@contextlib.contextmanager
def _put_back_afterwards(roots: Sequence[Node], weights: list[Variable]) -> Iterator[None]:
    steppers = [root for root in roots if isinstance(root, Stepper)]
    for root in steppers:
        outside_changes.notice(root)  # Now, since it may reset the flags that are about to be kept.
    changing = weights + [flag for root in steppers for flag in _mode_flags(root)]
    values = [roots[0].backend.numpy(variable) for variable in changing]
    try:
        yield
    finally:
        _assign_all(changing, values)


def roots_with_averages(model: ModelOrVariables, optimizer: Optimizer | None = None) -> list[Node]:
    """The given optimizer, or else the outermost that the model holds. Raises if none averages."""
    roots = outermost_nodes(model, optimizer)
    if not any(root.has_averages() for root in roots):
        subject = " or ".join(root.kind for root in roots) or "This model"
        raise TypeError(
            f"{subject} keeps no averaged weights. "
            "Use MovingAverage, SWA, a schedule-free optimizer or use_ema=True."
        )
    return roots


def assign_averages(roots: Sequence[Node], variables: Sequence[Variable]) -> None:
    """Puts the outermost averages into the variables."""
    for root in roots:
        if root.has_averages():
            root.assign_averages(variables)


def outermost_nodes(model: ModelOrVariables, given: Optimizer | None = None) -> list[Node]:
    """Those of the given optimizer or else of the model, with any loaded state in place."""
    optimizers = holders.optimizers_of(model) if given is None else holders.optimizers_in(given)
    trains_all = len(optimizers) == 1 and getattr(model, "built", True)
    trained = _trainable_weights(model) if trains_all else []
    nodes = [holders.node_of(optimizer, trained) for optimizer in optimizers]
    everywhere = [part for node in nodes for part in node.tree()]
    inner_ids = {id(inner.optimizer) for part in everywhere for inner in part.inners}
    pairs = zip(nodes, optimizers, strict=True)
    return [node for node, optimizer in pairs if id(optimizer) not in inner_ids]


def _trainable_weights(model: ModelOrVariables) -> list[Variable]:
    weights: Iterable[Variable] = getattr(model, "trainable_variables", model)  # type: ignore[arg-type]
    return [weight for weight in weights if is_variable(weight)]


def _mode_flags(root: Stepper) -> list[Variable]:
    """The scalar slots in which schedule-free rules note at which point each weight is."""
    state = [each for stepper in averages.schedule_free(root) for each in stepper.state_variables()]
    owned = [listed.variable for listed in state if listed.owner is not None]
    return [variable for variable in owned if not ops.shape(variable)]


# Batch normalization's statistics


class _BatchNorm(Protocol):
    momentum: float
    moving_mean: Variable
    moving_variance: Variable


def refit_batch_norm(model: Model, fit_args: tuple[Any, ...], fit_kwargs: dict[str, Any]) -> None:
    """By a `fit` in which no weight moves. If anything goes wrong, they stay as they were."""
    host = hosts.of_model(model)
    if not model.built:
        raise ValueError("The model must be built first.")
    trainable = [layer for layer in host.layers(model) if layer.trainable]
    layers = [cast(_BatchNorm, layer) for layer in trainable if hasattr(layer, "moving_variance")]
    statistics = [each for layer in layers for each in (layer.moving_mean, layer.moving_variance)]
    means = _RunningMeans(host.backend, statistics)

    class Collect(host.library.callbacks.Callback):  # type: ignore[name-defined]
        def on_train_batch_end(self, *_: Any, **__: Any) -> None:
            _ = self.model  # On JAX, reading this brings the model's variables up to date.
            means.add_present_values()

    fit_signature = inspect.signature(host.library.Model.fit)
    arguments = fit_signature.bind(model, *fit_args, **fit_kwargs).arguments
    del arguments["self"]
    callbacks = [*(arguments.get("callbacks") or ()), Collect()]
    arguments |= {"epochs": 1, "initial_epoch": 0, "callbacks": callbacks}

    values = [host.backend.numpy(variable) for variable in statistics]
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

    def __init__(self, backend: Backend, variables: Sequence[Variable]) -> None:
        self._backend = backend
        # Keras 3 keeps statistics on each replica, and reading the variable gives only the first's.
        self._copies = [backend.copies(variable) for variable in variables]
        self._totals = [np.zeros(tuple(variable.shape)) for variable in variables]
        self._count = 0

    def add_present_values(self) -> None:
        self._count += 1
        for total, copies in zip(self._totals, self._copies, strict=True):
            total += np.mean([self._backend.numpy(copy) for copy in copies], axis=0)

    def result(self) -> list[np.ndarray]:
        return [total / self._count for total in self._totals]


def _assign_all(variables: Sequence[Variable], values: Sequence[np.ndarray]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


@contextlib.contextmanager
def _without_momentum(layers: Sequence[_BatchNorm]) -> Iterator[None]:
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

    with holders.strategy_scope(model):
        forward = Forward()
        forward.built = True
        forward.compile(optimizer=library.optimizers.SGD(0.0))
    return forward
