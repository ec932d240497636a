from dataclasses import dataclass

from tfa_optreg import ops
from tfa_optreg.checks import Fraction, Rate
from tfa_optreg.ops import Array
from tfa_optreg.rules.base import Rule, Slot, State
from tfa_optreg.rules.pieces import running_mean


@dataclass(frozen=True)
class Signum(Rule):
    """Moves each weight by the sign of its gradient's running mean.

        m = momentum * m + (1 - momentum) * g
        w = w - learning_rate * sign(m)

    `weight_decay` is what MXNet calls `wd_lh`.

    Bernstein et al., 2018, https://arxiv.org/abs/1802.04434
    """

    learning_rate: Rate = 0.01
    momentum: Fraction = 0.9

    def slots(self) -> list[Slot]:
        return [Slot("m", kind="momentum")]

    def update(
        self, weight: Array, gradient: Array, state: State, step: Array
    ) -> tuple[Array, State]:
        m = running_mean(state["m"], gradient, self.momentum)
        return weight - self.learning_rate * ops.sign(m), {"m": m}
