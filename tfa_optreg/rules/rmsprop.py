from dataclasses import dataclass

from tfa_optreg import ops
from tfa_optreg.checks import Epsilon, Rate, Share
from tfa_optreg.ops import Array
from tfa_optreg.rules.base import Slot, State
from tfa_optreg.rules.pieces import AsInKeras, is_zero, running_mean
from tfa_optreg.rules.traits import traits


@traits(legacy_slot_names=(("rms", "velocity"), ("mg", "average_gradient")))
@dataclass(frozen=True)
class RMSprop(AsInKeras):
    """Divides each gradient by the root of its recent mean square.

        v = rho * v + (1 - rho) * g^2      (with `centered`, less the square of g's running mean)
        m = momentum * m + learning_rate * g / sqrt(v + epsilon);  w = w - m

    Tieleman and Hinton, 2012, https://www.cs.toronto.edu/~tijmen/csc321/slides/lecture_slides_lec6.pdf
    """

    learning_rate: Rate = 0.001
    rho: Share = 0.9
    momentum: Share = 0.0
    epsilon: Epsilon = 1e-7
    centered: bool = False

    def slots(self) -> list[Slot]:
        # A centered variance is the difference of two numbers that may be nearly equal.
        slots = [Slot("velocity", kind="square", precision="float32" if self.centered else "int8")]
        slots += [] if is_zero(self.momentum) else [Slot("momentum", kind="momentum")]
        return [*slots, Slot("average_gradient", precision="float32")] if self.centered else slots

    def update(
        self, weight: Array, gradient: Array, state: State, step: Array
    ) -> tuple[Array, State]:
        variance = running_mean(state["velocity"], ops.square(gradient), self.rho)
        slots = {"velocity": variance}
        if self.centered:
            slots["average_gradient"] = running_mean(state["average_gradient"], gradient, self.rho)
            variance = ops.maximum(variance - ops.square(slots["average_gradient"]), 0.0)
        move = self.learning_rate * gradient / ops.sqrt(variance + self.epsilon)
        if "momentum" in state:
            move = slots["momentum"] = self.momentum * state["momentum"] + move
        return weight - move, slots
