from dataclasses import dataclass, field

from tfa_optreg import ops
from tfa_optreg.ops import Array
from tfa_optreg.rules.arguments import (
    Epsilon,
    Fraction,
    Patterns,
    Period,
    Positive,
    Rate,
    matches,
)
from tfa_optreg.rules.base import Rule, Slot, State
from tfa_optreg.rules.pieces import (
    as_matrix,
    moment_slots,
    moments,
    running_mean,
    unbiased,
)


@dataclass(frozen=True)
class Muon(Rule):
    """Momentum that is made orthogonal for each matrix, with Adam for everything else.

        m = momentum * m + (1 - momentum) * g      (corrected for bias; looks ahead with `nesterov`)
        x = m / |m|;  `ns_steps` times:  x = a * x + (b * x x' + c * (x x')^2) x
        w = w - learning_rate * (sqrt(max(1, outputs / inputs)) * x + weight_decay * w)

    `consistent_rms` scales x by itself times sqrt(max(inputs, outputs)) instead. Convolution kernels
    are flattened to inputs by outputs. Vectors, variables with "embedding" in their path and those
    in `exclude_layers` take Adam's step, with `adam_beta_1`, `adam_beta_2` and `adam_weight_decay`.

    Jordan et al., 2024, https://kellerjordan.github.io/posts/muon/
    """

    learning_rate: Rate = 0.001
    momentum: Fraction = 0.95
    epsilon: Epsilon = 1e-8
    weight_decay: Rate = 0.0
    nesterov: bool = True
    ns_steps: Period = 5
    ns_coeffs: tuple[float, float, float] = (3.4445, -4.775, 2.0315)
    consistent_rms: Positive | None = None
    adam_beta_1: Fraction = 0.9
    adam_beta_2: Fraction = 0.999
    adam_weight_decay: Rate = 0.0
    exclude_layers: Patterns = None
    exclude_embeddings: bool = True
    uses_adam: bool = field(default=False, init=False)

    supports_lazy = False

    def for_variable(self, path: str, shape: tuple[int, ...]) -> Rule:
        is_embedding = self.exclude_embeddings and "embedding" in path.lower()
        return self._with(uses_adam=len(shape) < 2 or is_embedding or matches(self.exclude_layers, path))

    def slots(self) -> list[Slot]:
        return moment_slots() if self.uses_adam else [Slot("m")]

    def corrected(self, m: Array, gradient: Array, decay: Array, step: Array) -> Array:
        if not self.nesterov:
            return unbiased(m, decay, step)
        return running_mean(unbiased(m, decay, step + 1), unbiased(gradient, decay, step), decay)

    def orthogonal(self, x: Array) -> Array:
        if ops.shape(x)[0] > ops.shape(x)[1]:
            return ops.transpose(self.orthogonal(ops.transpose(x)))
        a, b, c = self.ns_coeffs
        x = x / (ops.norm(x) + self.epsilon)
        for _ in range(self.ns_steps):
            gram = x @ ops.transpose(x)
            x = a * x + (b * gram + c * gram @ gram) @ x
        return x

    def update(self, weight: Array, gradient: Array, state: State, step: Array) -> tuple[Array, State]:
        if self.uses_adam:
            m, v = moments(state, gradient, self.adam_beta_1, self.adam_beta_2)
            u = self.corrected(m, gradient, self.adam_beta_1, step)
            u = u / (ops.sqrt(unbiased(v, self.adam_beta_2, step)) + self.epsilon)
            return weight - self.learning_rate * (u + self.adam_weight_decay * weight), {"m": m, "v": v}
        m = running_mean(state["m"], gradient, self.momentum)
        matrix = as_matrix(self.corrected(m, gradient, self.momentum, step))
        inputs, outputs = ops.shape(matrix)
        scale = (
            self.consistent_rms * max(inputs, outputs) ** 0.5
            if self.consistent_rms
            else max(1, outputs / inputs) ** 0.5
        )
        u = scale * ops.reshape(self.orthogonal(matrix), ops.shape(weight))
        return weight - self.learning_rate * (u + self.weight_decay * weight), {"m": m}
