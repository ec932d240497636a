from dataclasses import dataclass

from tfa_optreg.checks import Rate
from tfa_optreg.ops import Array
from tfa_optreg.rules.base import State
from tfa_optreg.rules.pieces import Decoupled
from tfa_optreg.rules.sgd import SGD
from tfa_optreg.rules.traits import traits


@traits(has_keras_signature=False)
@dataclass(frozen=True)
class SGDW(SGD, Decoupled):
    """SGD after a weight decay that, unlike Keras's, is not multiplied by the learning rate.

        w = w - weight_decay * w
        m = momentum * m - learning_rate * g
        w = w + m      (with `nesterov`, w + momentum * m - learning_rate * g)

    Loshchilov and Hutter, 2017, https://arxiv.org/abs/1711.05101
    """

    learning_rate: Rate = 0.001

    lazy_by_default = True

    def ignores_zero_gradients(self) -> bool:
        return False

    def update(
        self, weight: Array, gradient: Array, state: State, step: Array
    ) -> tuple[Array, State]:
        return super().update(self.decayed(weight), gradient, state, step)
