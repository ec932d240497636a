from dataclasses import dataclass
from typing import Literal

from typing_extensions import Self

from tfa_optreg import ops
from tfa_optreg.checks import Epsilon, Rate
from tfa_optreg.ops import Array
from tfa_optreg.rules.base import Slot, State
from tfa_optreg.rules.matrices import OnMatrices
from tfa_optreg.rules.pieces import finite_or_zero
from tfa_optreg.rules.traits import traits


@traits(rate_is_step_size=False, move_depends_on_weight=True, can_be_projected=False)
@dataclass(frozen=True)
class ConditionalGradient(OnMatrices):
    """Frank-Wolfe steps, which keep each variable's norm within `lambda_`.

        s = g / (|g| + epsilon)      (with "nuclear", u * v' for g's top singular pair)
        w = learning_rate * w - (1 - learning_rate) * lambda_ * s

    Ravi et al., 2018, https://arxiv.org/abs/1803.06453

    Args:
        learning_rate: The share of the weight that is kept, so values near 1 move least.
        lambda_: The bound on each variable's norm.
        ord: The norm, "fro" or "nuclear". "nuclear" sees each kernel as a matrix, as Muon does.
    """

    learning_rate: Rate = 0.05
    lambda_: Rate = 0.01
    epsilon: Epsilon = 1e-7
    ord: Literal["fro", "nuclear"] = "fro"

    lazy_by_default = True

    def for_variable(self, path: str, shape: tuple[int, ...]) -> Self:
        return super().for_variable(path, shape) if self.ord == "nuclear" else self

    def slots(self) -> list[Slot]:
        return [Slot("conditional_gradient", ())]  # Unused, but Addons' files have it.

    def compiles(self) -> bool:
        return self.ord == "fro"  # XLA's SVD is far slower than TensorFlow's.

    def update(
        self, weight: Array, gradient: Array, state: State, step: Array
    ) -> tuple[Array, State]:
        if self.ord == "fro":
            s = gradient * (1 / (ops.norm(gradient) + self.epsilon))
        else:
            s = self.on_each_matrix(_top_singular_pair, gradient)
        kept = self.learning_rate * weight
        move = (1 - self.learning_rate) * self.lambda_ * s
        return kept - move, {}


def _top_singular_pair(matrix: Array) -> Array:
    u, values, vt = ops.svd(finite_or_zero(matrix))
    # A zero gradient has no direction, whatever vectors the decomposition returns.
    left = u[..., :1] * ops.sign(values[..., None, :1])
    nan_if_spoiled = matrix - matrix
    return left @ vt[..., :1, :] + nan_if_spoiled
