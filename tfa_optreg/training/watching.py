"""What Rescue and TrainingReport share: following a `fit` batch by batch, without holding it up."""

import collections
import math
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tfa_optreg import hosts
from tfa_optreg.hosts import holders, hooks
from tfa_optreg.hosts.base import ApiOptimizer, KerasHost
from tfa_optreg.protocols import Model, Variable
from tfa_optreg.step.node import Inner
from tfa_optreg.training import fitting

Logs: TypeAlias = dict[str, Any]

# Losses are read this many calls late, so that the device always has work. The lag is fixed, so
# every run and every worker acts at the same batch.
LAG = 4

_LONGEST_WAIT = 60.0  # In seconds. Keras drops a call's hooks if one of them raises.


class Place(NamedTuple):
    """Where a batch is. All count from 0.

    Attributes:
        position: Among all that the callback has seen.
    """

    epoch: int
    batch: int
    position: int

    def __str__(self) -> str:
        return f"batch {self.batch + 1:,} of epoch {self.epoch + 1:,}"


class BatchLosses:
    """Each batch's own loss. Keras gives the epoch's mean so far, and from other threads."""

    def __init__(self, is_running_mean: bool, steps_in_a_call: int) -> None:
        self._is_running_mean = is_running_mean
        self._steps_in_a_call = steps_in_a_call
        self._begun: collections.deque[Place] = collections.deque()
        self._ended: dict[int, Logs] = {}
        self._arrival = threading.Condition()
        self._mean, self._count = 0.0, 0

    def restart(self) -> None:
        """For when the model's metrics are reset. What has not been taken is dropped."""
        self._begun.clear()
        self._mean, self._count = 0.0, 0

    def before_epoch(self) -> None:
        self.restart()
        self._ended.clear()

    def begin(self, place: Place) -> None:
        self._begun.append(place)

    def end(self, batch: int, logs: Logs) -> None:
        with self._arrival:
            self._ended[batch // self._steps_in_a_call] = logs
            self._arrival.notify()

    def take(self, lag: int, waits: bool = True) -> Iterator[tuple[Place, float]]:
        """All but the latest `lag`. An epoch's last call never ends if the data has run out."""
        while len(self._begun) > lag:
            place = self._begun.popleft()
            logs = self._logs_of(place.batch // self._steps_in_a_call, waits)
            if logs is not None:
                yield place, self._own_loss(_loss_in(logs))

    def _logs_of(self, call: int, waits: bool) -> Logs | None:
        with self._arrival:
            self._arrival.wait_for(lambda: call in self._ended, _LONGEST_WAIT if waits else 0)
            return self._ended.pop(call, None)

    def _own_loss(self, logged: float) -> float:
        if not self._is_running_mean or not math.isfinite(logged):
            return logged
        loss = logged + self._count * (logged - self._mean)
        self._mean, self._count = logged, self._count + 1
        # The mean falls back after a batch that was skipped, or that rounding has swallowed.
        return logged if loss < 0 < logged else loss


def _loss_in(logs: Logs) -> float:
    """A GAN logs one for each net."""
    names = ["loss"] if "loss" in logs else [name for name in logs if "loss" in name.lower()]
    if not names:
        raise ValueError(
            'This callback watches the loss, so train_step must return an entry with "loss" in its '
            f"name. Received: {list(logs)}"
        )
    return sum(float(logs[name]) for name in names)


class Watcher(fitting.WatchesBatches):
    """The base of the two callbacks. `callbacks.py` joins it with each Keras's `Callback`."""

    async_safe = True  # Keras 3 may call `on_train_batch_end` from another thread.
    model: Model
    params: dict[str, Any] | None

    def __init__(self) -> None:
        super().__init__()
        hooks.spare_waiting_for_logs(self)
        self._position = 0
        self._has_begun = False

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self._trained = self.model  # On JAX, each use of that property fetches the model's state.
        self._host: KerasHost = hosts.of_model(self._trained)
        if self._host.backend.in_v1_graph():
            raise RuntimeError(f"{type(self).__name__} does not work in a v1 graph.")
        self._fit = fitting.fit_with(self)
        self._steps_in_a_call = self._host.steps_per_execution(self._trained)
        is_running_mean = self._host.is_stock(type(self._trained).train_step)
        self._losses = BatchLosses(is_running_mean, self._steps_in_a_call)
        self._epoch = 0
        self._has_begun = False

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        self._epoch = epoch
        self._losses.before_epoch()

    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        if self._fit is None:  # A loop of the user's own calls the callbacks.
            self.before_batch(batch)

    def before_batch(self, batch: int) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._build_model()
            self._before_first_batch()
        self._between_batches()
        self._losses.begin(Place(self._epoch, batch, self._position))
        self._position += self._steps_in_a_call

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._losses.end(batch, logs)

    def _before_first_batch(self) -> None:
        """By now, other callbacks have loaded any weights."""

    def _between_batches(self) -> None:
        raise NotImplementedError

    def _build_model(self) -> None:
        """On TensorFlow, the first step would make the weights and change them in one go."""
        if not self._trained.built and self._fit is not None:
            with holders.strategy_scope(self._trained):
                hooks.build_for_data(self._host.library, self._trained, self._fit.inputs)

    def _trainable(self) -> list[Variable]:
        """In Keras 2 a frozen layer's variables do not know it, and an unbuilt model raises."""
        try:
            return list(self._trained.trainable_variables)
        except ValueError:
            return []

    def _optimizers(self) -> list[ApiOptimizer]:
        """Those that train. Keras gives a GAN one more, which is never used."""
        everyone = holders.optimizers_of(self._trained)
        compiled = holders.optimizers_in(self._trained.optimizer)
        is_gan = len(everyone) - len(compiled) > 1
        return [each for each in everyone if not (is_gan and each in compiled)]

    def _trainers(self) -> list[Inner]:
        return [pair for each in self._optimizers() for pair in holders.trainers_in(each)]


def squared_norm(values: np.ndarray) -> float:
    flat = values.ravel().astype("float32", copy=False)
    with np.errstate(all="ignore"):
        return float(np.einsum("i,i", flat, flat))  # `dot` would wake threads, which then spin.
