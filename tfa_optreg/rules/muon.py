from dataclasses import dataclass, field
from typing import Annotated, ClassVar, TypeAlias

from typing_extensions import Self

from tfa_optreg import ops
from tfa_optreg.checks import (
    Check,
    Dtype,
    Epsilon,
    Fraction,
    InRange,
    Positive,
    Rate,
    Repeats,
    clean,
    is_list_like,
)
from tfa_optreg.ops import Array
from tfa_optreg.parts.selectors import Selectors, anatomy_at, matches
from tfa_optreg.protocols import Value
from tfa_optreg.rules import newton_schulz
from tfa_optreg.rules.base import Slot, State
from tfa_optreg.rules.matrices import OnMatrices
from tfa_optreg.rules.newton_schulz import Coefficients
from tfa_optreg.rules.pieces import looking_ahead, moment_slots, moments, running_mean, unbiased
from tfa_optreg.rules.traits import traits


class _OneOrMoreTriples(Check):
    def clean(self, name: str, value: Value) -> Value:
        value = value.tolist() if hasattr(value, "tolist") else value
        is_nested = is_list_like(value) and any(map(is_list_like, value))
        return clean(name, value, tuple[Coefficients, ...] if is_nested else Coefficients)


OneOrMoreTriples: TypeAlias = Annotated[Value, _OneOrMoreTriples()]
ProductDtype: TypeAlias = Annotated[str, Dtype(("float32", "bfloat16"))]

# A longer period would move a matrix by over 64 times the rate at once.
Batches: TypeAlias = Annotated[int, InRange(1, 256, whole=True, shapes_code=True)]

# A step for k batches is k to this power times as long: between the root of k, by which their
# noise adds up, and k, by which their signal does.
BATCHES_POWER = 0.75

COEFFICIENTS: Coefficients = (3.4445, -4.775, 2.0315)


def _rate(rule: "Muon") -> Array:
    """That of the present step, which is for several batches at a turn, and 0 between turns."""
    return rule.learning_rate * rule._batches**BATCHES_POWER  # noqa: SLF001


def _decay_argument(rule: "Muon") -> str:
    return "adam_weight_decay" if rule.uses_adam else "weight_decay"


@traits(
    multiplies_in_bfloat16=lambda rule: rule.ns_dtype == "bfloat16" and not rule.uses_adam,
    is_faster_stacked=lambda rule: not rule.uses_adam,
    has_matrix_work=lambda rule: not rule.uses_adam,
    slots_before_matrix_work=("m",),
    period=lambda rule: 1 if rule.uses_adam else rule.period,
    decay_argument=_decay_argument,
    own_decay_fraction=lambda rule: _rate(rule) * getattr(rule, _decay_argument(rule)),
    part_in_use=lambda rule: "Adam" if rule.uses_adam else None,
    has_lazy_tables=True,
)
@dataclass(frozen=True)
class Muon(OnMatrices):
    """Momentum that is made orthogonal for each matrix, with Adam for everything else.

        m = momentum * m + (1 - momentum) * g      (corrected for bias; looks ahead with `nesterov`)
        x = m / |m|;  `ns_steps` times:  x = a * x + (b * x x' + c * (x x')^2) x
        w = w - learning_rate * (sqrt(max(1, outputs / inputs)) * x + weight_decay * w)

    Each kernel is seen as its matrix of inputs by outputs, and each expert or group as one of its
    own. Biases, norms and embeddings take Adam's step.

    With a `period` of k, m still takes every batch, with a momentum of at least 1 - 1 / k. But w
    moves only at its turn, once in k batches, and then at k^0.75 times the rate.

    Jordan et al., 2024, https://kellerjordan.github.io/posts/muon/

    Args:
        epsilon: Added to |m|, and to the denominator of Adam's step.
        weight_decay: The share of each matrix that a step removes, multiplied by the rate.
        ns_steps: The number of Newton-Schulz iterations, which make x orthogonal.
        ns_coeffs: The iteration's a, b and c, or a list with those of each of the `ns_steps`.
        consistent_rms: If given, x is scaled by this times sqrt(max(inputs, outputs)) instead.
        adam_beta_1: The decay of the momentum in Adam's step.
        adam_beta_2: The decay of the second moment in Adam's step.
        adam_weight_decay: The weight decay in Adam's step, multiplied by the rate.
        exclude_layers: Selectors of further variables that take Adam's step, such as "@head".
        exclude_embeddings: If True, embeddings take Adam's step, and so does a variable whose name
            or whose layer's name contains "embedding".
        ns_dtype: The type that the iteration runs in, "float32" or "bfloat16". None keeps x's.
        period: The number of batches for each orthogonal step of a matrix, from 1 to 256.
    """

    learning_rate: Rate = 0.001
    momentum: Fraction = 0.95
    epsilon: Epsilon = 1e-8
    weight_decay: Rate = 0.0
    nesterov: bool = True
    ns_steps: Repeats = 5
    ns_coeffs: OneOrMoreTriples = COEFFICIENTS
    consistent_rms: Positive | None = None
    adam_beta_1: Fraction = 0.9
    adam_beta_2: Fraction = 0.999
    adam_weight_decay: Rate = 0.0
    exclude_layers: Selectors = None
    exclude_embeddings: bool = True
    ns_dtype: ProductDtype | None = field(default=None, kw_only=True)
    period: Batches = field(default=1, kw_only=True)

    supports_lazy = False
    uses_adam = False  # `for_variable` sets it for each variable.

    # A step sets these, with a period or where another device has the matrix. Public names could
    # clash with a subclass's arguments.
    _is_turn = True
    _batches = 1

    _slots_of_turns: ClassVar[tuple[str, ...]] = ()  # Those that `_step_of_matrices` changes.

    def __post_init__(self) -> None:
        super().__post_init__()
        listed = len(self._coefficients_by_step)
        if listed != self.ns_steps:
            raise ValueError(
                f"ns_coeffs lists {listed} iterations, so ns_steps must be {listed}. "
                f"Received: ns_steps={self.ns_steps}"
            )

    @property
    def _coefficients_by_step(self) -> tuple[Coefficients, ...]:
        is_one_triple = not isinstance(self.ns_coeffs[0], tuple)
        return (self.ns_coeffs,) * self.ns_steps if is_one_triple else self.ns_coeffs

    def for_variable(self, path: str, shape: tuple[int, ...]) -> Self:
        is_excluded = matches(self.exclude_layers, path)
        if is_excluded or (self.exclude_embeddings and _is_embedding(path, shape)):
            return self.knowing(uses_adam=True, supports_lazy=True)
        rule = super().for_variable(path, shape)
        return rule.knowing(uses_adam=not rule.is_matrix, supports_lazy=not rule.is_matrix)

    def slots(self) -> list[Slot]:
        return moment_slots() if self.uses_adam else [Slot("m", kind="momentum")]

    def corrected(self, m: Array, gradient: Array, decay: Array, step: Array) -> Array:
        """The momentum corrected for bias, and with `nesterov` one step ahead."""
        if not self.nesterov:
            return unbiased(m, decay, step)
        return looking_ahead(m, gradient, decay, step)

    def orthogonal(self, x: Array) -> Array:
        """The matrix `x`, or each in a stack, with its singular values brought near 1."""
        dtype = ops.dtype(x)
        x = x / (ops.norm(x, (-2, -1), keepdims=True) + self.epsilon)
        x = ops.cast(x, self.ns_dtype or dtype)
        x = newton_schulz.iterated(x, self._coefficients_by_step)
        return ops.cast(x, dtype)

    def direction(self, matrix: Array) -> Array:
        """The step for the momentum of a matrix, or of each in a stack, before the rate."""
        inputs, outputs = ops.shape(matrix)[-2:]
        if self.consistent_rms is None:
            scale = max(1, outputs / inputs) ** 0.5
        else:
            scale = self.consistent_rms * max(inputs, outputs) ** 0.5
        return scale * self.orthogonal(matrix)

    def _step_of_matrices(self, m_hat: Array, state: State) -> tuple[Array, State]:
        """The whole variable's step before the rate, and the changed slots other than m."""
        return self.on_each_matrix(self.direction, m_hat), {}

    def update(
        self, weight: Array, gradient: Array, state: State, step: Array
    ) -> tuple[Array, State]:
        if self.uses_adam:
            m, v = moments(state, gradient, self.adam_beta_1, self.adam_beta_2)
            m_hat = self.corrected(m, gradient, self.adam_beta_1, step)
            v_hat = unbiased(v, self.adam_beta_2, step)
            u = m_hat / (ops.sqrt(v_hat) + self.epsilon)
            move = self.learning_rate * (u + self.adam_weight_decay * weight)
            return weight - move, {"m": m, "v": v}

        momentum = self.momentum
        if self.period > 1:  # Otherwise it could forget a batch before the matrix's turn.
            momentum = ops.maximum(momentum, 1 - 1 / self.period)
        m = running_mean(state["m"], gradient, momentum)

        def at_turn() -> tuple[Array, State]:
            m_hat = self.corrected(m, gradient, momentum, step)
            u, further_slots = self._step_of_matrices(m_hat, state)
            move = _rate(self) * (u + self.weight_decay * weight)
            return weight - move, further_slots

        def between_turns() -> tuple[Array, State]:
            return weight, {name: state[name] for name in self._slots_of_turns}

        moved, further_slots = ops.cond(self._is_turn, at_turn, between_turns)
        return moved, {"m": m, **further_slots}


def _is_embedding(path: str, shape: tuple[int, ...]) -> bool:
    """A Dense named "embedding_1" counts too, because saved models have Adam's slots for it."""
    # Those of the layer and the variable, not the model's.
    own_names = path.lower().split("/")[-2:]
    is_named_so = any("embedding" in name for name in own_names)
    return is_named_so or anatomy_at(path, shape).role == "embedding"
