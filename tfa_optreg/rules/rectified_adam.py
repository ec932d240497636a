from dataclasses import dataclass
from typing import Annotated

from tfa_optreg.checks import Count, Epsilon, Fraction, InRange, NonNegative, Rate
from tfa_optreg.ops import Array
from tfa_optreg.rules.base import State
from tfa_optreg.rules.pieces import highest, moments
from tfa_optreg.rules.rectified import Rectified


@dataclass(frozen=True)
class RectifiedAdam(Rectified):
    """Adam that takes momentum steps until its variance can be trusted, in place of a warm-up.

        R = 2 / (1 - beta_2) - 1;  p = R - 2 * t * beta_2^t / (1 - beta_2^t)
        r = sqrt((p - 4) * (p - 2) * R / ((R - 4) * (R - 2) * p))
        u = r * m^ / (sqrt(v^) + epsilon) if p >= sma_threshold, else m^
        w = w - learning_rate * (u + weight_decay * w)

    Liu et al., 2019, https://arxiv.org/abs/1908.03265
    """

    learning_rate: Rate = 0.001
    beta_1: Fraction = 0.9
    beta_2: Fraction = 0.999
    epsilon: Epsilon = 1e-7
    weight_decay: Rate = 0.0
    amsgrad: bool = False
    sma_threshold: NonNegative = 5.0
    total_steps: Count = 0
    warmup_proportion: Annotated[float, InRange(0, 1)] = 0.1
    min_lr: NonNegative = 0.0

    def update(
        self, weight: Array, gradient: Array, state: State, step: Array
    ) -> tuple[Array, State]:
        m, v = moments(state, gradient, self.beta_1, self.beta_2)
        v, slots = highest(v, state)
        u = self.direction(self.agreeing(m, gradient), v, step)
        move = self.rate(step) * (u + self.weight_decay * weight)
        return weight - move, {"m": m, **slots}
