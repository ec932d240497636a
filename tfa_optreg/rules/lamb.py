from dataclasses import dataclass

from tfa_optreg import ops
from tfa_optreg.checks import Epsilon, Fraction, Rate
from tfa_optreg.ops import Array
from tfa_optreg.parts.selectors import Selectors
from tfa_optreg.rules.base import Slot, State
from tfa_optreg.rules.pieces import (
    AdamLike,
    Layerwise,
    moment_slots,
    moments,
    ratio_or_one,
    unbiased,
)
from tfa_optreg.rules.traits import traits


@traits(former_argument_names=(("weight_decay_rate", "weight_decay"),))
@dataclass(frozen=True)
class LAMB(AdamLike, Layerwise):
    """Adam with each layer's step scaled to the size of its weights, for large batches.

        u = m^ / (sqrt(v^) + epsilon) + weight_decay * w      (m^, v^: Adam's corrected moments)
        w = w - learning_rate * |w| / |u| * u

    The ratio |w| / |u| is 1 if either norm is 0.

    You et al., 2019, https://arxiv.org/abs/1904.00962

    Args:
        weight_decay: The factor on w in u, so it is multiplied by the rate and the ratio.
        exclude_from_layer_adaptation: The variables whose ratio is always 1. Defaults to
            `exclude_from_weight_decay`.
    """

    learning_rate: Rate = 0.001
    beta_1: Fraction = 0.9
    beta_2: Fraction = 0.999
    epsilon: Epsilon = 1e-6
    weight_decay: Rate = 0.0
    exclude_from_weight_decay: Selectors = None
    exclude_from_layer_adaptation: Selectors = None

    def unadapted(self) -> Selectors:
        return self.exclude_from_layer_adaptation or self.exclude_from_weight_decay

    def slots(self) -> list[Slot]:
        return moment_slots()

    def update(
        self, weight: Array, gradient: Array, state: State, step: Array
    ) -> tuple[Array, State]:
        m, v = moments(state, gradient, self.beta_1, self.beta_2)
        m_hat = unbiased(m, self.beta_1, step)
        v_hat = unbiased(v, self.beta_2, step)
        u = m_hat / (ops.sqrt(v_hat) + self.epsilon)
        u = self.agreeing(u, gradient) + self.weight_decay * weight
        trust = ratio_or_one(ops.norm(weight), ops.norm(u)) if self.adapts else 1.0
        return weight - self.learning_rate * trust * u, {"m": m, "v": v}
