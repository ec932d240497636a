from dataclasses import dataclass
from typing import NamedTuple

from tfa_optreg import ops
from tfa_optreg.checks import Period, Positive
from tfa_optreg.ops import Array
from tfa_optreg.parts.anatomy import Axes
from tfa_optreg.rules.base import Slot, State
from tfa_optreg.rules.matrices import as_matrices, from_matrices, shape_as_matrices
from tfa_optreg.rules.pieces import divide_or_zero, finite_or_zero
from tfa_optreg.rules.traits import traits
from tfa_optreg.transforms.base import OnMatrix


@traits(branching_slots=("steps_left",))
@dataclass(frozen=True)
class LowRank(OnMatrix):
    """GaLore: the rule runs, and keeps its slots, in a projection of each matrix.

        every `period` steps:  P = g's top `rank` singular vectors, along its shorter side
        move = scale * P (the rule's move for the gradient P' g)

    The weight decay acts on the whole matrix. One whose shorter side is no longer than `rank` is
    left alone. Of several LowRanks that choose a matrix, the first counts.

    Zhao et al., 2024, https://arxiv.org/abs/2403.03507

    Args:
        rank: The length to which the shorter side is projected.
        period: The number of steps from one choice of P to the next.
        scale: A factor on the move.
        only: Selectors of the matrices that it acts on. Defaults to those outside the head, apart
            from embeddings and LoRA factors.
    """

    rank: Period
    period: Period = 200
    scale: Positive = 1.0

    acts_on = "matrices outside the head"

    def for_variable(self, path: str, shape: tuple[int, ...]) -> "LowRank | None":
        *_, inputs, outputs = shape_as_matrices(shape, self.axes)
        return self if self.rank < min(inputs, outputs) else None

    def slots(self) -> list[Slot]:
        *stacked, inputs, outputs = shape_as_matrices(self.variable_shape, self.axes)
        return [Slot("basis", (*stacked, min(inputs, outputs), self.rank)), Slot("steps_left", ())]

    def compiles(self) -> bool:
        return False  # XLA's SVD is far slower than TensorFlow's.


class Projection(NamedTuple):
    """Takes arrays of one variable to the shape in which the rule sees them, and back."""

    basis: Array
    axes: Axes
    scale: float

    def down(self, x: Array) -> Array:
        matrices = as_matrices(x, self.axes)
        if _is_wide(ops.shape(matrices)):
            return ops.matrix_transpose(self.basis) @ matrices
        return matrices @ self.basis

    def up(self, move: Array, like: Array) -> Array:
        move = self.scale * move
        if _is_wide(shape_as_matrices(ops.shape(like), self.axes)):
            return from_matrices(self.basis @ move, self.axes, like)
        return from_matrices(move @ ops.matrix_transpose(self.basis), self.axes, like)


def projected_shape(transform: LowRank) -> tuple[int, ...]:
    """That of what `Projection.down` gives."""
    shape = shape_as_matrices(transform.variable_shape, transform.axes)
    *stacked, inputs, outputs = shape
    if _is_wide(shape):
        return (*stacked, transform.rank, outputs)
    return (*stacked, inputs, transform.rank)


def projection_for(transform: LowRank, gradient: Array, state: State) -> tuple[Projection, State]:
    """This step's projection, and the transform's slots."""

    def renewed() -> State:
        matrices = as_matrices(gradient, transform.axes)
        basis = _aligned(_top_singular_vectors(matrices, transform.rank), state["basis"])
        # A zero gradient shows no direction, so the next step tries again.
        has_direction = ops.sign(ops.max(ops.abs(gradient)))
        return {"basis": basis, "steps_left": has_direction * (transform.period - 1)}

    def kept() -> State:
        return {"basis": state["basis"], "steps_left": state["steps_left"] - 1}

    slots = ops.cond(state["steps_left"] > 0, kept, renewed)
    return Projection(slots["basis"], transform.axes, transform.scale), slots


def _is_wide(shape: tuple[int, ...]) -> bool:
    *_, inputs, outputs = shape
    return inputs <= outputs


def _top_singular_vectors(matrices: Array, count: int) -> Array:
    """Those along the shorter side, as columns, in the order of saved slots: the largest last.

    The eigenvectors of g g' would be cheaper, but squaring loses the weak directions to rounding.
    """
    wide = matrices if _is_wide(ops.shape(matrices)) else ops.matrix_transpose(matrices)
    # At this scale, squares neither overflow nor vanish.
    wide = divide_or_zero(wide, ops.max(ops.abs(wide), (-2, -1), keepdims=True))
    largest_first, _, _ = ops.svd(finite_or_zero(wide))
    column_axis = len(wide.shape) - 1
    return ops.take(largest_first, list(reversed(range(count))), column_axis)


def _aligned(basis: Array, previous: Array) -> Array:
    """A singular vector's sign is arbitrary. This keeps it from turning the momentum around."""
    is_reversed = ops.sum(basis * previous, -2, keepdims=True) < 0
    return ops.where(is_reversed, -basis, basis)
