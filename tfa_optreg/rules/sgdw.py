from dataclasses import dataclass

from tfa_optreg.ops import Array
from tfa_optreg.rules.arguments import Rate, Share
from tfa_optreg.rules.base import Slot, State
from tfa_optreg.rules.pieces import Decoupled, is_zero


@dataclass(frozen=True)
class SGDW(Decoupled):
    """SGD after a weight decay that, unlike Keras's, is not multiplied by the learning rate.

        w = w - weight_decay * w
        m = momentum * m - learning_rate * g
        w = w + m      (with `nesterov`, w + momentum * m - learning_rate * g)

    Loshchilov and Hutter, 2017, https://arxiv.org/abs/1711.05101
    """

    learning_rate: Rate = 0.001
    momentum: Share = 0.0
    nesterov: bool = False

    lazy_by_default = True

    def slots(self) -> list[Slot]:
        return [] if is_zero(self.momentum) else [Slot("momentum")]

    def update(self, weight: Array, gradient: Array, state: State, step: Array) -> tuple[Array, State]:
        descent = -self.learning_rate * gradient
        if "momentum" not in state:
            return self.decayed(weight) + descent, {}
        m = self.momentum * state["momentum"] + descent
        return self.decayed(weight) + (self.momentum * m + descent if self.nesterov else m), {"momentum": m}
