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
    """The step that RectifiedAdam and AdaBelief share.

    Each declares the fields in its own order.

    Args:
        weight_decay: The share of each weight that a step removes, multiplied by the rate.
        sma_threshold: Steps use the momentum alone until the length of the second moment's
            equivalent simple moving average reaches this, and exceeds 4.
        total_steps: If not 0, the rate rises in a line and then falls in a line to `min_lr`, over
            this many steps.
        warmup_proportion: The share of `total_steps` in which the rate rises.
        min_lr: The rate at `total_steps` and after.
    """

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
        """With `total_steps`, rises in a line over the warm-up, then falls to `min_lr`."""
        if is_zero(self.total_steps):
            return self.learning_rate
        step = self.optimizer_step(step)
        # Adding zero makes it an array, which `ops.maximum` needs.
        warmup_steps = self.total_steps * self.warmup_proportion + ops.zeros_like(step)
        rising = self.learning_rate * step / ops.maximum(warmup_steps, 1.0)
        falling_steps = ops.maximum(self.total_steps - warmup_steps, 1.0)
        fallen = ops.minimum((step - warmup_steps) / falling_steps, 1.0)
        falling = self.learning_rate + (self.min_lr - self.learning_rate) * fallen
        return ops.where(step <= warmup_steps, rising, falling)

    def effective_rate(self, shared: State, step: Array) -> Array:
        return self.rate(step)

    def direction(self, m: Array, v: Array, step: Array, rectify: bool = True) -> Array:
        m_hat = unbiased(m, self.beta_1, step)
        v_hat = unbiased(v, self.beta_2, step)
        adaptive = m_hat / (ops.sqrt(v_hat) + self.epsilon)
        if not rectify:
            return adaptive
        # v is like a simple moving average whose length grows towards a limit.
        limit = 2 / (1 - self.beta_2) - 1
        length = limit - 2 * step * self.beta_2**step / (1 - self.beta_2**step)
        variance = (length - 4) / (limit - 4) * (length - 2) / (limit - 2) * limit / length
        # Whatever the threshold, the length must exceed 4, or the root may not be real.
        is_trusted = (length >= self.sma_threshold) & (length > 4)
        return ops.where(is_trusted, ops.sqrt(variance) * adaptive, m_hat)
