from dataclasses import dataclass

from tfa_optreg import ops
from tfa_optreg.checks import NonNegative, Positive, Rate
from tfa_optreg.ops import Array
from tfa_optreg.rules.base import Rule, Slot, State
from tfa_optreg.rules.pieces import shrink
from tfa_optreg.rules.traits import traits


@traits(
    rate_is_step_size=False,
    options_without_effect=("weight_decay",),  # The weight itself is never read.
)
@dataclass(frozen=True)
class AdagradDA(Rule):
    """Dual averaging for sparse linear models: the weights come from the gradients' sums alone.

        s = s + g;  q = q + g^2
        w = -learning_rate * sign(s) * max(|s| - l1 * t, 0) / (l2 * t * learning_rate + sqrt(q))

    The first step discards the initial weights, so this does not suit deep networks.

    Duchi et al., 2011, https://jmlr.org/papers/v12/duchi11a.html
    """

    learning_rate: Rate = 0.001
    initial_gradient_squared_accumulator_value: Positive = 0.1
    l1_regularization_strength: NonNegative = 0.0
    l2_regularization_strength: NonNegative = 0.0

    def slots(self) -> list[Slot]:
        initial = self.initial_gradient_squared_accumulator_value
        squares = Slot("gradient_squared_accumulator", initial=initial, kind="square")
        return [Slot("gradient_accumulator", precision="bfloat16"), squares]

    def update(
        self, weight: Array, gradient: Array, state: State, step: Array
    ) -> tuple[Array, State]:
        total = state["gradient_accumulator"] + gradient
        squares = state["gradient_squared_accumulator"] + ops.square(gradient)
        top = -self.learning_rate * shrink(total, self.l1_regularization_strength * step)
        bottom = self.l2_regularization_strength * step * self.learning_rate + ops.sqrt(squares)
        return top / bottom, {
            "gradient_accumulator": total,
            "gradient_squared_accumulator": squares,
        }
