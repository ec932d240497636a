from dataclasses import dataclass

from tfa_optreg import ops
from tfa_optreg.checks import Count, Epsilon, Fraction, Rate
from tfa_optreg.ops import Array
from tfa_optreg.rules.base import Slot, State
from tfa_optreg.rules.pieces import AdamLike, is_zero, moment_slots, moments, running_mean, unbiased


@dataclass(frozen=True)
class AdEMAMix(AdamLike):
    """Adam with a second, slow momentum that remembers thousands of steps.

        slow = beta_3 * slow + (1 - beta_3) * g
        w = w - learning_rate * ((m^ + alpha * slow) / (sqrt(v^) + epsilon) + weight_decay * w)

    Over `alpha_warmup_steps`, alpha rises in a line from 0. Over `beta_3_warmup_steps`, the slow
    momentum's half-life rises in a line from beta_1's.

    Pagliardini et al., 2024, https://arxiv.org/abs/2409.03137
    """

    learning_rate: Rate = 0.001
    beta_1: Fraction = 0.9
    beta_2: Fraction = 0.999
    beta_3: Fraction = 0.9999
    alpha: Rate = 5.0
    epsilon: Epsilon = 1e-8
    weight_decay: Rate = 0.0
    alpha_warmup_steps: Count = 0
    beta_3_warmup_steps: Count = 0

    def slots(self) -> list[Slot]:
        return [*moment_slots(), Slot("slow_m", precision="bfloat16")]

    def update(
        self, weight: Array, gradient: Array, state: State, step: Array
    ) -> tuple[Array, State]:
        alpha, beta_3 = self.alpha, self.beta_3
        if not is_zero(self.alpha_warmup_steps):
            alpha = alpha * ops.minimum((step - 1) / self.alpha_warmup_steps, 1.0)
        if not is_zero(self.beta_3_warmup_steps):
            done = ops.minimum((step - 1) / self.beta_3_warmup_steps, 1.0)
            life = running_mean(-1 / ops.log(beta_3), -1 / ops.log(self.beta_1), done)
            beta_3 = ops.exp(-1 / ops.maximum(life, 1e-6))  # A beta of 0 has no half-life.
        m, v = moments(state, gradient, self.beta_1, self.beta_2)
        slow = running_mean(state["slow_m"], gradient, beta_3)
        u = self.agreeing(unbiased(m, self.beta_1, step) + alpha * slow, gradient)
        u = (
            u / (ops.sqrt(unbiased(v, self.beta_2, step)) + self.epsilon)
            + self.weight_decay * weight
        )
        return weight - self.learning_rate * u, {"m": m, "v": v, "slow_m": slow}
