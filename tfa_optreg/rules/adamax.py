from dataclasses import dataclass

from tfa_optreg import ops
from tfa_optreg.checks import Epsilon, Fraction, Rate
from tfa_optreg.ops import Array
from tfa_optreg.rules.base import Slot, State
from tfa_optreg.rules.pieces import AsInKeras, running_mean, unbiased
from tfa_optreg.rules.traits import traits


@traits(survives_overflow=True, legacy_slot_names=(("v", "u"),))
@dataclass(frozen=True)
class Adamax(AsInKeras):
    """Adam that divides by a fading maximum of the gradient's size.

        m = beta_1 * m + (1 - beta_1) * g;  u = max(beta_2 * u, |g|)
        w = w - learning_rate * m^ / (u + epsilon)

    Kingma and Ba, 2014, https://arxiv.org/abs/1412.6980

    Args:
        beta_2: The factor by which u, the maximum of the gradient's size, fades in a step.
    """

    learning_rate: Rate = 0.001
    beta_1: Fraction = 0.9
    beta_2: Fraction = 0.999
    epsilon: Epsilon = 1e-7

    def slots(self) -> list[Slot]:
        return [Slot("m", kind="momentum"), Slot("u", kind="square")]

    def update(
        self, weight: Array, gradient: Array, state: State, step: Array
    ) -> tuple[Array, State]:
        m = running_mean(state["m"], gradient, self.beta_1)
        u = ops.maximum(self.beta_2 * state["u"], ops.abs(gradient))
        move = self.learning_rate * unbiased(m, self.beta_1, step) / (u + self.epsilon)
        return weight - move, {"m": m, "u": u}
