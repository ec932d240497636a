from dataclasses import dataclass

from tfa_optreg import ops
from tfa_optreg.checks import Epsilon, Fraction, Rate
from tfa_optreg.ops import Array
from tfa_optreg.rules.base import Rule, Slot, State
from tfa_optreg.rules.pieces import is_zero, running_mean


@dataclass(frozen=True)
class MADGRAD(Rule):
    """Momentum on Adagrad's dual-averaged point, with a cube root in place of the square root.

        a = (learning_rate + epsilon) * sqrt(t);  s = s + a * g;  v = v + a * g^2
        z = first w - s / (v^(1/3) + epsilon)
        w = momentum * w + (1 - momentum) * z

    `weight_decay * w` is added to g; with `decouple_decay`, it is taken from w, times the rate.

    Defazio and Jelassi, 2021, https://arxiv.org/abs/2101.11075
    """

    learning_rate: Rate = 0.01
    momentum: Fraction = 0.9
    weight_decay: Rate = 0.0
    epsilon: Epsilon = 1e-6
    decouple_decay: bool = False

    def slots(self) -> list[Slot]:
        # The weight is computed from these sums, so it has no more digits than they do.
        sums = [Slot("s", precision="bfloat16"), Slot("v", precision="bfloat16", kind="square")]
        return sums if is_zero(self.momentum) else [*sums, Slot("start", initial="weight")]

    def distance(self, s: Array, v: Array) -> Array:
        return s / (
            ops.exp(ops.log(v) / 3) + self.epsilon
        )  # XLA vectorizes exp and log, but not a power.

    def update(
        self, weight: Array, gradient: Array, state: State, step: Array
    ) -> tuple[Array, State]:
        rate = ops.where(self.learning_rate > 0, self.learning_rate + self.epsilon, 0.0)
        if not self.decouple_decay:
            gradient = gradient + self.weight_decay * weight
        s = state["s"] + rate * ops.sqrt(step) * gradient
        v = state["v"] + rate * ops.sqrt(step) * ops.square(gradient)
        start = (
            state["start"] if "start" in state else weight + self.distance(state["s"], state["v"])
        )
        moved = running_mean(weight, start - self.distance(s, v), self.momentum)
        return moved - rate * self.weight_decay * weight if self.decouple_decay else moved, {
            "s": s,
            "v": v,
        }
