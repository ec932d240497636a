from dataclasses import dataclass

from tfa_optreg import ops
from tfa_optreg.checks import Epsilon, Rate, Share
from tfa_optreg.ops import Array
from tfa_optreg.rules.base import Slot, State
from tfa_optreg.rules.pieces import AsInKeras, running_mean
from tfa_optreg.rules.traits import traits


@traits(
    legacy_slot_names=(("accum_grad", "accumulated_grad"), ("accum_var", "accumulated_delta_var"))
)
@dataclass(frozen=True)
class Adadelta(AsInKeras):
    """Scales each gradient by the size of recent steps over the size of recent gradients.

        v = rho * v + (1 - rho) * g^2;  d = sqrt(u + epsilon) / sqrt(v + epsilon) * g
        u = rho * u + (1 - rho) * d^2;  w = w - learning_rate * d

    The paper's rate is 1.

    Zeiler, 2012, https://arxiv.org/abs/1212.5701

    Args:
        rho: The decay of the running means of squared gradients and of squared steps.
    """

    learning_rate: Rate = 0.001
    rho: Share = 0.95
    epsilon: Epsilon = 1e-7

    def slots(self) -> list[Slot]:
        return [
            Slot("accumulated_grad", kind="square"),
            Slot("accumulated_delta_var", kind="square"),
        ]

    def update(
        self, weight: Array, gradient: Array, state: State, step: Array
    ) -> tuple[Array, State]:
        v = running_mean(state["accumulated_grad"], ops.square(gradient), self.rho)
        step_size = ops.sqrt(state["accumulated_delta_var"] + self.epsilon)
        gradient_size = ops.sqrt(v + self.epsilon)
        d = step_size / gradient_size * gradient
        u = running_mean(state["accumulated_delta_var"], ops.square(d), self.rho)
        return weight - self.learning_rate * d, {"accumulated_grad": v, "accumulated_delta_var": u}
