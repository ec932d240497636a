from dataclasses import dataclass

from tfa_optreg import ops
from tfa_optreg.checks import Epsilon, Fraction, Positive, Rate
from tfa_optreg.ops import Array
from tfa_optreg.rules.base import Slot, State
from tfa_optreg.rules.pieces import Layerwise, ratio_or_one
from tfa_optreg.selectors import Selectors


@dataclass(frozen=True)
class LARS(Layerwise):
    """SGD with each layer's step scaled to the size of its weights, for large batches.

        u = trust_coeff * |w| / (|g| + weight_decay * |w| + epsilon) * (g + weight_decay * w)
        m = momentum * m + (1 - dampening) * u      (u at first)
        w = w - learning_rate * m      (with `nesterov`, u + momentum * m)

    The ratio is 1 if a norm is 0, and for variables in `exclude_from_layer_adaptation`.
    `trust_clip` (LARC) keeps the ratio times the rate from exceeding the rate.

    You et al., 2017, https://arxiv.org/abs/1708.03888
    """

    learning_rate: Rate = 1.0
    momentum: Fraction = 0.9
    dampening: Fraction = 0.0
    weight_decay: Rate = 0.0
    nesterov: bool = False
    trust_coeff: Positive = 0.001
    epsilon: Epsilon = 1e-8
    trust_clip: bool = False
    exclude_from_layer_adaptation: Selectors = None

    def unadapted(self) -> Selectors:
        return self.exclude_from_layer_adaptation

    def slots(self) -> list[Slot]:
        return [Slot("momentum", kind="momentum")]

    def update(
        self, weight: Array, gradient: Array, state: State, step: Array
    ) -> tuple[Array, State]:
        u = gradient + self.weight_decay * weight
        if self.adapts:
            size, slope = ops.norm(weight), ops.norm(gradient)
            bottom = ops.where(slope > 0, slope + self.weight_decay * size + self.epsilon, 0.0)
            trust = ratio_or_one(self.trust_coeff * size, bottom)
            u = u * (ops.minimum(trust / self.learning_rate, 1.0) if self.trust_clip else trust)
        m = self.momentum * state["momentum"] + ops.where(step > 1, 1 - self.dampening, 1.0) * u
        return weight - self.learning_rate * (u + self.momentum * m if self.nesterov else m), {
            "momentum": m
        }
