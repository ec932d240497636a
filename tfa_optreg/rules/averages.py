from dataclasses import dataclass

from tfa_optreg import ops
from tfa_optreg.checks import Count, NonNegative, Period, Rate, Share
from tfa_optreg.ops import Array
from tfa_optreg.rules.base import Slot, State, WrapperRule
from tfa_optreg.rules.pieces import running_mean
from tfa_optreg.rules.traits import traits


@dataclass(frozen=True)
class AveragedOptimizerWrapper(WrapperRule):
    """Keeps an average of the weights that another optimizer trains.

    Subclasses define `average_op`.

    Args:
        optimizer: The inner optimizer, which trains the weights, or its name.
    """

    def slots(self) -> list[Slot]:
        return [Slot("average", initial="weight")]

    def for_evaluation(self, weight: Array, state: State, step: Array) -> tuple[Array, State]:
        return ops.where(step > 0, state["average"], weight), {}


@dataclass(frozen=True)
class MovingAverage(AveragedOptimizerWrapper):
    """Keeps an exponential moving average of the weights that another optimizer trains.

        average = d * average + (1 - d) * w

    Polyak and Juditsky, 1992, https://doi.org/10.1137/0330046

    Args:
        average_decay: The decay d, where none of the other arguments lowers it.
        num_updates: If given, d is capped at (1 + num_updates) / (10 + num_updates).
        start_step: For this many steps d is 0, so the average is the weights themselves.
        dynamic_decay: If True, d is capped at (1 + n) / (10 + n), where n is the number of steps
            since `start_step`.
    """

    average_decay: Share = 0.99
    num_updates: Rate | None = None
    start_step: Count = 0
    dynamic_decay: bool = False

    def update(
        self, weight: Array, gradient: Array, state: State, step: Array
    ) -> tuple[Array, State]:
        since_start = self.optimizer_step(step) - self.start_step
        # A variable that joined after `start_step` counts from its own first step.
        elapsed = ops.minimum(since_start, step) - 1
        decay = self.average_decay
        if self.num_updates is not None:
            decay = ops.minimum(decay, (1 + self.num_updates) / (10 + self.num_updates))
        if self.dynamic_decay:
            decay = ops.minimum(decay, (1 + elapsed) / (10 + elapsed))
        decay = ops.where(elapsed < 0, 0.0, decay)
        return weight, {"average": running_mean(state["average"], weight, decay)}


@traits(shared_arguments=("start_averaging", "average_period"))
@dataclass(frozen=True)
class SWA(AveragedOptimizerWrapper):
    """Keeps the plain mean of regular snapshots of the weights that another optimizer trains.

        after steps start_averaging + 1 + n * average_period:  average = (n * average + w) / (n + 1)

    Izmailov et al., 2018, https://arxiv.org/abs/1803.05407

    Args:
        start_averaging: The number of steps to leave out. The first snapshot follows the next one.
        average_period: The number of steps from one snapshot to the next.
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
        earlier_snapshots = (step - 1) / self.average_period
        decay = earlier_snapshots / (earlier_snapshots + 1)
        return weight, {"average": running_mean(state["average"], weight, decay)}


@dataclass(frozen=True)
class KerasAverage(AveragedOptimizerWrapper):
    """The moving average of the weights that Keras's `use_ema` keeps.

    Args:
        momentum: The decay of the average.
        overwrite_frequency: If given, the average replaces the weights every this many steps.
        copies_first: If True, the average starts from the weights after the first step, as in Keras
            3. If False, it starts from those before it, as in Keras 2.
    """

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
            overwrites = ops.equal(self.optimizer_step(step) % self.overwrite_frequency, 0)
            weight = ops.where(overwrites, average, weight)
        return weight, {"average": average}
