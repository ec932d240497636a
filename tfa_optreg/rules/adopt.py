from dataclasses import dataclass

from tfa_optreg import ops
from tfa_optreg.checks import Epsilon, Fraction, Rate
from tfa_optreg.ops import Array
from tfa_optreg.rules.base import Slot, State
from tfa_optreg.rules.pieces import AdamLike, moment_slots, running_mean


@dataclass(frozen=True)
class ADOPT(AdamLike):
    """Adam that normalizes by earlier gradients only, and so converges for any beta_2.

        u = clip(g / max(sqrt(v), epsilon), (t - 1)^0.25)
        m = beta_1 * m + (1 - beta_1) * u;  w = w - learning_rate * m
        v = beta_2 * v + (1 - beta_2) * g^2

    The first step only sets v = g^2.

    Taniguchi et al., 2024, https://arxiv.org/abs/2411.02853

    Args:
        epsilon: The least that a gradient is divided by.
        use_clipping: If False, u is not clipped.
    """

    learning_rate: Rate = 0.001
    beta_1: Fraction = 0.9
    beta_2: Fraction = 0.9999
    epsilon: Epsilon = 1e-6
    nesterov: bool = False
    use_clipping: bool = True

    def slots(self) -> list[Slot]:
        return [*moment_slots(), Slot("started", ())]

    def update(
        self, weight: Array, gradient: Array, state: State, step: Array
    ) -> tuple[Array, State]:
        # A slot marks the first step, because a variable's first gradient may come after step 1.
        started = state["started"]
        normalized = gradient / ops.maximum(ops.sqrt(state["v"]), self.epsilon)
        zero_or_nan = gradient - gradient
        u = ops.where(started > 0, normalized, zero_or_nan)
        if self.use_clipping:
            u = ops.clip(u, -((step - 1) ** 0.25), (step - 1) ** 0.25)
        m = running_mean(state["m"], u, self.beta_1)
        v = running_mean(state["v"], ops.square(gradient), started * self.beta_2)
        direction = running_mean(m, u, self.beta_1) if self.nesterov else m
        move = self.learning_rate * self.agreeing(direction, gradient)
        return weight - move, {"m": m, "v": v, "started": ops.minimum(step, 1.0)}
