from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from tfa_optreg import ops
from tfa_optreg.checks import NonNegative, Positive
from tfa_optreg.ops import Array
from tfa_optreg.rules.fields import Checked


@dataclass(frozen=True)
class Cyclical(Checked):
    """A learning rate that rises and falls in a line, between two bounds.

        cycle = floor(1 + step / (2 * step_size));  x = |step / step_size - 2 * cycle + 1|
        rate = low + (high - low) * max(0, 1 - x) * scale(cycle or step)

    Smith, 2015, https://arxiv.org/abs/1506.01186

    Args:
        initial_learning_rate: The low bound, at which each cycle starts and ends.
        maximal_learning_rate: The high bound, which a cycle reaches if its scale is 1.
        step_size: The number of steps in half a cycle.
    """

    initial_learning_rate: NonNegative
    maximal_learning_rate: NonNegative
    step_size: Positive

    def scale(self, x: Array) -> Array:
        return 1.0

    def rate(self, step: Array) -> Array:
        cycle = ops.floor(1 + step / (2 * self.step_size))
        x = ops.abs(step / self.step_size - 2 * cycle + 1)
        height = ops.maximum(1 - x, 0.0)
        # Each subclass declares `scale_mode` itself, to put it at its own place in the signature.
        scales_by_cycle = vars(self)["scale_mode"] == "cycle"
        height = height * self.scale(cycle if scales_by_cycle else step)
        span = self.maximal_learning_rate - self.initial_learning_rate
        return self.initial_learning_rate + span * height


@dataclass(frozen=True)
class CyclicalLearningRate(Cyclical):
    """A cyclical rate whose height is scaled by `scale_fn` of the cycle's or the step's number.

    Args:
        scale_fn: A function of one number, which returns the factor on the height.
        scale_mode: What `scale_fn` is given: the cycle's number, from 1, with "cycle", or the
            step's, from 0, with "iterations".
    """

    scale_fn: Callable[[Array], Array]
    scale_mode: Literal["cycle", "iterations"] = "cycle"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not callable(self.scale_fn):
            raise TypeError(
                f"scale_fn must be a function of one number. Received: scale_fn={self.scale_fn!r}"
            )

    def scale(self, x: Array) -> Array:
        return self.scale_fn(x)


@dataclass(frozen=True)
class TriangularCyclicalLearningRate(Cyclical):
    """A cyclical rate of constant height.

    Args:
        scale_mode: Has no effect, because the height is constant.
    """

    scale_mode: Literal["cycle", "iterations"] = "cycle"


@dataclass(frozen=True)
class Triangular2CyclicalLearningRate(Cyclical):
    """A cyclical rate whose height halves with each cycle.

    Args:
        scale_mode: The height halves with each cycle with "cycle", or each step with "iterations".
    """

    scale_mode: Literal["cycle", "iterations"] = "cycle"

    def scale(self, x: Array) -> Array:
        return 0.5 ** (x - 1)


@dataclass(frozen=True)
class ExponentialCyclicalLearningRate(Cyclical):
    """A cyclical rate whose height is multiplied by `gamma` with each step.

    Args:
        scale_mode: The power of `gamma` is the step's number, from 0, with "iterations", or the
            cycle's, from 1, with "cycle".
        gamma: The factor on the height for each step or cycle.
    """

    scale_mode: Literal["cycle", "iterations"] = "iterations"
    gamma: Positive = 1.0

    def scale(self, x: Array) -> Array:
        return self.gamma**x
