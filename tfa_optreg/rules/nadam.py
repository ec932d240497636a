from dataclasses import dataclass

from tfa_optreg import ops
from tfa_optreg.checks import Epsilon, Fraction, Rate
from tfa_optreg.ops import Array
from tfa_optreg.rules.base import Slot, State
from tfa_optreg.rules.pieces import AsInKeras, moment_slots, moments, unbiased
from tfa_optreg.rules.traits import traits


@traits(survives_overflow=True)
@dataclass(frozen=True)
class Nadam(AsInKeras):
    """Adam with Nesterov's momentum, whose coefficient rises during the first steps.

        u(t) = beta_1 * (1 - 0.96^t / 2);  P = u(1) * ... * u(t)
        n = u(t + 1) * m / (1 - P * u(t + 1)) + (1 - u(t)) * g / (1 - P)      (m, v: Adam's moments)
        w = w - learning_rate * n / (sqrt(v^) + epsilon)

    Dozat, 2016, https://openreview.net/forum?id=OM0jvwB8jIp57ZJjtNEZ
    """

    learning_rate: Rate = 0.001
    beta_1: Fraction = 0.9
    beta_2: Fraction = 0.999
    epsilon: Epsilon = 1e-7

    def slots(self) -> list[Slot]:
        return [*moment_slots(), Slot("product", (), initial=1.0)]

    def update(
        self, weight: Array, gradient: Array, state: State, step: Array
    ) -> tuple[Array, State]:
        m, v = moments(state, gradient, self.beta_1, self.beta_2)
        u = self.beta_1 * (1 - 0.5 * 0.96**step)
        next_u = self.beta_1 * (1 - 0.5 * 0.96 ** (step + 1))
        product = state["product"] * u
        from_momentum = next_u / (1 - product * next_u) * m
        from_gradient = (1 - u) / (1 - product) * gradient
        n = from_momentum + from_gradient
        v_hat = unbiased(v, self.beta_2, step)
        move = self.learning_rate * n / (ops.sqrt(v_hat) + self.epsilon)
        return weight - move, {"m": m, "v": v, "product": product}
