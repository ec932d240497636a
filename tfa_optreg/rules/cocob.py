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

    `use_locking` is accepted for Addons' sake, and has no effect.

    Orabona and Tommasi, 2017, https://arxiv.org/abs/1705.07795
    """

    alpha: Annotated[float, InRange(1)] = 100
    use_locking: bool = False

    def slots(self) -> list[Slot]:
        # The weight moves by the change in the bet, so an error in the stored bet would stay in it.
        sums = [Slot(name, precision="bfloat16") for name in ("grad_norm_sum", "gradients_sum")]
        bet, reward = Slot("tilde_w", precision="float32"), Slot("reward", precision="bfloat16")
        return [Slot("lr", initial=1e-8, precision="bfloat16"), *sums, bet, reward]

    def update(
        self, weight: Array, gradient: Array, state: State, step: Array
    ) -> tuple[Array, State]:
        largest = ops.maximum(state["lr"], ops.abs(gradient))
        sizes = state["grad_norm_sum"] + ops.abs(gradient)
        total = state["gradients_sum"] + gradient
        reward = ops.maximum(state["reward"] - gradient * state["tilde_w"], 0.0)
        bet = -total / ops.maximum(sizes + largest, self.alpha * largest) * (1 + reward / largest)
        slots = {
            "lr": largest,
            "grad_norm_sum": sizes,
            "gradients_sum": total,
            "tilde_w": bet,
            "reward": reward,
        }
        return weight + (bet - state["tilde_w"]), slots
