from dataclasses import dataclass

from tfa_optreg import ops
from tfa_optreg.checks import Positive
from tfa_optreg.ops import Array
from tfa_optreg.rules.base import State
from tfa_optreg.transforms.base import Context, Transform


@dataclass(frozen=True)
class AdaptiveClip(Transform):
    """Limits each output's gradient by the norm of its weights.

        limit = clipping * max(|w|, epsilon)
        g = g * min(1, limit / |g|)

    The norms run over one output's inputs, or over the whole of a vector.

    Brock et al., 2021, https://arxiv.org/abs/2102.06171

    Args:
        clipping: The highest ratio of the gradient's norm to the weights'.
        epsilon: The least that the weights' norm counts as, so that weights at zero can move.
        only: Selectors of the variables that it acts on. Defaults to all outside the head, as in
            the paper.
    """

    clipping: Positive
    epsilon: Positive = 1e-3

    acts_on = "all outside the head"
    supports_lazy = False

    def on_gradient(self, gradient: Array, context: Context) -> tuple[Array, State]:
        inputs = None if self.axes is None else self.axes.inputs
        weight_norm = ops.norm(context.weight, inputs, keepdims=True)
        gradient_norm = ops.norm(gradient, inputs, keepdims=True)
        limit = self.clipping * ops.maximum(weight_norm, self.epsilon)
        return gradient * (limit / ops.maximum(gradient_norm, limit)), {}
