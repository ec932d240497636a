"""A loss and its gradient as a function of one vector."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from tfa_optreg import ops
from tfa_optreg.hosts.gradients.base import LossAndGradients
from tfa_optreg.ops import Array
from tfa_optreg.steppers.snapshots import Snapshot
from tfa_optreg.training.lbfgs.weights import Vector, Weights

# What the loss function is given for one term of a sum.
Term: TypeAlias = tuple[Array, ...]

# The relative difference between two sums that rounding may explain.
ROUNDING = {"float64": 1e-6, "float32": 1e-4, "mixed": 3e-2}


class Evaluation(NamedTuple):
    """The loss and the gradient at a position.

    Attributes:
        dtype: The narrowest type among the loss and the variables.
    """

    position: Vector
    loss: float
    gradient: Vector
    dtype: str

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.loss) and np.isfinite(self.gradient).all())


class Objective:
    """The sum of a function over some terms. It is summed in float64.

    Each evaluation starts from `state`, which holds whatever else the function may write.
    """

    def __init__(
        self,
        weights: Weights,
        function: LossAndGradients,
        terms: Sequence[Term],
        state: Snapshot | None = None,
    ) -> None:
        self.weights = weights
        self._function = function
        self._terms = terms
        self._state = state

    def at(self, position: Vector) -> Evaluation:
        """It leaves the variables at that position."""
        if self._state is not None:
            self._state.restore()
        self.weights.write(position)
        total_loss = 0.0
        total_gradient = np.zeros_like(position)
        for term in self._terms:
            loss, gradients = self._function(*term)
            total_loss += float(self.weights.differentiator.runtime.numpy(loss))
            with np.errstate(invalid="ignore"):  # The search deals with inf - inf.
                total_gradient += self.weights.joined(gradients)
        dtypes = self.weights.dtypes | {ops.dtype(loss)}
        dtype = "float64" if dtypes == {"float64"} else "float32"
        return Evaluation(position.copy(), total_loss, total_gradient, dtype)

    def warn_of_a_poor_start(self, start: Evaluation) -> None:
        if self.weights.dtypes == {"float64"} and start.dtype != "float64":
            warnings.warn(
                "The variables are float64, but the loss is not, so it has float32's precision at "
                'best. Call keras.backend.set_floatx("float64") before making the model.',
                stacklevel=2,
            )
        if start.loss != 0 and not start.gradient.any():
            warnings.warn(
                "The gradient is zero at the start, so nothing will move. Unless this is the "
                "minimum, start from other weights.",
                stacklevel=2,
            )
