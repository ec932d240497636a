from dataclasses import dataclass

from tfa_optreg import ops
from tfa_optreg.checks import Epsilon, Fraction, Positive, Rate
from tfa_optreg.ops import Array
from tfa_optreg.parts.selectors import Selectors
from tfa_optreg.rules.base import Rule, Slot, State
from tfa_optreg.rules.pieces import Layerwise, ratio_or_one
from tfa_optreg.rules.traits import traits


@traits(unprojectable_arguments=("weight_decay",))
@dataclass(frozen=True)
class LARS(Layerwise):
    """SGD with each layer's step scaled to the size of its weights, for large batches.

        u = trust_coeff * |w| / (|g| + weight_decay * |w| + epsilon) * (g + weight_decay * w)
        m = momentum * m + (1 - dampening) * u      (u at first)
        w = w - learning_rate * m      (with `nesterov`, u + momentum * m)

    The ratio is the factor before (g + weight_decay * w). A |w| of 0 counts as 1 there, so weights
    that start at zero take a step of the usual length. Where g is 0, the ratio is at most 1.

    You et al., 2017, https://arxiv.org/abs/1708.03888

    Args:
        dampening: The share of u that is left out of the momentum, from the second step.
        weight_decay: The factor on w that is added to g, so it is multiplied by the rate and the
            ratio.
        trust_coeff: The factor in the ratio, which sets a step's size relative to the weights.
        trust_clip: If True (LARC), the ratio becomes min(ratio / learning_rate, 1), so the ratio
            times the rate never exceeds the rate.
        exclude_from_layer_adaptation: The variables whose ratio is always 1.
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

    has_former_defaults = False  # `for_variable` sets it.

    def for_variable(self, path: str, shape: tuple[int, ...]) -> Rule:
        rule = super().for_variable(path, shape)
        return rule.knowing(has_former_defaults=getattr(path, "has_former_defaults", False))

    def unadapted(self) -> Selectors:
        return self.exclude_from_layer_adaptation

    def slots(self) -> list[Slot]:
        return [Slot("momentum", kind="momentum")]

    def _ratio(self, weight_norm: Array, gradient_norm: Array) -> Array:
        bottom = gradient_norm + self.weight_decay * weight_norm + self.epsilon
        has_gradient = gradient_norm > 0
        if self.has_former_defaults:  # As in timm and MLPerf, it is 1 where either norm is 0.
            return ratio_or_one(
                self.trust_coeff * weight_norm, ops.where(has_gradient, bottom, 0.0)
            )
        size = ops.where(weight_norm > 0, weight_norm, 1.0)
        ratio = ratio_or_one(self.trust_coeff * size, bottom)
        return ops.where(has_gradient, ratio, ops.minimum(ratio, 1.0))

    def update(
        self, weight: Array, gradient: Array, state: State, step: Array
    ) -> tuple[Array, State]:
        u = gradient + self.weight_decay * weight
        if self.adapts:
            trust = self._ratio(ops.norm(weight), ops.norm(gradient))
            if self.trust_clip:
                trust = ops.minimum(trust / self.learning_rate, 1.0)
            u = u * trust
        undamped_share = ops.where(step > 1, 1 - self.dampening, 1.0)
        m = self.momentum * state["momentum"] + undamped_share * u
        direction = u + self.momentum * m if self.nesterov else m
        return weight - self.learning_rate * direction, {"momentum": m}
