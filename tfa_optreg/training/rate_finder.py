"""A range test: train briefly at a rising rate, and see where the loss falls fastest."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from tfa_optreg import hosts
from tfa_optreg.checks import Period, Positive, clean
from tfa_optreg.hosts import facade, holders
from tfa_optreg.hosts.base import Host, KerasHost
from tfa_optreg.hosts.facade import blueprint_of, is_ours
from tfa_optreg.hosts.stock import StockNode
from tfa_optreg.protocols import Config, Model, Optimizer, Varying, is_variable
from tfa_optreg.rules.traits import traits_of
from tfa_optreg.step import schedules
from tfa_optreg.step.saved_selectors import REFERENCE_RATE
from tfa_optreg.step.settings import MULTIPLIER, RATE

# In a smoothed loss, each earlier step counts this much less than the next.
_SMOOTHING = 0.8

# The rates of this many first steps are too low to matter, so their losses show the start.
_FIRST_STEPS = 10

# The loss has diverged once it has risen from its lowest by this many times its size at the start.
_DIVERGED = 4

# A lowest loss before this step is only noise.
_EARLIEST_BEST_STEP = 5


@dataclasses.dataclass(frozen=True)
class RangeTest:
    """What `find_learning_rate` has found.

    Attributes:
        rates: The rate of each step that was taken.
        losses: The loss of each step's batch, before that step. With accumulation, it is the mean
            over the step's batches.
    """

    rates: np.ndarray
    losses: np.ndarray

    @property
    def smoothed(self) -> np.ndarray:
        """The losses as a moving average."""
        return _smoothed(self.losses)

    @property
    def suggestion(self) -> float | None:
        """A tenth of the rate at the lowest smoothed loss, or None if the loss never fell."""
        best_step = np.nan_to_num(self.smoothed, nan=np.inf).argmin()
        return float(self.rates[best_step] / 10) if best_step >= _EARLIEST_BEST_STEP else None

    def plot(self, axes: Any = None) -> Any:
        """Draws the loss against the rate, and returns the axes. It needs matplotlib.

        Args:
            axes: The matplotlib axes to draw on. Defaults to those of a new figure.
        """
        import matplotlib.pyplot as plt

        if axes is None:
            _, axes = plt.subplots(layout="constrained")
        axes.plot(self.rates, self.losses, color="lightgray", label="each batch")
        axes.plot(self.rates, self.smoothed, label="smoothed")
        if self.suggestion is not None:
            label = f"suggestion: {self.suggestion:.2g}"
            axes.axvline(self.suggestion, color="black", linestyle=":", label=label)
        axes.set(xscale="log", xlabel="learning rate", ylabel="loss")
        lowest = np.nanmin(self.losses)
        start = np.nanmax(self.losses[:_FIRST_STEPS])
        fall = start - lowest
        if fall > 0:  # Otherwise a diverged end would flatten all else.
            axes.set_ylim(lowest - 0.1 * fall, start + 0.5 * fall)
        axes.legend()
        return axes


def find_learning_rate(
    model: Model,
    x: Any,
    y: Any = None,
    *,
    min_rate: float = 1e-6,
    max_rate: float = 10.0,
    steps: int = 100,
    verbose: int = 1,
    **fit_arguments: Any,
) -> RangeTest:
    """Trains briefly at a rising rate, and stops early once the loss diverges.

    A fresh optimizer with the arguments of the model's does the training. Afterwards the model and
    its own optimizer are as they were.

    Args:
        model: A compiled Keras model.
        x: The inputs or a dataset, as for `fit`.
        y: The targets, as for `fit`.
        min_rate: The rate of the first step.
        max_rate: The rate of the last step.
        steps: How many updates lead from the one to the other, in equal ratios.
        verbose: 0 hides the progress bar.
        **fit_arguments: Passed to `fit`, such as `batch_size`.

    Returns:
        A `RangeTest`, with the `suggestion`, the `rates` and `losses`, and `plot()`.
    """
    host = hosts.of_model(model)
    steps = clean("steps", steps, Period)
    lowest = clean("min_rate", min_rate, Positive)
    highest = clean("max_rate", max_rate, Positive)
    if lowest >= highest:
        raise ValueError(
            f"min_rate must be below max_rate. Received: min_rate={min_rate}, max_rate={max_rate}"
        )
    if getattr(model, "optimizer", None) is None:
        raise ValueError("Compile the model first.")
    if not model.built:
        model.evaluate(x, y, steps=1, verbose=0)

    sweep = _Sweep(np.geomspace(lowest, highest, steps), _batches_in_a_step(model.optimizer))
    callbacks = [*(fit_arguments.get("callbacks") or ()), _callback_for(sweep, host, verbose)]
    epochs = steps * sweep.batches_in_a_step  # Enough, even if each has only one batch.
    with _with_fresh_optimizer(model, host):
        model.fit(x, y, **fit_arguments | {"epochs": epochs, "verbose": 0, "callbacks": callbacks})
    return RangeTest(sweep.rates[: len(sweep.losses)], np.array(sweep.losses))


@dataclasses.dataclass
class _Sweep:
    """A range test in progress."""

    rates: np.ndarray
    batches_in_a_step: int
    losses: list[float] = dataclasses.field(default_factory=list)
    _batch_losses: list[float] = dataclasses.field(default_factory=list)

    def next_rate(self) -> float:
        return float(self.rates[len(self.losses)])

    def add_batch(self, loss: float) -> bool:
        """Gives whether this batch has completed a step."""
        self._batch_losses.append(loss)
        if len(self._batch_losses) < self.batches_in_a_step:
            return False
        self.losses.append(float(np.mean(self._batch_losses)))
        self._batch_losses.clear()
        return True

    def is_over(self) -> bool:
        if len(self.losses) == len(self.rates) or not math.isfinite(self.losses[-1]):
            return True
        if len(self.losses) <= _FIRST_STEPS:
            return False
        smoothed = _smoothed(np.array(self.losses))
        start = smoothed[:_FIRST_STEPS]
        size_at_start = max(abs(start.mean()), np.ptp(start))
        return bool(smoothed[-1] - smoothed.min() > _DIVERGED * size_at_start)


def _callback_for(sweep: _Sweep, host: KerasHost, verbose: int) -> object:
    progress = host.library.utils.Progbar(
        len(sweep.rates), verbose=verbose, stateful_metrics=["loss", "rate"]
    )

    class Sweep(host.library.callbacks.Callback):  # type: ignore[name-defined]
        def on_train_batch_begin(self, *_: Any, **__: Any) -> None:
            self.model.reset_metrics()  # Otherwise the logs hold the epoch's mean.
            self.model.optimizer.learning_rate = sweep.next_rate()

        def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
            rate = sweep.next_rate()
            if not sweep.add_batch(float(logs["loss"])):
                return
            is_over = sweep.is_over()
            shown = [("loss", sweep.losses[-1]), ("rate", rate)]
            progress.update(len(sweep.losses), shown, finalize=is_over)
            self.model.stop_training = is_over

    return Sweep()


def _smoothed(losses: np.ndarray) -> np.ndarray:
    averages = []
    for count in range(1, len(losses) + 1):
        ages = np.arange(count - 1, -1, -1)
        averages.append(np.average(losses[:count], weights=_SMOOTHING**ages))
    return np.array(averages)


@contextlib.contextmanager
def _with_fresh_optimizer(model: Model, host: KerasHost) -> Iterator[None]:
    """A scope at whose end the model is as it was. Its own optimizer is not touched."""
    own_optimizer = model.optimizer
    attributes = {name: getattr(model, name, None) for name in ("history", "train_function")}
    all_variables = [*model.variables, *getattr(model, "metrics_variables", ())]
    variables = [variable for variable in all_variables if is_variable(variable)]
    values = [host.backend.numpy(variable) for variable in variables]
    with holders.strategy_scope(model):
        fresh = _with_peak_rates(own_optimizer)
    try:
        model.optimizer = fresh
        model.train_function = None
        with host.one_step_at_a_time(model):
            yield
    finally:
        host.sync(model)
        model.optimizer = own_optimizer
        model.stop_training = False
        for name, attribute in attributes.items():
            setattr(model, name, attribute)
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)


# An optimizer in which nothing but the test changes the rate


def _with_peak_rates(optimizer: Optimizer) -> Optimizer:
    """A new optimizer like this one, with each schedule of a rate replaced by its peak.

    So groups keep their proportions.
    """
    return facade.remade(optimizer, _without_schedules)


def _batches_in_a_step(optimizer: Optimizer) -> int:
    """The longest cycle of accumulation in an optimizer, or in any inside it."""
    everywhere = [optimizer, *holders.optimizers_in(optimizer)]
    for outer in holders.ours(everywhere):
        everywhere += holders.inner_optimizers(outer)
    return max(getattr(each, "gradient_accumulation_steps", None) or 1 for each in everywhere)


def _without_schedules(optimizer: Optimizer, arguments: Config) -> Config:
    host = hosts.of_class(type(optimizer))
    assert host is not None
    changed = dict(arguments)
    if isinstance(arguments.get(RATE), dict):  # A stock optimizer's config of its schedule.
        changed[RATE] = _peak(host, StockNode(optimizer, hosts.keras(host.name)).given_rate())
    elif RATE in arguments:
        changed[RATE] = _peak(host, arguments[RATE])
    if arguments.get("lr_multipliers"):
        pairs = arguments["lr_multipliers"]
        changed["lr_multipliers"] = [[selector, _peak(host, factor)] for selector, factor in pairs]
    if arguments.get("overrides"):
        pairs = arguments["overrides"]
        changed["overrides"] = [[each, _overridden(optimizer, host, own)] for each, own in pairs]
    if not arguments.get(REFERENCE_RATE):  # Overridden rates must follow the test's.
        changed.pop(REFERENCE_RATE, None)
    for name in (*_own_schedule_arguments(optimizer), "decay"):
        if name in arguments:
            changed[name] = 0
    return changed


def _overridden(optimizer: Optimizer, host: Host, arguments: Config) -> Config:
    changed = dict(arguments)
    for name in arguments.keys() & {RATE, MULTIPLIER}:
        changed[name] = _peak(host, arguments[name])
    for name in arguments.keys() & set(_own_schedule_arguments(optimizer)):
        changed[name] = 0
    return changed


def _own_schedule_arguments(optimizer: Optimizer) -> tuple[str, ...]:
    if is_ours(optimizer):
        return traits_of(blueprint_of(optimizer).rule).rate_schedule_arguments
    return ("warmup_steps",)  # That of Keras's ScheduleFreeAdamW.


def _peak(host: Host, rate: Varying) -> float:
    """The highest value of a number, a variable, a callable or a schedule."""
    return schedules.peak(host.backend, rate)
