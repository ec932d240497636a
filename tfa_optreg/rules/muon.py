from dataclasses import dataclass, field
from typing import Annotated

from tfa_optreg import ops
from tfa_optreg.checks import Dtype, Epsilon, Fraction, Positive, Rate, Repeats
from tfa_optreg.ops import Array
from tfa_optreg.rules.base import Rule, Slot, State
from tfa_optreg.rules.matrices import OnMatrices
from tfa_optreg.rules.pieces import moment_slots, moments, running_mean, unbiased
from tfa_optreg.rules.traits import traits
from tfa_optreg.selectors import Selectors, matches


@traits(multiplies_in_bfloat16=lambda rule: rule.ns_dtype == "bfloat16" and not rule.uses_adam)
@dataclass(frozen=True)
class Muon(OnMatrices):
    """Momentum that is made orthogonal for each matrix, with Adam for everything else.

        m = momentum * m + (1 - momentum) * g      (corrected for bias; looks ahead with `nesterov`)
        x = m / |m|;  `ns_steps` times:  x = a * x + (b * x x' + c * (x x')^2) x
        w = w - learning_rate * (sqrt(max(1, outputs / inputs)) * x + weight_decay * w)

    `consistent_rms` scales x by itself times sqrt(max(inputs, outputs)) instead. `ns_dtype="bfloat16"`
    runs the iteration in that type. Each kernel is seen as its matrix of inputs by outputs. That is known
    for dense, convolution, depthwise and attention layers, and `input_axes={pattern: axes}` says it for any
    other. Biases, norms, embeddings and `exclude_layers` take Adam's step, with `adam_beta_1`,
    `adam_beta_2` and `adam_weight_decay`.

    Jordan et al., 2024, https://kellerjordan.github.io/posts/muon/
    """

    learning_rate: Rate = 0.001
    momentum: Fraction = 0.95
    epsilon: Epsilon = 1e-8
    weight_decay: Rate = 0.0
    nesterov: bool = True
    ns_steps: Repeats = 5
    ns_coeffs: tuple[float, float, float] = (3.4445, -4.775, 2.0315)
    consistent_rms: Positive | None = None
    adam_beta_1: Fraction = 0.9
    adam_beta_2: Fraction = 0.999
    adam_weight_decay: Rate = 0.0
    exclude_layers: Selectors = None
    exclude_embeddings: bool = True
    ns_dtype: Annotated[str, Dtype(("float32", "bfloat16"))] | None = field(
        default=None, kw_only=True
    )

    supports_lazy = uses_adam = False

    def for_variable(self, path: str, shape: tuple[int, ...]) -> Rule:
        # Only the variable's and its layer's names count, not the model's.
        is_embedding = self.exclude_embeddings and "embedding" in "/".join(
            path.lower().split("/")[-2:]
        )
        inputs = self.find_inputs(path, shape)
        return self.knowing(
            inputs=inputs,
            uses_adam=inputs is None or is_embedding or matches(self.exclude_layers, path),
        )

    def slots(self) -> list[Slot]:
        return moment_slots() if self.uses_adam else [Slot("m", kind="momentum")]

    def corrected(self, m: Array, gradient: Array, decay: Array, step: Array) -> Array:
        if not self.nesterov:
            return unbiased(m, decay, step)
        return running_mean(unbiased(m, decay, step + 1), unbiased(gradient, decay, step), decay)

    def orthogonal(self, x: Array) -> Array:
        if ops.shape(x)[0] > ops.shape(x)[1]:
            return ops.transpose(self.orthogonal(ops.transpose(x)))
        a, b, c = self.ns_coeffs
        dtype, x = (
            ops.dtype(x),
            ops.cast(x / (ops.norm(x) + self.epsilon), self.ns_dtype or ops.dtype(x)),
        )
        for _ in range(self.ns_steps):
            gram = x @ ops.transpose(x)
            x = a * x + (b * gram + c * gram @ gram) @ x
        return ops.cast(x, dtype)

    def update(
        self, weight: Array, gradient: Array, state: State, step: Array
    ) -> tuple[Array, State]:
        if self.uses_adam:
            m, v = moments(state, gradient, self.adam_beta_1, self.adam_beta_2)
            u = self.corrected(m, gradient, self.adam_beta_1, step)
            u = u / (ops.sqrt(unbiased(v, self.adam_beta_2, step)) + self.epsilon)
            return weight - self.learning_rate * (u + self.adam_weight_decay * weight), {
                "m": m,
                "v": v,
            }
        m = running_mean(state["m"], gradient, self.momentum)
        matrix = self.as_matrix(self.corrected(m, gradient, self.momentum, step))
        inputs, outputs = ops.shape(matrix)
        if self.consistent_rms is None:
            scale = max(1, outputs / inputs) ** 0.5
        else:
            scale = self.consistent_rms * max(inputs, outputs) ** 0.5
        u = scale * self.from_matrix(self.orthogonal(matrix), weight)
        return weight - self.learning_rate * (u + self.weight_decay * weight), {"m": m}
