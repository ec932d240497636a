"""The callback that takes a run back to its last sound weights, and goes on at a lower rate."""

import collections
import math
import warnings
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tfa_optreg.checks import Count, clean
from tfa_optreg.hosts import holders, hooks
from tfa_optreg.hosts.base import ApiOptimizer
from tfa_optreg.hosts.facade import is_ours, stepper_of
from tfa_optreg.parts import losses
from tfa_optreg.protocols import Variable, is_function
from tfa_optreg.rules.auto import Course
from tfa_optreg.step import outside_changes, schedules
from tfa_optreg.step.node import Inner, Node, is_stepper
from tfa_optreg.step.state import Purpose, StateVariable
from tfa_optreg.training import forward
from tfa_optreg.training.watching import LAG, Logs, Place, Watcher, squared_norm

Sizes: TypeAlias = dict[Hashable, float]  # Each weight's root mean square, by its key.

# A loss is high at these multiples of the first one, and also once the run has lost all its gains.
_HIGH = 10.0
_HIGH_ON_PROBATION = 2.0
_TIMES_THAT_AT_COPY = 5.0
_PROBATION = 50  # In batches after a rescue.
_RECENT_BATCHES = 20
_CLIPPED_CROSSENTROPY = 16.0  # Keras clips probabilities, so such a loss cannot rise further.

_HIGH_IN_A_ROW = 3
_BAD_IN_A_ROW_IF_SKIPPED = 10
_LONG_EPOCH = 400  # What an epoch of unknown length is taken to have.

# The weights are to blame for high losses only if some variable has grown by the first factor. For
# NaN that the optimizer skips, and for too few high losses to go by, it takes the second.
_GROWTH = 1.5
_WILD_GROWTH = 10.0
_SMALLEST_SIZE = 0.1  # Biases grow from 0 in any run.

_FEWEST_BETWEEN_COPIES = 20
_MOST_BETWEEN_COPIES = 400
_UNTIL_SECOND_LOOK = 5
_RISE = 0.5  # No copy is taken while the loss is this much above that at the last one.

# The first rate at which a run does not explode is still too high to learn well.
_SECOND_CUT = 1 / 3
_UNTIL_SECOND_CUT = 12

_MOMENTA = ("m", "momentum")
_ARGUMENTS = (Purpose.RATE, Purpose.CHANGE, Purpose.HYPER)


class Rescued(NamedTuple):
    """One rescue.

    Attributes:
        epoch: Where the loss went wrong, from 0 as in Keras's callbacks.
        batch: The same, within that epoch.
        batches_lost: How far the run went back.
        rate_factor: What the rate was multiplied by.
    """

    epoch: int
    batch: int
    batches_lost: int
    rate_factor: float


class _Copy(NamedTuple):
    values: dict[Hashable, np.ndarray]
    sizes: Sizes
    first_loss: float
    recent_loss: float
    rates: list[float]
    has_been_tried: bool = False

    @property
    def is_proven(self) -> bool:
        """Whether any sound steps have led to it."""
        return not math.isnan(self.recent_loss)


class Rescue(Watcher):
    """Goes back to sound weights when the loss turns non-finite or explodes, and lowers the rate.

    It keeps one copy of the weights and the optimizer's state in the host's memory, and warns of
    each rescue. It works with Keras's own optimizers too, and takes the place of TerminateOnNaN.

    Args:
        tries: How many rescues one `fit` may take. The next failure puts the sound weights back,
            and raises a RuntimeError.

    Attributes:
        rescues: The latest `fit`'s, each with `epoch`, `batch`, `batches_lost` and `rate_factor`.
    """

    turn = -2  # No other callback should see weights that are about to be dropped.

    def __init__(self, tries: int = 10) -> None:
        super().__init__()
        self.tries: int = clean("tries", tries, Count)
        self.rescues: list[Rescued] = []

    def replaces(self, callback: object) -> bool:
        return type(callback).__name__ == "TerminateOnNaN"

    def on_train_begin(self, logs: Logs | None = None) -> None:
        super().on_train_begin(logs)
        library = self._host.library
        if self._host.backend.name == "torch" and hooks.has_other_processes(library, self._trained):
            raise RuntimeError(
                "Rescue needs one loss for all processes, which PyTorch's do not log."
            )
        self.rescues = []
        self._classifies = losses.is_classification(self._trained)
        self._copy: _Copy | None = None
        self._sizes_at_look: Sizes = {}
        self._ceilings: list[tuple[ApiOptimizer, float]] = []
        self._latest = Place(0, 0, self._position)  # That of the last loss that was judged.
        self._first_loss = self._recent_loss = math.nan
        self._last_losses: collections.deque[float] = collections.deque(maxlen=_UNTIL_SECOND_LOOK)
        self._bad: list[tuple[Place, float]] = []  # The latest losses, if they are bad.
        self._started_at = self._copied_at = self._next_copy = self._position
        self._second_cut_at = math.inf

    def _before_first_batch(self) -> None:
        self._host.sync(self._trained)
        for optimizer in holders.ours(self._optimizers()):  # This applies any load that waits.
            holders.node_of(optimizer, self._trainable())
        steppers = holders.rule_steppers_of(self._trained)
        self._skips = any(stepper.settings.options.skips for stepper in steppers)

    def _between_batches(self) -> None:
        is_copy_due = self._position >= self._next_copy
        self._judge(self._losses.take(0 if is_copy_due else LAG))
        if is_copy_due and not self._bad:
            self._copy_if_sound()
        if self._position >= self._second_cut_at and not self._bad:
            self._second_cut_at = math.inf
            self._lower_rates(_SECOND_CUT)
            *earlier, latest = self.rescues
            self.rescues = [*earlier, latest._replace(rate_factor=latest.rate_factor * _SECOND_CUT)]
        if self._ceilings:
            self._hold_rates_down()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._judge(self._losses.take(0, waits=False))
        if self._copy is None:
            return
        sizes = self._measure()  # Other callbacks are about to save the weights.
        if self._bad and _has_grown(self._copy.sizes, sizes, _WILD_GROWTH):
            self._rescue(*self._bad[0])
        elif not _are_finite(sizes):  # ReLU may hide a NaN from the loss.
            self._rescue(self._latest, loss=None)

    def on_train_end(self, logs: Logs | None = None) -> None:
        """No further loss will tell whether the bad ones would have passed."""
        if self._bad and self._blames_weights():
            self._rescue(*self._bad[0])

    def after_fit(self) -> None:
        self._copy = None

    # Judging

    def _judge(self, own_losses: Iterable[tuple[Place, float]]) -> None:
        for place, loss in own_losses:
            self._latest = place
            if math.isnan(self._first_loss) and math.isfinite(loss):
                # A loss that only `train_step` knows may pass 0, as a GAN's does.
                least = 0.0 if losses.names_in(self._trained) else 1.0
                self._first_loss = self._recent_loss = max(abs(loss), least)
            if -math.inf < loss <= self._limit_at(place):
                self._recent_loss += (abs(loss) - self._recent_loss) / _RECENT_BATCHES
                self._last_losses.append(abs(loss))
                self._bad.clear()
                continue
            self._bad.append((place, loss))
            if self._has_failed(loss):
                self._rescue(*self._bad[0])

    def _limit_at(self, place: Place) -> float:
        on_probation = bool(self.rescues) and self._is_early(place)
        highest = self._first_loss * (_HIGH_ON_PROBATION if on_probation else _HIGH)
        if self._classifies and self._first_loss < _CLIPPED_CROSSENTROPY:
            highest = min(highest, math.sqrt(self._first_loss * _CLIPPED_CROSSENTROPY))
        if self._copy is None or not self._copy.is_proven:
            return highest
        without_gains = max(_TIMES_THAT_AT_COPY * self._copy.recent_loss, self._first_loss)
        return min(without_gains, highest)

    def _has_failed(self, loss: float) -> bool:
        """A bad loss is the data's doing if it passes, or if the weights have not grown."""
        if not self._skips and not math.isfinite(loss):
            return True
        if len(self._bad) % (_BAD_IN_A_ROW_IF_SKIPPED if self._skips else _HIGH_IN_A_ROW):
            return False
        if self._blames_weights():
            return True
        if math.isfinite(loss):
            self._first_loss = self._recent_loss = max(loss, self._first_loss)
            self._bad.clear()
        return len(self._bad) > self._batches_in_an_epoch() / 2  # Bad data would have passed.

    def _batches_in_an_epoch(self) -> int:
        return (self.params or {}).get("steps") or _LONG_EPOCH

    def _blames_weights(self) -> bool:
        high = sum(math.isfinite(loss) for _, loss in self._bad)
        growth = _WILD_GROWTH if high < _HIGH_IN_A_ROW else _GROWTH
        return self._copy is not None and _has_grown(self._copy.sizes, self._measure(), growth)

    def _is_early(self, place: Place) -> bool:
        return place.position - self._started_at < _PROBATION

    # The copy

    def _weights(self) -> list[Variable]:
        """Those that training changes."""
        return self._trainable() + forward.written(self._host, self._trained)

    def _state(self) -> list[tuple[Node, StateVariable]]:
        """Without the rate, and without the end that `fit` has told Auto."""
        found = []
        for optimizer in self._optimizers():
            root = stepper_of(optimizer) if is_ours(optimizer) else holders.node_of(optimizer)
            for node in root.tree():
                course = Course._fields if is_stepper(node) and node.planner else ()
                state = [each for each in node.state_variables() if each.name not in course]
                found += [(node, each) for each in state if each.purpose not in _ARGUMENTS]
        return found

    def _measure(self) -> Sizes:
        """Batch norm's statistics only have to be finite."""
        self._host.sync(self._trained)
        backend = self._host.backend
        sizes = {}
        for weight in self._weights():
            values = backend.numpy(weight)
            size = math.sqrt(squared_norm(values) / max(values.size, 1))
            is_judged = getattr(weight, "trainable", False) or not math.isfinite(size)
            sizes[backend.key(weight)] = size if is_judged else 0.0
        return sizes

    def _copy_if_sound(self) -> None:
        """The last step may have blown the weights up. After growth, the next losses must tell."""
        if self._is_rising():
            self._next_copy = self._position + _UNTIL_SECOND_LOOK
            return
        sizes = self._measure()
        if not _are_finite(sizes):
            self._rescue(self._latest, loss=None)
            return
        earlier, self._sizes_at_look = self._sizes_at_look, sizes
        if self._copy and _has_grown(earlier, sizes, _GROWTH):
            self._next_copy = self._position + _UNTIL_SECOND_LOOK
        elif sizes:  # A model that only its first batch builds has none yet.
            self._take_copy(sizes)

    def _is_rising(self) -> bool:
        """An explosion may begin slowly. A rise that lasts for several copies is the new usual."""
        if self._copy is None or not self._last_losses:
            return False
        copies_due = (self._position - self._copied_at) / self._batches_between_copies()
        allowed = self._copy.recent_loss * (1 + _RISE) ** min(copies_due, 100)
        return bool(np.mean(self._last_losses) > allowed)

    def _take_copy(self, sizes: Sizes) -> None:
        backend = self._host.backend
        values = self._copy.values if self._copy else {}  # In place, so that there are never two.
        for variable in [*self._weights(), *(listed.variable for _, listed in self._state())]:
            values[backend.key(variable)] = backend.numpy(variable)
        self._copy = _Copy(values, sizes, self._first_loss, self._recent_loss, self._rates())
        self._copied_at = self._position
        self._next_copy = self._position + self._batches_between_copies()

    def _batches_between_copies(self) -> int:
        """A tenth of the run, or of what has been seen of it."""
        params = self.params or {}
        planned = (params.get("epochs") or 1) * (params.get("steps") or 0)
        tenth = max(planned, self._position) // 10
        return min(max(tenth, _FEWEST_BETWEEN_COPIES), _MOST_BETWEEN_COPIES)

    def _go_back(self, copy: _Copy) -> None:
        self._host.sync(self._trained)
        backend = self._host.backend
        state = self._state()
        for variable in [*self._weights(), *(listed.variable for _, listed in state)]:
            if backend.key(variable) in copy.values:
                backend.set_value(variable, copy.values[backend.key(variable)])
        self._reset([pair for pair in state if backend.key(pair[1].variable) not in copy.values])
        if copy.has_been_tried:  # SGD's momentum holds the old rate, whatever the new one is.
            self._reset([pair for pair in state if pair[1].name in _MOMENTA])
        for root in holders.steppers_of(self._trained):
            outside_changes.mark(root)
        self._trained.reset_metrics()
        self._losses.restart()
        self._sizes_at_look = copy.sizes
        self._first_loss, self._recent_loss = copy.first_loss, copy.recent_loss
        self._last_losses.clear()
        self._copy = copy._replace(has_been_tried=True)

    def _reset(self, state: Sequence[tuple[Node, StateVariable]]) -> None:
        """To the values that a new optimizer has."""
        for node in dict.fromkeys(node for node, _ in state):
            if not node.is_ours:
                node.build(self._trained.trainable_variables)  # So that it knows whose is whose.
            chosen = {id(listed.variable) for owner, listed in state if owner is node}
            node.reset([each for each in node.state_variables() if id(each.variable) in chosen])

    # Rescuing

    def _rescue(self, place: Place, loss: float | None) -> None:
        """`loss` is None if the losses were sound, and the weights are not."""
        if self._copy is None:
            raise RuntimeError(
                "Rescue found no sound weights to keep: they hold NaN or infinity. Begin with a "
                "model that is built, as by keras.Input, and whose weights are finite."
            )
        what = _in_words(place, loss)
        has_exploded = loss is not None and math.isfinite(loss)
        is_sudden = not has_exploded and place.position - self._started_at >= _HIGH_IN_A_ROW
        is_far_too_high = (self._is_early(place) or self._copy.has_been_tried) and not is_sudden
        factor = min(0.1 if is_far_too_high else 0.5, self._factor_to_rates_of(self._copy))
        lost = self._position - self._copied_at
        self._go_back(self._copy)
        if len(self.rescues) >= self.tries:
            raise RuntimeError(
                f"{what}, and Rescue has used its {self.tries} tries. The model has the last sound "
                "weights. Look for NaN and wild values in the data, and for a log, root or "
                "division that can fail. tfa_optreg.callbacks.TrainingReport() shows where."
            )
        self.rescues.append(Rescued(place.epoch, place.batch, lost, factor))
        rates = ", ".join(f"{rate:.3g}" for rate in self._lower_rates(factor))
        self._second_cut_at = self._position + _UNTIL_SECOND_CUT if is_far_too_high else math.inf
        done = f"Rescue went back {lost:,} batches, in try {len(self.rescues)} of {self.tries}."
        if rates:
            done += f" The rate is now {rates}"
            done += ", and if that holds, a third of it." if is_far_too_high else "."
        if is_sudden and not self._skips:
            done += ' If the data holds NaN, "auto" or skip_nonfinite=True is the cure.'
        warnings.warn(f"{what}. {done}", stacklevel=2)
        self._renew_patience(math.ceil(lost / self._batches_in_an_epoch()))
        self._bad.clear()
        self._started_at = self._copied_at = self._position
        self._next_copy = self._position + self._batches_between_copies()

    def _renew_patience(self, epochs_lost: int) -> None:
        """The run needs that long to be as good as it was."""
        stock = self._host.library.callbacks
        for callback in [] if self._fit is None else self._fit.callbacks:
            if isinstance(callback, stock.EarlyStopping | stock.ReduceLROnPlateau):
                callback.wait = -epochs_lost

    # Rates

    def _trainers_with_rates(self) -> list[Inner]:
        return [each for each in self._trainers() if each.node.given_rate() is not None]

    def _rates(self) -> list[float]:
        self._host.sync(self._trained)
        return [
            float(node.backend.numpy(node.next_rate())) for _, node in self._trainers_with_rates()
        ]

    def _factor_to_rates_of(self, copy: _Copy) -> float:
        """Where a schedule has raised a rate since, only the earlier one is known to be safe."""
        pairs = zip(copy.rates, self._rates(), strict=True)
        factors = [old / new for old, new in pairs if copy.is_proven and 0 < old < new]
        return min(factors, default=1.0)

    def _lower_rates(self, factor: float) -> list[float]:
        """Gives the new ones."""
        self._host.sync(self._trained)
        for _, node in self._trainers_with_rates():
            node.scale_rate(factor)
            if not node.is_ours and is_function(node.given_rate()):  # The trace has the old one.
                self._trained.make_train_function(force=True)
        rates = self._rates()
        pairs = zip(self._trainers_with_rates(), rates, strict=True)
        self._ceilings = [
            (each.optimizer, rate) for each, rate in pairs if not schedules.has_schedule(each.node)
        ]
        return rates

    def _hold_rates_down(self) -> None:
        """A callback such as LearningRateScheduler would put the failed rate back."""
        self._host.sync(self._trained)
        for optimizer, ceiling in self._ceilings:
            if self._host.backend.numpy(optimizer.learning_rate) > ceiling:
                optimizer.learning_rate = ceiling


def _in_words(place: Place, loss: float | None) -> str:
    if loss is None:
        return f"The weights held NaN or infinity after {place}"
    return f"The loss {'exploded to' if math.isfinite(loss) else 'became'} {loss:.3g} at {place}"


def _are_finite(sizes: Sizes) -> bool:
    return all(map(math.isfinite, sizes.values()))


def _has_grown(earlier: Sizes, sizes: Sizes, factor: float) -> bool:
    limits = {key: factor * max(size, _SMALLEST_SIZE) for key, size in earlier.items()}
    return not all(sizes[key] <= limit for key, limit in limits.items())
