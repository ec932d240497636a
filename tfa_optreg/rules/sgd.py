from dataclasses import dataclass

from tfa_optreg.checks import Rate, Share
from tfa_optreg.ops import Array
from tfa_optreg.rules.base import Slot, State
from tfa_optreg.rules.pieces import AsInKeras, is_zero
from tfa_optreg.rules.traits import traits


@traits(survives_overflow=True)
@dataclass(frozen=True)
class SGD(AsInKeras):
    """Gradient descent, with momentum if asked.

        m = momentum * m - learning_rate * g
        w = w + m      (with `nesterov`, w + momentum * m - learning_rate * g)

    Without momentum, a sparse step costs only its batch, lazy or not.

    Sutskever et al., 2013, https://proceedings.mlr.press/v28/sutskever13.html
    """

    learning_rate: Rate = 0.01
    momentum: Share = 0.0
    nesterov: bool = False

    def slots(self) -> list[Slot]:
        return [] if is_zero(self.momentum) else [Slot("momentum", kind="momentum")]

    def ignores_zero_gradients(self) -> bool:
        return is_zero(self.momentum)

    def update(
        self, weight: Array, gradient: Array, state: State, step: Array
    ) -> tuple[Array, State]:
        descent = -self.learning_rate * gradient
        if "momentum" not in state:
            return weight + descent, {}
        m = self.momentum * state["momentum"] + descent
        move = self.momentum * m + descent if self.nesterov else m
        return weight + move, {"momentum": m}
