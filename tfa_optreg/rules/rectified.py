from dataclasses import dataclass
from typing import TYPE_CHECKING

from tfa_optreg import ops
from tfa_optreg.checks import Fraction, Rate
from tfa_optreg.ops import Array
from tfa_optreg.rules.base import Slot, State
from tfa_optreg.rules.pieces import AdamLike, is_zero, moment_slots, unbiased
from tfa_optreg.rules.traits import traits


@traits(rate_schedule_arguments=("total_steps",))
@dataclass(frozen=True)
class Rectified(AdamLike):
    """The step that RectifiedAdam and AdaBelief share. Each declares the fields in its own order."""

    if TYPE_CHECKING:
        learning_rate: Rate = 0.0
        beta_1: Fraction = 0.0
        beta_2: Fraction = 0.0
        epsilon: float = 0.0
        weight_decay: Rate = 0.0
        amsgrad: bool = False
        sma_threshold: float = 0.0
        total_steps: int = 0
        warmup_proportion: float = 0.0
        min_lr: float = 0.0

    def slots(self) -> list[Slot]:
        return moment_slots(self.amsgrad)

    def rate(self, step: Array) -> Array:
        """With `total_steps`, rises in a line over the warm-up, then falls in a line to `min_lr`."""
        if is_zero(self.total_steps):
            return self.learning_rate
        step = self.optimizer_step(step)
        warmup = self.total_steps * self.warmup_proportion + ops.zeros_like(step)
        fallen = ops.minimum((step - warmup) / ops.maximum(self.total_steps - warmup, 1.0), 1.0)
        falling = self.learning_rate + (self.min_lr - self.learning_rate) * fallen
        return ops.where(
            step <= warmup, self.learning_rate * step / ops.maximum(warmup, 1.0), falling
        )

    def effective_rate(self, shared: State, step: Array) -> Array:
        return self.rate(step)

    def direction(self, m: Array, v: Array, step: Array, rectify: bool = True) -> Array:
        m = unbiased(m, self.beta_1, step)
        adaptive = m / (ops.sqrt(unbiased(v, self.beta_2, step)) + self.epsilon)
        if not rectify:
            return adaptive
        limit = 2 / (1 - self.beta_2) - 1
        length = limit - 2 * step * self.beta_2**step / (1 - self.beta_2**step)
        variance = (length - 4) / (limit - 4) * (length - 2) / (limit - 2) * limit / length
        # The root is not real up to a length of 4, whatever the threshold.
        return ops.where(
            (length >= self.sma_threshold) & (length > 4), ops.sqrt(variance) * adaptive, m
        )
