"""The learning-rate schedules that Keras lacks. `step` counts from 0."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from tfa_optreg import ops
from tfa_optreg.checks import Count, InRange, NonNegative, Period, Positive, Rate
from tfa_optreg.fields import Checked
from tfa_optreg.ops import Array


def _progress(step: Array, start: float, length: float) -> Array:
    """From 0 at `start` to 1 after `length` steps."""
    return (
        ops.clip((step - start) / length, 0.0, 1.0)
        if length
        else ops.cast(step >= start, ops.dtype(step))
    )


def _cosine(progress: Array) -> Array:
    return (1 - ops.cos(math.pi * progress)) / 2


def _between(start: Array, end: Array, share: Array) -> Array:
    return start * (1 - share) + end * share


@dataclass(frozen=True)
class WarmupStableDecay(Checked):
    """Rises in a line from `initial` to `peak`, stays there, and falls to `final`.

    `decay_shape` is "linear", "cosine" or "sqrt", which falls as 1 - sqrt(progress).

    Hagele et al., 2024, https://arxiv.org/abs/2405.18392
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
        shaped = {"linear": lambda x: x, "cosine": _cosine, "sqrt": ops.sqrt}[self.decay_shape]
        return _between(rising, self.final, shaped(fallen))


@dataclass(frozen=True)
class OneCycle(Checked):
    """Rises along a cosine from `peak / div_factor` to `peak`, then falls to `final_div_factor` below its start.

    The arguments and numbers are those of PyTorch's OneCycleLR, without its cycle of momentum.

    Smith and Topin, 2017, https://arxiv.org/abs/1708.07120
    """

    peak: NonNegative
    total_steps: Period
    pct_start: Annotated[float, InRange(0, 1)] = 0.3
    div_factor: Positive = 25.0
    final_div_factor: Positive = 1e4

    def rate(self, step: Array) -> Array:
        initial = self.peak / self.div_factor
        top = self.pct_start * self.total_steps - 1  # Below 0 if the run starts past its peak.
        rising = _between(initial, self.peak, _cosine(_progress(step, 0, max(top, 0))))
        fallen = ops.where(
            step > top, _cosine(_progress(step, top, self.total_steps - 1 - top)), 0.0
        )
        return _between(rising, initial / self.final_div_factor, fallen)


@dataclass(frozen=True)
class InverseSqrtDecay(Checked):
    """Rises in a line to `peak`, and then is `peak * sqrt(warmup_steps / step)`.

    Vaswani et al., 2017, https://arxiv.org/abs/1706.03762
    """

    peak: NonNegative
    warmup_steps: Count

    def rate(self, step: Array) -> Array:
        top = max(self.warmup_steps, 1)
        return (
            self.peak
            * _progress(step, 0, self.warmup_steps)
            * ops.sqrt(top / ops.maximum(step, float(top)))
        )


@dataclass(frozen=True)
class WarmUp(Checked):
    """Rises in a line from `initial` to where `schedule` starts, and then follows it from its step 0.

    `schedule` may also be a number.
    """

    schedule: Rate
    warmup_steps: Count
    initial: NonNegative = 0.0

    def rate(self, step: Array) -> Array:
        later: Any = ops.maximum(step - self.warmup_steps, 0.0)
        after = (
            ops.cast(self.schedule(later) + 0 * step, "float32")
            if callable(self.schedule)
            else self.schedule
        )
        return _between(self.initial, after, _progress(step, 0, self.warmup_steps))
