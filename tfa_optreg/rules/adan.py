from dataclasses import dataclass

from tfa_optreg import ops
from tfa_optreg.checks import Epsilon, Fraction, Rate
from tfa_optreg.ops import Array
from tfa_optreg.rules.base import Slot, State
from tfa_optreg.rules.pieces import AdamLike, moment_slots, running_mean, unbiased


@dataclass(frozen=True)
class Adan(AdamLike):
    """Adam with Nesterov momentum estimated from the change in the gradient.

        d = g - previous g      (0 at first)
        m = mean(g, beta_1);  e = mean(d, beta_2);  v = mean((g + beta_2 * d)^2, beta_3)
        u = learning_rate * (m^ + beta_2 * e^) / (sqrt(v^) + epsilon)
        w = (w - u) / (1 + learning_rate * weight_decay)

    Xie et al., 2022, https://arxiv.org/abs/2208.06677

    Args:
        beta_2: The decay of e, the running mean of the change in the gradient.
        beta_3: The decay of the second moment v.
        weight_decay: The strength of the decay, multiplied by the rate.
        no_prox: If True, the last line is w = w * (1 - learning_rate * weight_decay) - u.
    """

    learning_rate: Rate = 0.001
    beta_1: Fraction = 0.98
    beta_2: Fraction = 0.92
    beta_3: Fraction = 0.99
    epsilon: Epsilon = 1e-8
    weight_decay: Rate = 0.0
    no_prox: bool = False

    def slots(self) -> list[Slot]:
        return [
            *moment_slots(),
            Slot("change", kind="momentum"),
            Slot("previous_gradient", kind="momentum"),
            Slot("started", ()),
        ]

    def update(
        self, weight: Array, gradient: Array, state: State, step: Array
    ) -> tuple[Array, State]:
        # "started" is 0 in the first step, which has no previous gradient, and 1 after it.
        difference = state["started"] * (gradient - state["previous_gradient"])
        m = running_mean(state["m"], gradient, self.beta_1)
        change = running_mean(state["change"], difference, self.beta_2)
        v = running_mean(state["v"], ops.square(gradient + self.beta_2 * difference), self.beta_3)

        m_hat = unbiased(self.agreeing(m, gradient), self.beta_1, step)
        change_hat = unbiased(change, self.beta_2, step)
        v_hat = unbiased(v, self.beta_3, step)
        direction = m_hat + self.beta_2 * change_hat
        u = self.learning_rate * direction / (ops.sqrt(v_hat) + self.epsilon)

        slots = {
            "m": m,
            "v": v,
            "change": change,
            "previous_gradient": gradient,
            "started": ops.minimum(step, 1.0),
        }
        decay = self.learning_rate * self.weight_decay
        if self.no_prox:
            return weight * (1 - decay) - u, slots
        return (weight - u) / (1 + decay), slots
