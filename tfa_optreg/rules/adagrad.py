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
    """Divides each gradient by the root of its squares so far, so rare features move further.

        a = a + g^2;  w = w - learning_rate * g / sqrt(a + epsilon)

    Duchi et al., 2011, https://jmlr.org/papers/v12/duchi11a.html

    Args:
        initial_accumulator_value: Where the sum of squared gradients starts.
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
        move = self.learning_rate * gradient / ops.sqrt(a + self.epsilon)
        return weight - move, {"accumulator": a}


@dataclass(frozen=True)
class RowwiseAdagrad(Adagrad):
    """Adagrad with one number for each row, so an embedding's state is a small part of its size.

        a = a + mean(g^2 over the row);  w = w - learning_rate * g / (sqrt(a) + epsilon)

    Mudigere et al., 2021, https://arxiv.org/abs/2104.05158
    """

    def slots(self) -> list[Slot]:
        row_axis = (0,) if self.variable_shape else ()  # A scalar has no rows.
        return [Slot("accumulator", initial=self.initial_accumulator_value, axes=row_axis)]

    def update(
        self, weight: Array, gradient: Array, state: State, step: Array
    ) -> tuple[Array, State]:
        axes_within_row = range(1, len(weight.shape))
        a = state["accumulator"] + ops.mean(ops.square(gradient), axes_within_row, keepdims=True)
        rate = self.learning_rate / (ops.sqrt(a) + self.epsilon)
        return weight - gradient * rate, {"accumulator": a}
