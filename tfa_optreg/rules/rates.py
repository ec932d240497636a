"""The learning-rate schedules that Keras lacks. `step` counts from 0."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from tfa_optreg import ops
from tfa_optreg.checks import Count, InRange, NonNegative, Period, Positive, Rate
from tfa_optreg.ops import Array
from tfa_optreg.protocols import takes_step
from tfa_optreg.rules.fields import Checked


def _progress(step: Array, start: float, length: float) -> Array:
    """From 0 at `start` to 1 after `length` steps."""
    if length == 0:
        return ops.cast(step >= start, ops.dtype(step))
    return ops.clip((step - start) / length, 0.0, 1.0)


def _cosine(progress: Array) -> Array:
    return (1 - ops.cos(math.pi * progress)) / 2


def _between(start: Array, end: Array, share: Array) -> Array:
    return start * (1 - share) + end * share


@dataclass(frozen=True)
class WarmupStableDecay(Checked):
    """Rises in a line from `initial` to `peak`, stays there, and falls to `final`.

    Hagele et al., 2024, https://arxiv.org/abs/2405.18392

    Args:
        peak: The rate after the warm-up.
        warmup_steps: The number of steps over which the rate rises.
        stable_steps: The number of steps for which it then stays at `peak`.
        decay_steps: The number of steps over which it then falls.
        initial: The rate at the start of the warm-up.
        final: The rate after the fall.
        decay_shape: "linear", "cosine" or "sqrt", which falls as 1 - sqrt(progress).
    """

    peak: NonNegative
    warmup_steps: Count
    stable_steps: Count
    decay_steps: Count
    initial: NonNegative = 0.0
    final: NonNegative = 0.0
    decay_shape: Literal["linear", "cosine", "sqrt"] = "linear"

    def rate(self, step: Array) -> Array:
        rising = _between(self.initial, self.peak, _progress(step, 0, self.warmup_steps))
        fallen = _progress(step, self.warmup_steps + self.stable_steps, self.decay_steps)
        if self.decay_shape == "cosine":
            fallen = _cosine(fallen)
        elif self.decay_shape == "sqrt":
            fallen = ops.sqrt(fallen)
        return _between(rising, self.final, fallen)


@dataclass(frozen=True)
class OneCycle(Checked):
    """Rises along a cosine to `peak`, then falls along a cosine to far below its start.

    The arguments and numbers are those of PyTorch's OneCycleLR, without its cycle of momentum.

    Smith and Topin, 2017, https://arxiv.org/abs/1708.07120

    Args:
        peak: The highest rate.
        total_steps: The number of steps in the rise and the fall together.
        pct_start: The share of those steps in which the rate rises.
        div_factor: The rate starts at `peak / div_factor`.
        final_div_factor: The rate ends at `peak / div_factor / final_div_factor`.
    """

    peak: NonNegative
    total_steps: Period
    pct_start: Annotated[float, InRange(0, 1)] = 0.3
    div_factor: Positive = 25.0
    final_div_factor: Positive = 1e4

    def rate(self, step: Array) -> Array:
        initial = self.peak / self.div_factor
        final = initial / self.final_div_factor
        # With less than one step to rise in, this is negative: the run starts past its peak.
        peak_step = self.pct_start * self.total_steps - 1
        risen = _cosine(_progress(step, 0, max(peak_step, 0)))
        rising = _between(initial, self.peak, risen)
        falling_steps = self.total_steps - 1 - peak_step
        fallen = _cosine(_progress(step, peak_step, falling_steps))
        fallen = ops.where(step > peak_step, fallen, 0.0)
        return _between(rising, final, fallen)


@dataclass(frozen=True)
class InverseSqrtDecay(Checked):
    """Rises in a line to `peak`, and then is `peak * sqrt(warmup_steps / step)`.

    Vaswani et al., 2017, https://arxiv.org/abs/1706.03762

    Args:
        peak: The rate after the warm-up.
        warmup_steps: The number of steps over which the rate rises from 0. With 0 it starts at
            `peak`, and falls as it would with 1.
    """

    peak: NonNegative
    warmup_steps: Count

    def rate(self, step: Array) -> Array:
        peak_step = max(self.warmup_steps, 1)
        risen = _progress(step, 0, self.warmup_steps)
        decay = ops.sqrt(peak_step / ops.maximum(step, float(peak_step)))
        return self.peak * risen * decay


@dataclass(frozen=True)
class WarmUp(Checked):
    """Rises in a line from `initial` to where `schedule` starts, and then follows it.

    Args:
        schedule: A schedule or a number. Its step 0 comes at the end of the warm-up.
        warmup_steps: The number of steps over which the rate rises.
        initial: The rate at the start of the warm-up.
    """

    schedule: Rate
    warmup_steps: Count
    initial: NonNegative = 0.0

    def rate(self, step: Array) -> Array:
        target = self.schedule
        if callable(self.schedule):
            steps_after_warmup: Any = ops.maximum(step - self.warmup_steps, 0.0)
            # Adding 0 * step makes an array of a schedule's result that is a plain number.
            target = ops.cast(self.schedule(steps_after_warmup) + 0 * step, "float32")
        return _between(self.initial, target, _progress(step, 0, self.warmup_steps))


@dataclass(frozen=True)
class Scaled(Checked):
    """Another schedule times a factor. `Rescue` lowers that of Keras's own optimizers in this way.

    Args:
        schedule: A schedule or a number.
        factor: What its rates are multiplied by.
    """

    schedule: Rate
    factor: NonNegative

    def rate(self, step: Array) -> Array:
        rate: Any = self.schedule
        if callable(rate):
            rate = rate(step) if takes_step(rate) else rate()
        return self.factor * ops.cast(rate + 0 * step, "float32")
