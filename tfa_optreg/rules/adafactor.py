from dataclasses import dataclass
from typing import Annotated

from tfa_optreg import ops
from tfa_optreg.checks import InRange, NonNegative, Positive, Rate
from tfa_optreg.ops import Array
from tfa_optreg.rules.base import Slot, State
from tfa_optreg.rules.pieces import AsInKeras, divide_or_zero, running_mean


@dataclass(frozen=True)
class Adafactor(AsInKeras):
    """Keeps a matrix's second moment as the means of its rows and of its columns, and has no momentum.

        b = 1 - t^beta_2_decay;  r, c = running means, by b, of (g^2 + epsilon_1) along the last two axes
        u = g / sqrt(r * c / mean(r));  u = u / max(1, rms(u) / clip_threshold)
        w = w - max(epsilon_2, rms(w)) * min(learning_rate, 1 / sqrt(t)) * u

    A vector keeps its whole second moment. As in Keras, the rate is capped whatever `relative_step` is.

    Shazeer and Stern, 2018, https://arxiv.org/abs/1804.04235
    """

    learning_rate: Rate = 0.001
    beta_2_decay: Annotated[float, InRange(high=0)] = -0.8
    epsilon_1: NonNegative = 1e-30
    epsilon_2: NonNegative = 0.001
    clip_threshold: Positive = 1.0
    relative_step: bool = True

    def slots(self) -> list[Slot]:
        if len(self.variable_shape) < 2:
            return [Slot("v", kind="square")]
        *others, rows, columns = range(len(self.variable_shape))
        return [Slot("r", axes=(*others, rows)), Slot("c", axes=(*others, columns))]

    def effective_rate(self, shared: State, step: Array) -> Array:
        return ops.minimum(self.learning_rate, 1 / ops.sqrt(step))

    def update(
        self, weight: Array, gradient: Array, state: State, step: Array
    ) -> tuple[Array, State]:
        squares, decay = ops.square(gradient) + self.epsilon_1, 1 - step**self.beta_2_decay
        if "v" in state:
            slots = {"v": running_mean(state["v"], squares, decay)}
            u = divide_or_zero(gradient, ops.sqrt(slots["v"]))
        else:
            r = running_mean(state["r"], ops.mean(squares, -1, keepdims=True), decay)
            c = running_mean(state["c"], ops.mean(squares, -2, keepdims=True), decay)
            # Each factor's root is taken alone, because their product can underflow.
            by_row = divide_or_zero(ops.sqrt(ops.mean(r, -2, keepdims=True)), ops.sqrt(r))
            slots, u = (
                {"r": r, "c": c},
                gradient * by_row * divide_or_zero(ops.ones_like(c), ops.sqrt(c)),
            )
        rate = ops.maximum(_rms(weight), self.epsilon_2) * self.effective_rate({}, step)
        return weight - rate / ops.maximum(_rms(u) / self.clip_threshold, 1.0) * u, slots


def _rms(x: Array) -> Array:
    return ops.sqrt(ops.mean(ops.square(x)))
