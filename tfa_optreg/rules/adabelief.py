from dataclasses import dataclass
from typing import Annotated

from tfa_optreg import ops
from tfa_optreg.checks import Count, Epsilon, Fraction, InRange, NonNegative, Rate
from tfa_optreg.ops import Array
from tfa_optreg.rules.base import State
from tfa_optreg.rules.pieces import highest, running_mean
from tfa_optreg.rules.rectified import Rectified


@dataclass(frozen=True)
class AdaBelief(Rectified):
    """Adam that divides by how far gradients stray from their running mean.

        m = beta_1 * m + (1 - beta_1) * g
        v = beta_2 * v + (1 - beta_2) * (g - m)^2 + epsilon
        w = RectifiedAdam's step with m and v

    Zhuang et al., 2020, https://arxiv.org/abs/2010.07468

    Args:
        epsilon: Added to v at every step, and to its root in the denominator.
        rectify: If False, the step is always m^ / (sqrt(v^) + epsilon).
    """

    learning_rate: Rate = 0.001
    beta_1: Fraction = 0.9
    beta_2: Fraction = 0.999
    epsilon: Epsilon = 1e-14
    weight_decay: Rate = 0.0
    amsgrad: bool = False
    rectify: bool = True
    sma_threshold: NonNegative = 5.0
    total_steps: Count = 0
    warmup_proportion: Annotated[float, InRange(0, 1)] = 0.1
    min_lr: NonNegative = 0.0

    def update(
        self, weight: Array, gradient: Array, state: State, step: Array
    ) -> tuple[Array, State]:
        m = running_mean(state["m"], gradient, self.beta_1)
        v = running_mean(state["v"], ops.square(gradient - m), self.beta_2) + self.epsilon
        v, slots = highest(v, state)
        u = self.direction(self.agreeing(m, gradient), v, step, self.rectify)
        move = self.rate(step) * (u + self.weight_decay * weight)
        return weight - move, {"m": m, **slots}
