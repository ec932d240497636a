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

    Pagliardini et al., 2024, https://arxiv.org/abs/2409.03137

    Args:
        beta_3: The decay of the slow momentum.
        alpha: How much the slow momentum counts beside the fast one.
        weight_decay: The share of each weight that a step removes, multiplied by the rate.
        alpha_warmup_steps: The steps over which alpha rises in a line from 0.
        beta_3_warmup_steps: The steps over which the slow momentum's half-life rises in a line from
            beta_1's.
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
        alpha = self.alpha
        if not is_zero(self.alpha_warmup_steps):
            alpha = alpha * ops.minimum((step - 1) / self.alpha_warmup_steps, 1.0)

        beta_3 = self.beta_3
        if not is_zero(self.beta_3_warmup_steps):
            done = ops.minimum((step - 1) / self.beta_3_warmup_steps, 1.0)
            # A beta's half-life is proportional to -1 / log(beta).
            final_life = -1 / ops.log(beta_3)
            first_life = -1 / ops.log(self.beta_1)
            life = running_mean(final_life, first_life, done)
            # A beta of 0 has a life of 0, which must not be divided by.
            beta_3 = ops.exp(-1 / ops.maximum(life, 1e-6))

        m, v = moments(state, gradient, self.beta_1, self.beta_2)
        slow = running_mean(state["slow_m"], gradient, beta_3)
        m_hat = unbiased(m, self.beta_1, step)
        v_hat = unbiased(v, self.beta_2, step)
        mixed = self.agreeing(m_hat + alpha * slow, gradient)
        u = mixed / (ops.sqrt(v_hat) + self.epsilon) + self.weight_decay * weight
        return weight - self.learning_rate * u, {"m": m, "v": v, "slow_m": slow}
