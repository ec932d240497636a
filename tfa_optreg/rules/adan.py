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

    With `no_prox`, w = w * (1 - learning_rate * weight_decay) - u.

    Xie et al., 2022, https://arxiv.org/abs/2208.06677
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
        difference = state["started"] * (gradient - state["previous_gradient"])
        m = running_mean(state["m"], gradient, self.beta_1)
        change = running_mean(state["change"], difference, self.beta_2)
        v = running_mean(state["v"], ops.square(gradient + self.beta_2 * difference), self.beta_3)
        u = unbiased(self.agreeing(m, gradient), self.beta_1, step) + self.beta_2 * unbiased(
            change, self.beta_2, step
        )
        u = self.learning_rate * u / (ops.sqrt(unbiased(v, self.beta_3, step)) + self.epsilon)
        decay = self.learning_rate * self.weight_decay
        weight = weight * (1 - decay) - u if self.no_prox else (weight - u) / (1 + decay)
        return weight, {
            "m": m,
            "v": v,
            "change": change,
            "previous_gradient": gradient,
            "started": ops.minimum(step, 1.0),
        }
