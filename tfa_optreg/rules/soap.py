from dataclasses import dataclass
from typing import ClassVar

from tfa_optreg import ops
from tfa_optreg.checks import Count, Epsilon, Fraction, Rate, Repeats
from tfa_optreg.ops import Array
from tfa_optreg.rules.base import Rule, Slot, State
from tfa_optreg.rules.pieces import (
    SizedAxes,
    multiplied_along,
    preconditioned_axes,
    running_covariances,
    running_mean,
    with_unit_trace,
)
from tfa_optreg.rules.traits import traits


@traits(
    branching_slots=("seen",),
    # A subclass may refresh at other steps.
    has_matrix_work=lambda rule: type(rule) is SOAP and bool(rule.axes),
    slots_before_matrix_work=("m",),
    is_matrix_work_due=lambda rule, state: _refreshes(rule, state["seen"]),
)
@dataclass(frozen=True)
class SOAP(Rule):
    """Adam in the eigenbasis of Shampoo's preconditioner.

        for each axis:  C = mean(g g' along it, shampoo_beta);  Q = C's eigenvectors
        m = mean(g, beta_1);  v = mean((Q' g)^2, beta_2)
        w = w - learning_rate * sqrt(1 - beta_2^t) / (1 - beta_1^t) * Q (Q' m / (sqrt(v) + epsilon))
        w = w - learning_rate * weight_decay * w

    The first step only sets C and Q. After that, each refresh of Q is one power iteration.

    Vyas et al., 2024, https://arxiv.org/abs/2409.11321

    Args:
        shampoo_beta: The decay of C. Defaults to beta_2.
        weight_decay: The share of each weight that a step removes, multiplied by the rate.
        precondition_frequency: The number of steps from one refresh of Q to the next.
        max_precondition_dim: An axis longer than this gets no C or Q.
        precondition_1d: If True, a vector gets a C and a Q too.
        correct_bias: If False, the factor sqrt(1 - beta_2^t) / (1 - beta_1^t) is left out.
    """

    learning_rate: Rate = 0.003
    beta_1: Fraction = 0.95
    beta_2: Fraction = 0.95
    shampoo_beta: Fraction | None = None
    epsilon: Epsilon = 1e-8
    weight_decay: Rate = 0.01
    precondition_frequency: Repeats = 10
    max_precondition_dim: Count = 10000
    precondition_1d: bool = False
    correct_bias: bool = True

    # The axes of the variable at hand that have a C and a Q, each with its size.
    axes: ClassVar[SizedAxes] = ()
    suits_xla = False  # `for_variable` sets both.
    supports_lazy = False
    _is_turn = True  # False where another device finds Q.

    def for_variable(self, path: str, shape: tuple[int, ...]) -> Rule:
        axes = preconditioned_axes(shape, self.max_precondition_dim, self.precondition_1d)
        return self.knowing(axes=axes, suits_xla=not axes)

    def compiles(self) -> bool:
        return self.suits_xla  # XLA's eigh and QR are far slower than TensorFlow's.

    def slots(self) -> list[Slot]:
        # Rotating m spreads its rounding errors into directions where v is tiny, and those would
        # take huge steps. So an m that is rotated is kept in float32.
        m = Slot("m", kind="momentum", precision="float32" if self.axes else "int8")
        slots = [m, Slot("v", kind="square")]
        for axis, size in self.axes:
            slots.append(Slot(f"covariance_{axis}", (size, size)))
            slots.append(Slot(f"basis_{axis}", (size, size)))
        slots.append(Slot("seen", ()))
        return slots

    def rotated(self, x: Array, state: State, back: bool = False) -> Array:
        """`x` in the eigenbasis, Q' x, or with `back` out of it again, Q x."""
        basis_axis = 1 if back else 0
        for axis, _ in self.axes:
            x = multiplied_along(x, axis, state[f"basis_{axis}"], basis_axis)
        return x

    def covariances(self, gradient: Array, state: State) -> State:
        decay = self.beta_2 if self.shampoo_beta is None else self.shampoo_beta
        return running_covariances(state, gradient, self.axes, decay)

    def first_bases(self, state: State) -> State:
        slots = dict(state)
        for axis, _ in self.axes:
            values, vectors = ops.eigh(with_unit_trace(state[f"covariance_{axis}"]))
            largest_first = ops.argsort(-values)
            slots[f"basis_{axis}"] = ops.take(vectors, largest_first, 1)
        return slots

    def refreshed_bases(self, state: State) -> State:
        """The state after one power iteration, with v reordered as the new bases are."""
        slots = dict(state)
        for axis, _ in self.axes:
            basis = state[f"basis_{axis}"]
            covariance = with_unit_trace(state[f"covariance_{axis}"])
            product = ops.tensordot(covariance, basis, [1], [0])
            eigenvalues = ops.diagonal(ops.tensordot(basis, product, [0], [0]))
            largest_first = ops.argsort(-eigenvalues)
            slots["v"] = ops.take(slots["v"], largest_first, axis)
            q, _ = ops.qr(ops.take(product, largest_first, 1))
            slots[f"basis_{axis}"] = q
        return slots

    def update(
        self, weight: Array, gradient: Array, state: State, step: Array
    ) -> tuple[Array, State]:
        # A slot counts the steps, because a variable whose first gradient comes after step 1
        # still needs its first basis.
        count = state["seen"]
        state = {**state, **self.covariances(gradient, state), "seen": count + 1}

        def begin() -> tuple[Array, State]:
            # This is 0, or NaN where the gradient has spoiled C, which the weight must show.
            no_move = gradient - gradient
            return weight + no_move, self.first_bases(state) if self._is_turn else state

        def descend() -> tuple[Array, State]:
            m = running_mean(state["m"], gradient, self.beta_1)
            rotated_gradient = self.rotated(gradient, state)
            v = running_mean(state["v"], ops.square(rotated_gradient), self.beta_2)
            rotated_u = self.rotated(m, state) / (ops.sqrt(v) + self.epsilon)
            u = self.rotated(rotated_u, state, back=True)

            t = ops.zeros_like(step) + count
            correction = 1.0
            if self.correct_bias:
                correction = ops.sqrt(1 - self.beta_2**t) / (1 - self.beta_1**t)
            moved = weight - self.learning_rate * correction * u
            decayed = moved * (1 - self.learning_rate * self.weight_decay)

            slots = {**state, "m": m, "v": v}
            is_due = self._is_turn and _refreshes(self, count)
            return decayed, ops.cond(is_due, lambda: self.refreshed_bases(slots), lambda: slots)

        return ops.cond(count > 0, descend, begin)


def _refreshes(rule: SOAP, count: Array) -> Array:
    """The first step does too, whose count is 0."""
    return ops.equal(count % rule.precondition_frequency, 0)
