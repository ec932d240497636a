"""A range test: train briefly at a rising rate, and see where the loss falls fastest."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from tfa_optreg import hosts
from tfa_optreg.hosts.host import KerasHost
from tfa_optreg.rules.arguments import Period, Positive, clean
from tfa_optreg.training import plain_rates

_SMOOTHING = 0.8
_DIVERGED = 4  # Times the fall so far, above the first loss.


@dataclasses.dataclass(frozen=True)
class RangeTest:
    """Attributes:
    rates: The rate of each step that was taken.
    losses: The loss of each step's batch, before that step. With accumulation, the mean over its batches.
    """

    rates: np.ndarray
    losses: np.ndarray

    @property
    def smoothed(self) -> np.ndarray:
        weights = [_SMOOTHING ** np.arange(index, -1, -1) for index in range(len(self.losses))]
        return np.array([np.average(self.losses[: len(part)], weights=part) for part in weights])

    @property
    def suggestion(self) -> float | None:
        """A tenth of the rate at the lowest smoothed loss, or None if the loss never fell."""
        smoothed = np.nan_to_num(self.smoothed, nan=np.inf)
        return float(self.rates[smoothed.argmin()] / 10) if smoothed.argmin() >= 5 else None

    def plot(self, axes: Any = None) -> Any:
        """Draws the loss against the rate, and returns the axes. Needs matplotlib."""
        import matplotlib.pyplot as plt

        axes = axes or plt.subplots(layout="constrained")[1]
        axes.plot(self.rates, self.losses, color="lightgray", label="each batch")
        axes.plot(self.rates, self.smoothed, label="smoothed")
        if self.suggestion is not None:
            axes.axvline(
                self.suggestion,
                color="black",
                linestyle=":",
                label=f"suggestion: {self.suggestion:.2g}",
            )
        low, first = np.nanmin(self.losses), np.nanmax(self.losses[:10])
        axes.set(xscale="log", xlabel="learning rate", ylabel="loss")
        if first > low:
            axes.set_ylim(low - 0.1 * (first - low), first + 0.5 * (first - low))
        axes.legend()
        return axes


def find_learning_rate(
    model: Any,
    x: Any,
    y: Any = None,
    *,
    min_rate: float = 1e-6,
    max_rate: float = 10.0,
    steps: int = 100,
    verbose: int = 1,
    **fit_arguments: Any,
) -> RangeTest:
    """Trains a compiled model for `steps` updates at a rate that rises from `min_rate` to `max_rate`.

    It stops early once the loss diverges. A fresh optimizer with the arguments of the model's does the training, and
    afterwards the weights are as they were. The data and further arguments, such as `batch_size`, go to `fit`.
    """
    host, steps = hosts.of_model(model), clean("steps", steps, Period)
    low, high = clean("min_rate", min_rate, Positive), clean("max_rate", max_rate, Positive)
    if low >= high:
        raise ValueError(
            f"min_rate must be below max_rate. Received: min_rate={min_rate}, max_rate={max_rate}"
        )
    if getattr(model, "optimizer", None) is None:
        raise ValueError("Compile the model first.")
    if not model.built:
        model.evaluate(x, y, steps=1, verbose=0)
    rates, losses = np.geomspace(low, high, steps), []  # type: ignore[var-annotated]
    batches_in_a_step, batch_losses = plain_rates.batches_in_a_step(model.optimizer), []
    progress = host.library.utils.Progbar(steps, verbose=verbose, stateful_metrics=["loss", "rate"])

    class Sweep(host.library.callbacks.Callback):  # type: ignore[name-defined]
        def on_train_batch_begin(self, *_: Any, **__: Any) -> None:
            self.model.reset_metrics()  # Otherwise the logs hold the epoch's mean.
            self.model.optimizer.learning_rate = float(rates[len(losses)])

        def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
            batch_losses.append(float(logs["loss"]))
            if len(batch_losses) < batches_in_a_step:
                return
            losses.append(float(np.mean(batch_losses)))
            batch_losses.clear()
            smoothed = RangeTest(rates, np.array(losses)).smoothed
            rise, size = (
                smoothed[-1] - smoothed.min(),
                max(abs(smoothed[:10].mean()), np.ptp(smoothed[:10])),
            )
            is_over = (
                len(losses) == steps
                or not math.isfinite(losses[-1])
                or (len(losses) > 10 and rise > _DIVERGED * size)
            )
            progress.update(
                len(losses),
                [("loss", losses[-1]), ("rate", rates[len(losses) - 1])],
                finalize=is_over,
            )
            self.model.stop_training = is_over

    with _borrowed(model, host):
        callbacks = [*(fit_arguments.pop("callbacks", None) or ()), Sweep()]
        epochs = steps * batches_in_a_step  # Enough, even if each has one batch.
        model.fit(x, y, **fit_arguments | {"epochs": epochs, "verbose": 0, "callbacks": callbacks})
    return RangeTest(rates[: len(losses)], np.array(losses))


@contextlib.contextmanager
def _borrowed(model: Any, host: KerasHost) -> Iterator[None]:
    """Gives the model a fresh optimizer for a while. Its own is not touched."""
    optimizer, kept = (
        model.optimizer,
        {name: getattr(model, name, None) for name in ("history", "train_function")},
    )
    variables = [
        v
        for v in (*model.variables, *getattr(model, "metrics_variables", ()))
        if hasattr(v, "assign")
    ]
    values = list(map(host.runtime.numpy, variables))
    with (
        model.distribute_strategy.scope()
        if getattr(model, "distribute_strategy", None)
        else contextlib.nullcontext()
    ):
        fresh = plain_rates.with_peak_rates(optimizer)
    try:
        model.optimizer, model.train_function = fresh, None
        with host.one_step_at_a_time(model):
            yield
    finally:
        host.sync(model)
        model.optimizer, model.stop_training = optimizer, False
        for name, value in kept.items():
            setattr(model, name, value)
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)
