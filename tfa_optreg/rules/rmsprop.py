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

        v = rho * v + (1 - rho) * g^2
        m = momentum * m + learning_rate * g / sqrt(v + epsilon);  w = w - m

    Tieleman and Hinton, 2012, https://www.cs.toronto.edu/~tijmen/csc321/slides/lecture_slides_lec6.pdf

    Args:
        rho: The decay of v, the running mean of squared gradients.
        centered: If True, the step uses v less the square of g's running mean, which is g's
            variance.
    """

    learning_rate: Rate = 0.001
    rho: Share = 0.9
    momentum: Share = 0.0
    epsilon: Epsilon = 1e-7
    centered: bool = False

    def slots(self) -> list[Slot]:
        # A centered variance is the difference of two means that may be nearly equal, so both
        # are kept in float32.
        slots = [Slot("velocity", kind="square", precision="float32" if self.centered else "int8")]
        if not is_zero(self.momentum):
            slots.append(Slot("momentum", kind="momentum"))
        if self.centered:
            slots.append(Slot("average_gradient", precision="float32"))
        return slots

    def update(
        self, weight: Array, gradient: Array, state: State, step: Array
    ) -> tuple[Array, State]:
        variance = running_mean(state["velocity"], ops.square(gradient), self.rho)
        slots = {"velocity": variance}
        if self.centered:
            mean = running_mean(state["average_gradient"], gradient, self.rho)
            slots["average_gradient"] = mean
            variance = ops.maximum(variance - ops.square(mean), 0.0)
        move = self.learning_rate * gradient / ops.sqrt(variance + self.epsilon)
        if "momentum" in state:
            move = self.momentum * state["momentum"] + move
            slots["momentum"] = move
        return weight - move, slots
