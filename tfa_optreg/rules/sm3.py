import functools
from dataclasses import dataclass

from tfa_optreg import ops
from tfa_optreg.checks import Epsilon, Fraction, Rate
from tfa_optreg.ops import Array
from tfa_optreg.rules.base import Rule, Slot, State
from tfa_optreg.rules.pieces import is_zero, running_mean


@dataclass(frozen=True)
class SM3(Rule):
    """Adagrad that keeps one accumulator for each index of each axis, so a matrix needs rows + columns numbers.

        v = g^2 + the least of the accumulators that cover the element
        each accumulator = the highest v that it covers
        m = momentum * m + (1 - momentum) * g / sqrt(v + epsilon);  w = w - learning_rate * m

    With `momentum=0` there is no m.

    Anil et al., 2019, https://arxiv.org/abs/1901.11150
    """

    learning_rate: Rate = 0.1
    momentum: Fraction = 0.9
    epsilon: Epsilon = 1e-8

    def slots(self) -> list[Slot]:
        rank = len(self.variable_shape)
        covers = [Slot(f"accumulator_{axis}", axes=(axis,)) for axis in range(rank)] or [
            Slot("accumulator_0")
        ]
        return covers if is_zero(self.momentum) else [*covers, Slot("m", kind="momentum")]

    def update(
        self, weight: Array, gradient: Array, state: State, step: Array
    ) -> tuple[Array, State]:
        axes = range(len(weight.shape))
        names = [f"accumulator_{axis}" for axis in axes or [0]]
        v = ops.square(gradient) + functools.reduce(ops.minimum, map(state.get, names))
        # The old value counts too, because a lazy step sees only some of the rows that it covers.
        slots = {
            name: ops.maximum(
                state[name], ops.max(v, [other for other in axes if other != axis], keepdims=True)
            )
            for axis, name in enumerate(names)
        }
        u = gradient / ops.sqrt(v + self.epsilon)
        if "m" in state:
            u = slots["m"] = running_mean(state["m"], u, self.momentum)
        return weight - self.learning_rate * u, slots
