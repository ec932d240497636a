from dataclasses import dataclass
from typing import Annotated

from tfa_optreg import ops
from tfa_optreg.checks import InRange
from tfa_optreg.ops import Array
from tfa_optreg.rules.base import Rule, Slot, State


@dataclass(frozen=True)
class COCOB(Rule):
    """Bets on each gradient's sign with its winnings so far, and so needs no learning rate.

        L = max(L, |g|);  T = T + g;  G = G + |g|;  R = max(R - g * x, 0)
        x' = -T * (L + R) / (L * max(G + L, alpha * L))
        w = w + x' - x;  x = x'

    Orabona and Tommasi, 2017, https://arxiv.org/abs/1705.07795

    Args:
        alpha: Keeps the first bets small: G + L counts as at least alpha * L.
        use_locking: Accepted for Addons' sake, and has no effect.
    """

    alpha: Annotated[float, InRange(1)] = 100
    use_locking: bool = False

    def slots(self) -> list[Slot]:
        return [
            Slot("lr", initial=1e-8, precision="bfloat16"),
            Slot("grad_norm_sum", precision="bfloat16"),
            Slot("gradients_sum", precision="bfloat16"),
            # The bet x. The weight moves by its change, so its rounding errors stay in the weight.
            Slot("tilde_w", precision="float32"),
            Slot("reward", precision="bfloat16"),
        ]

    def update(
        self, weight: Array, gradient: Array, state: State, step: Array
    ) -> tuple[Array, State]:
        largest = ops.maximum(state["lr"], ops.abs(gradient))
        sizes = state["grad_norm_sum"] + ops.abs(gradient)
        total = state["gradients_sum"] + gradient
        reward = ops.maximum(state["reward"] - gradient * state["tilde_w"], 0.0)
        fraction = -total / ops.maximum(sizes + largest, self.alpha * largest)
        wealth = 1 + reward / largest
        bet = fraction * wealth
        slots = {
            "lr": largest,
            "grad_norm_sum": sizes,
            "gradients_sum": total,
            "tilde_w": bet,
            "reward": reward,
        }
        return weight + (bet - state["tilde_w"]), slots
