from dataclasses import dataclass

from tfa_optreg import ops
from tfa_optreg.checks import Rate, Share
from tfa_optreg.ops import Array
from tfa_optreg.rules.base import Slot, State
from tfa_optreg.rules.pieces import AsInKeras, running_mean
from tfa_optreg.rules.traits import traits


@traits(survives_overflow=True)
@dataclass(frozen=True)
class Lion(AsInKeras):
    """Moves each weight by the sign of a blend of its gradient and its momentum.

        w = w - learning_rate * sign(beta_1 * m + (1 - beta_1) * g)
        m = beta_2 * m + (1 - beta_2) * g

    Chen et al., 2023, https://arxiv.org/abs/2302.06675

    Args:
        beta_1: The momentum's share in the blend whose sign is taken.
        beta_2: The decay of the momentum.
    """

    learning_rate: Rate = 0.001
    beta_1: Share = 0.9
    beta_2: Share = 0.99

    def slots(self) -> list[Slot]:
        return [Slot("m", kind="momentum")]

    def update(
        self, weight: Array, gradient: Array, state: State, step: Array
    ) -> tuple[Array, State]:
        direction = ops.sign(running_mean(state["m"], gradient, self.beta_1))
        m = running_mean(state["m"], gradient, self.beta_2)
        return weight - self.learning_rate * direction, {"m": m}
