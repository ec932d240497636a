import re
from dataclasses import dataclass

from tfa_optreg import ops
from tfa_optreg.checks import Rate
from tfa_optreg.ops import Array
from tfa_optreg.parts.selectors import anatomy_at
from tfa_optreg.rules.base import Rule, WrapperRule
from tfa_optreg.rules.pieces import divide_or_zero

# ASAM's eta, by which a weight at zero is still perturbed.
_LEAST_SIZE = 0.01

# The names of a norm layer's bias.
_OFFSET = re.compile("beta|bias|offset|shift")


@dataclass(frozen=True)
class SAM(WrapperRule):
    """Sharpness-aware minimization: steps by the gradient at a nearby point of higher loss.

        e = rho * g / |g|      (|g| is the joint norm of all gradients)
        w = the inner optimizer's step from w, by the gradient at w + e

    `fit` takes both passes by itself. A loop of your own uses `perturbed` or `stateless_perturb`.

    Foret et al., 2020, https://arxiv.org/abs/2010.01412, and for `adaptive`, Kwon et al., 2021,
    https://arxiv.org/abs/2102.11600

    Args:
        optimizer: The inner optimizer, which trains the weights, or its name.
        rho: How far away that point is. Variables for which it is 0 do not count in the norm.
        adaptive: If True, e = rho * t^2 * g / |t * g|, which needs a rho such as 0.5 or 1. t is
            |w| + 0.01, and 1 for biases, those of norm layers too.
    """

    rho: Rate = 0.05
    adaptive: bool = False

    # `for_variable` sets these.
    is_bias = False
    has_former_defaults = False

    def for_variable(self, path: str, shape: tuple[int, ...]) -> Rule:
        if not self.adaptive:
            return self
        role = anatomy_at(path, shape).role
        is_offset = role == "norm" and bool(_OFFSET.search(path.rpartition("/")[2].lower()))
        return self.knowing(
            is_bias=role == "bias" or is_offset,
            has_former_defaults=getattr(path, "has_former_defaults", False),
        )

    def squared_slope(self, weight: Array, gradient: Array) -> Array:
        """One variable's part of the squared norm."""
        slope = self._size(weight) * gradient
        one_if_perturbed = ops.sign(self.rho)
        return one_if_perturbed * ops.sum(ops.square(slope))

    def uphill(self, weight: Array, gradient: Array, norm: Array) -> Array:
        """w + e. After an overflow it is w, because a loss may raise on weights that are NaN."""
        size = self._size(weight)
        direction = size * size * gradient
        moved = weight + divide_or_zero(self.rho, norm) * direction
        return ops.where(ops.isfinite(norm), moved, weight)

    def _size(self, weight: Array) -> Array:
        """t, the unit in which a weight's perturbation is measured."""
        if self.has_former_defaults:  # As in pytorch-optimizer, where a weight at 0 never moves.
            return ops.abs(weight)
        if self.is_bias or not self.adaptive:
            return 1.0
        return ops.abs(weight) + _LEAST_SIZE
