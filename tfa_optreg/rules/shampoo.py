from dataclasses import dataclass
from typing import ClassVar, Literal

from tfa_optreg import ops
from tfa_optreg.checks import Count, Epsilon, Fraction, Positive, Rate, Repeats
from tfa_optreg.ops import Array
from tfa_optreg.rules.base import Rule, Slot, State
from tfa_optreg.rules.pieces import (
    SizedAxes,
    divide_or_zero,
    multiplied_along,
    preconditioned_axes,
    running_covariances,
    running_mean,
    unbiased,
    with_unit_trace,
)
from tfa_optreg.rules.traits import traits


@traits(
    branching_slots=("seen",),
    # A subclass may refresh at other steps.
    has_matrix_work=lambda rule: type(rule) is Shampoo and bool(rule.preconditioned),
    slots_before_matrix_work=("m",),
    is_matrix_work_due=lambda rule, state: _refreshes(rule, state["seen"] + 1),
)
@dataclass(frozen=True)
class Shampoo(Rule):
    """A step in the direction of Shampoo's preconditioner, with the length of Adam's.

        m = mean(g, beta_1), corrected for bias
        a = the grafted method's step for m; Adam's is m / (sqrt(v) + epsilon)
        for each of k axes:  C = mean(g g' along it, shampoo_beta)
                             R = (C + matrix_epsilon * C's largest eigenvalue)^(-1 / (2k))
        s = m, multiplied by each R along its axis
        w = w - learning_rate * (s * |a| / |s| + weight_decay * w)

    A variable steps by a alone until `start_preconditioning_step`, and for good if no axis has a C.
    Axes are taken as they are: short ones are not merged, and long ones are not cut into blocks.

    Shi et al., 2023, https://arxiv.org/abs/2309.06497
    Anil et al., 2020, https://arxiv.org/abs/2002.09018

    Args:
        beta_2: The decay of v, for grafting Adam or RMSprop.
        shampoo_beta: The decay of C. Defaults to beta_2.
        epsilon: Added to the denominator of the grafted method's step.
        weight_decay: The share of each weight that a step removes, multiplied by the rate.
        precondition_frequency: The number of steps from one refresh of R to the next.
        start_preconditioning_step: The step, counted from 1, that first computes R and uses it.
            Defaults to precondition_frequency.
        max_precondition_dim: An axis longer than this gets no C or R, and does not count in k.
        precondition_1d: If True, a vector gets a C and an R too.
        grafting: The method whose step gives the length, and so whose rates suit. "rmsprop" does
            not correct v for bias, "adagrad" sums the squares, and "sgd" has a = m and no v.
        matrix_epsilon: The share of C's largest eigenvalue that is added to each, as in Google's
            code. Meta's `epsilon` is an absolute amount, so its values do not carry over.
        inverse_root: If given, it takes the place of 2k.
    """

    learning_rate: Rate = 0.001
    beta_1: Fraction = 0.9
    beta_2: Fraction = 0.999
    shampoo_beta: Fraction | None = None
    epsilon: Epsilon = 1e-8
    weight_decay: Rate = 0.0
    precondition_frequency: Repeats = 10
    start_preconditioning_step: Repeats | None = None
    max_precondition_dim: Count = 4096
    precondition_1d: bool = False
    grafting: Literal["adam", "rmsprop", "adagrad", "sgd"] = "adam"
    matrix_epsilon: Positive = 1e-6
    inverse_root: Positive | None = None

    # The axes of the variable at hand that have a C and an R, each with its size.
    preconditioned: ClassVar[SizedAxes] = ()
    suits_xla = False  # `for_variable` sets both.
    supports_lazy = False
    _is_turn = True  # False where another device refreshes R.

    def for_variable(self, path: str, shape: tuple[int, ...]) -> Rule:
        axes = preconditioned_axes(shape, self.max_precondition_dim, self.precondition_1d)
        return self.knowing(preconditioned=axes, suits_xla=not axes)

    def compiles(self) -> bool:
        return self.suits_xla  # XLA's eigh is far slower than TensorFlow's.

    def slots(self) -> list[Slot]:
        # R magnifies the rounding errors of m in directions that no gradient has had. So an m that
        # is preconditioned is kept in float32.
        slots = [Slot("m", kind="momentum", precision="float32" if self.preconditioned else "int8")]
        if self.grafting != "sgd":
            slots.append(Slot("v", kind="square"))
        for axis, size in self.preconditioned:
            slots.append(Slot(f"covariance_{axis}", (size, size)))
            slots.append(Slot(f"root_{axis}", (size, size)))
        if self.preconditioned:
            # Its own count, because only a slot can be read where the branch is taken.
            slots.append(Slot("seen", ()))
        return slots

    def grafted_step(
        self, m_hat: Array, gradient: Array, state: State, step: Array
    ) -> tuple[Array, State]:
        """The grafted method's step before the rate, and its changed slots."""
        if self.grafting == "sgd":
            return m_hat, {}
        if self.grafting == "adagrad":
            v = state["v"] + ops.square(gradient)
        else:
            v = running_mean(state["v"], ops.square(gradient), self.beta_2)
        v_hat = unbiased(v, self.beta_2, step) if self.grafting == "adam" else v
        return m_hat / (ops.sqrt(v_hat) + self.epsilon), {"v": v}

    def root(self, covariance: Array) -> Array:
        """R, scaled to a largest eigenvalue of 1. Grafting sets the length whatever R's scale."""
        degree = 2 * len(self.preconditioned) if self.inverse_root is None else self.inverse_root
        values, vectors = _spectrum(covariance)
        damped = divide_or_zero(values, ops.max(values)) + self.matrix_epsilon
        powers = (ops.min(damped) / damped) ** (1 / degree)
        return ops.tensordot(vectors * powers, vectors, [1], [1])

    def roots(self, covariances: State, state: State, count: Array) -> State:
        """Each axis's R for a variable's step `count`: a new one if that is due, or the last."""

        def refreshed() -> State:
            return {
                f"root_{axis}": self.root(covariances[f"covariance_{axis}"])
                for axis, _ in self.preconditioned
            }

        def kept() -> State:
            return {f"root_{axis}": state[f"root_{axis}"] for axis, _ in self.preconditioned}

        return ops.cond(self._is_turn and _refreshes(self, count), refreshed, kept)

    def preconditioned_step(self, m_hat: Array, grafted: Array, roots: State) -> Array:
        """Shampoo's direction, with the length of the grafted step."""
        s = divide_or_zero(m_hat, ops.norm(m_hat))
        for axis, _ in self.preconditioned:
            s = multiplied_along(s, axis, roots[f"root_{axis}"])
        length = ops.norm(s)
        rescaled = divide_or_zero(s, length) * ops.norm(grafted)
        # The roots are zero until their first refresh, so until then the grafted step is taken.
        return ops.where(length > 0, rescaled, grafted)

    def update(
        self, weight: Array, gradient: Array, state: State, step: Array
    ) -> tuple[Array, State]:
        m = running_mean(state["m"], gradient, self.beta_1)
        m_hat = unbiased(m, self.beta_1, step)
        u, slots = self.grafted_step(m_hat, gradient, state, step)
        if self.preconditioned:
            count = state["seen"] + 1
            decay = self.beta_2 if self.shampoo_beta is None else self.shampoo_beta
            covariances = running_covariances(state, gradient, self.preconditioned, decay)
            roots = self.roots(covariances, state, count)
            u = self.preconditioned_step(m_hat, u, roots)
            slots = {**slots, **covariances, **roots, "seen": count}
        move = self.learning_rate * (u + self.weight_decay * weight)
        return weight - move, {"m": m, **slots}


def _refreshes(rule: Shampoo, count: Array) -> Array:
    since_start = count - (rule.start_preconditioning_step or rule.precondition_frequency)
    return (since_start >= 0) & ops.equal(since_start % rule.precondition_frequency, 0)


def _spectrum(covariance: Array) -> tuple[Array, Array]:
    """The eigenvalues, as shares of their sum, and the eigenvectors."""
    # PyTorch's eigh raises or gives NaN on rows of zeros, so the mean eigenvalue is added for it.
    size = covariance.shape[0]
    shift = 1 / size
    shifted = with_unit_trace(covariance) + shift * ops.eye(size, like=covariance)
    values, vectors = ops.eigh(shifted)
    # Rounding makes some eigenvalues of a singular matrix negative.
    return ops.maximum(values - shift, 0.0), vectors
