import functools
from dataclasses import dataclass

from tfa_optreg import ops
from tfa_optreg.checks import Epsilon, Fraction, Rate
from tfa_optreg.ops import Array
from tfa_optreg.rules.base import Rule, Slot, State
from tfa_optreg.rules.pieces import is_zero, running_mean


@dataclass(frozen=True)
class SM3(Rule):
    """Adagrad that keeps one accumulator for each index of each axis.

        v = g^2 + the least of the accumulators that cover the element
        each accumulator = the highest v that it covers
        m = momentum * m + (1 - momentum) * g / sqrt(v + epsilon);  w = w - learning_rate * m

    A matrix's accumulators take rows + columns numbers. With `momentum=0` there is no m.

    Anil et al., 2019, https://arxiv.org/abs/1901.11150
    """

    learning_rate: Rate = 0.1
    momentum: Fraction = 0.9
    epsilon: Epsilon = 1e-8

    def slots(self) -> list[Slot]:
        rank = len(self.variable_shape)
        if rank == 0:
            slots = [Slot("accumulator_0")]
        else:
            slots = [Slot(f"accumulator_{axis}", axes=(axis,)) for axis in range(rank)]
        if not is_zero(self.momentum):
            slots.append(Slot("m", kind="momentum"))
        return slots

    def update(
        self, weight: Array, gradient: Array, state: State, step: Array
    ) -> tuple[Array, State]:
        rank = len(weight.shape)
        names = [f"accumulator_{axis}" for axis in range(max(rank, 1))]  # A scalar has one too.
        least = functools.reduce(ops.minimum, [state[name] for name in names])
        v = ops.square(gradient) + least

        slots = {}
        for axis, name in enumerate(names):
            other_axes = [other for other in range(rank) if other != axis]
            highest = ops.max(v, other_axes, keepdims=True)
            # The old value counts too: a lazy step sees only some of the rows that it covers.
            slots[name] = ops.maximum(state[name], highest)

        u = gradient / ops.sqrt(v + self.epsilon)
        if "m" in state:
            u = running_mean(state["m"], u, self.momentum)
            slots["m"] = u
        return weight - self.learning_rate * u, slots
