"""A rule of one's own.

Try it with: python examples/digits.py --usr_dir examples/my_optimizers --optimizer tiger
"""

from dataclasses import dataclass

import tfa_optreg as tfa


@tfa.register_optimizer
@dataclass(frozen=True)
class Tiger(tfa.Rule):
    """Sign momentum, with each variable's step in proportion to its size.

    m = beta * m + (1 - beta) * g
    w = w - learning_rate * max(rms(w), floor) * sign(m)
    """

    learning_rate: tfa.Rate = 0.005
    beta: tfa.Fraction = 0.945
    floor: float = 0.01

    def slots(self):
        return [tfa.Slot("m")]

    def update(self, weight, gradient, state, step):
        m = self.beta * state["m"] + (1 - self.beta) * gradient
        size = tfa.ops.maximum(tfa.ops.sqrt(tfa.ops.mean(weight * weight)), self.floor)
        return weight - self.learning_rate * size * tfa.ops.sign(m), {"m": m}
