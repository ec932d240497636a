from dataclasses import dataclass

from tfa_optreg import ops
from tfa_optreg.checks import Count, NonNegative, Period, Rate, Share
from tfa_optreg.ops import Array
from tfa_optreg.rules.base import Slot, State, WrapperRule
from tfa_optreg.rules.pieces import running_mean


@dataclass(frozen=True)
class AveragedOptimizerWrapper(WrapperRule):
    """Keeps an average of the weights that another optimizer trains. Subclasses define `average_op`."""

    def slots(self) -> list[Slot]:
        return [Slot("average", initial="weight")]

    def for_evaluation(self, weight: Array, state: State, step: Array) -> tuple[Array, State]:
        return ops.where(step > 0, state["average"], weight), {}


@dataclass(frozen=True)
class MovingAverage(AveragedOptimizerWrapper):
    """Keeps an exponential moving average of the weights that another optimizer trains.

        average = d * average + (1 - d) * w

    d is 0 before `start_step`, and then `average_decay`. It is capped at (1 + n) / (10 + n), where n is
    `num_updates`, and with `dynamic_decay` also where n is the number of steps since `start_step`.

    Polyak and Juditsky, 1992, https://doi.org/10.1137/0330046
    """

    average_decay: Share = 0.99
    num_updates: Rate | None = None
    start_step: Count = 0
    dynamic_decay: bool = False

    def update(
        self, weight: Array, gradient: Array, state: State, step: Array
    ) -> tuple[Array, State]:
        elapsed, decay = (
            ops.minimum(self.optimizer_step(step) - self.start_step, step) - 1,
            self.average_decay,
        )
        if self.num_updates is not None:
            decay = ops.minimum(decay, (1 + self.num_updates) / (10 + self.num_updates))
        if self.dynamic_decay:
            decay = ops.minimum(decay, (1 + elapsed) / (10 + elapsed))
        return weight, {
            "average": running_mean(state["average"], weight, ops.where(elapsed < 0, 0.0, decay))
        }


@dataclass(frozen=True)
class SWA(AveragedOptimizerWrapper):
    """Keeps the plain mean of regular snapshots of the weights that another optimizer trains.

        after steps start_averaging + 1 + n * average_period:  average = (n * average + w) / (n + 1)

    Izmailov et al., 2018, https://arxiv.org/abs/1803.05407
    """

    start_averaging: Count = 0
    average_period: Period = 10

    def delay(self) -> int:
        return self.start_averaging

    def is_due(self, step: Array) -> Array:
        return ops.equal((step - 1) % self.average_period, 0)

    def update(
        self, weight: Array, gradient: Array, state: State, step: Array
    ) -> tuple[Array, State]:
        snapshots = (step - 1) / self.average_period
        return weight, {
            "average": running_mean(state["average"], weight, snapshots / (snapshots + 1))
        }


@dataclass(frozen=True)
class KerasAverage(AveragedOptimizerWrapper):
    """What `use_ema` does. Keras 3 starts from the weights after the first step, Keras 2 from those before."""

    momentum: NonNegative = 0.99
    overwrite_frequency: Period | None = None
    copies_first: bool = True

    def update(
        self, weight: Array, gradient: Array, state: State, step: Array
    ) -> tuple[Array, State]:
        average = running_mean(state["average"], weight, self.momentum)
        if self.copies_first:
            average = ops.where(step > 1, average, weight)
        if self.overwrite_frequency is not None:
            weight = ops.where(
                ops.equal(self.optimizer_step(step) % self.overwrite_frequency, 0), average, weight
            )
        return weight, {"average": average}
