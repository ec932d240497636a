from dataclasses import dataclass

from tfa_optreg import ops
from tfa_optreg.checks import Epsilon, NonNegative, Rate
from tfa_optreg.ops import Array
from tfa_optreg.rules.base import Slot, State
from tfa_optreg.rules.pieces import AsInKeras
from tfa_optreg.rules.traits import traits


@traits(survives_overflow=True)
@dataclass(frozen=True)
class Adagrad(AsInKeras):
    """Divides each gradient by the root of all its squares so far, so rare features take longer steps.

        a = a + g^2;  w = w - learning_rate * g / sqrt(a + epsilon)

    Duchi et al., 2011, https://jmlr.org/papers/v12/duchi11a.html
    """

    learning_rate: Rate = 0.001
    initial_accumulator_value: NonNegative = 0.1
    epsilon: Epsilon = 1e-7

    lazy_by_default = True

    def slots(self) -> list[Slot]:
        return [Slot("accumulator", initial=self.initial_accumulator_value, kind="square")]

    def ignores_zero_gradients(self) -> bool:
        return True

    def update(
        self, weight: Array, gradient: Array, state: State, step: Array
    ) -> tuple[Array, State]:
        a = state["accumulator"] + ops.square(gradient)
        return weight - self.learning_rate * gradient / ops.sqrt(a + self.epsilon), {
            "accumulator": a
        }


@dataclass(frozen=True)
class RowwiseAdagrad(Adagrad):
    """Adagrad with one number for each row, so an embedding's state is a small part of its size.

        a = a + mean(g^2 over the row);  w = w - learning_rate * g / (sqrt(a) + epsilon)

    Mudigere et al., 2021, https://arxiv.org/abs/2104.05158
    """

    def slots(self) -> list[Slot]:
        return [
            Slot(
                "accumulator",
                initial=self.initial_accumulator_value,
                axes=(0,) if self.variable_shape else (),
            )
        ]

    def update(
        self, weight: Array, gradient: Array, state: State, step: Array
    ) -> tuple[Array, State]:
        a = state["accumulator"] + ops.mean(
            ops.square(gradient), range(1, len(weight.shape)), keepdims=True
        )
        return weight - gradient * (self.learning_rate / (ops.sqrt(a) + self.epsilon)), {
            "accumulator": a
        }
