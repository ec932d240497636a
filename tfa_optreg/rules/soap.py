from dataclasses import dataclass
from typing import ClassVar

from tfa_optreg import ops
from tfa_optreg.checks import Count, Epsilon, Fraction, Rate, Repeats
from tfa_optreg.ops import Array
from tfa_optreg.rules.base import Rule, Slot, State
from tfa_optreg.rules.pieces import divide_or_zero, running_mean
from tfa_optreg.rules.traits import traits


@traits(branching_slots=("seen",))
@dataclass(frozen=True)
class SOAP(Rule):
    """Adam in the eigenbasis of Shampoo's preconditioner.

        for each axis:  C = mean(g g' along it, shampoo_beta);  Q = C's eigenvectors
        m = mean(g, beta_1);  v = mean((Q' g)^2, beta_2)
        w = w - learning_rate * sqrt(1 - beta_2^t) / (1 - beta_1^t) * Q (Q' m / (sqrt(v) + epsilon))
        w = w - learning_rate * weight_decay * w

    The first step only sets C and Q. After that, one power iteration refreshes Q every
    `precondition_frequency` steps. An axis longer than `max_precondition_dim` gets no C or Q, nor does
    a vector without `precondition_1d`. `shampoo_beta` defaults to beta_2.

    Vyas et al., 2024, https://arxiv.org/abs/2409.11321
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

    axes: ClassVar[tuple[tuple[int, int], ...]] = ()
    supports_lazy = False

    def for_variable(self, path: str, shape: tuple[int, ...]) -> Rule:
        longest = self.max_precondition_dim if len(shape) > 1 or self.precondition_1d else 0
        return self.knowing(
            axes=tuple((axis, size) for axis, size in enumerate(shape) if 0 < size <= longest)
        )

    def compiles(self) -> bool:
        return not self.axes  # XLA's eigh and QR are far slower than TensorFlow's.

    def slots(self) -> list[Slot]:
        squares = [
            Slot(f"{name}_{axis}", (size, size))
            for axis, size in self.axes
            for name in ("covariance", "basis")
        ]
        # Rotating m spreads its rounding errors into directions where v is tiny, and those would take huge steps.
        m = Slot("m", kind="momentum", precision="float32" if self.axes else "int8")
        return [m, Slot("v", kind="square"), *squares, Slot("seen", ())]

    def rotated(self, x: Array, state: State, back: bool = False) -> Array:
        rank = len(x.shape)
        for axis, _ in self.axes:
            x = ops.tensordot(x, state[f"basis_{axis}"], [axis], [int(back)])
            x = ops.transpose(x, [*range(axis), rank - 1, *range(axis, rank - 1)])
        return x

    def covariances(self, gradient: Array, state: State) -> State:
        decay = self.beta_2 if self.shampoo_beta is None else self.shampoo_beta
        slots = {}
        for axis, _ in self.axes:
            others = [other for other in range(len(gradient.shape)) if other != axis]
            outer = ops.tensordot(gradient, gradient, others, others)
            slots[f"covariance_{axis}"] = running_mean(state[f"covariance_{axis}"], outer, decay)
        return slots

    def first_bases(self, state: State) -> State:
        slots = dict(state)
        for axis, _ in self.axes:
            values, vectors = ops.eigh(_scaled(state[f"covariance_{axis}"]))
            slots[f"basis_{axis}"] = ops.take(vectors, ops.argsort(-values), 1)
        return slots

    def refreshed_bases(self, state: State) -> State:
        slots = dict(state)
        for axis, _ in self.axes:
            basis = state[f"basis_{axis}"]
            product = ops.tensordot(_scaled(state[f"covariance_{axis}"]), basis, [1], [0])
            order = ops.argsort(-ops.diagonal(ops.tensordot(basis, product, [0], [0])))
            slots["v"] = ops.take(slots["v"], order, axis)
            slots[f"basis_{axis}"] = ops.qr(ops.take(product, order, 1))[0]
        return slots

    def update(
        self, weight: Array, gradient: Array, state: State, step: Array
    ) -> tuple[Array, State]:
        # Counted for each variable, as one whose first gradient comes late still needs its first basis.
        count = state["seen"]
        state = {**state, **self.covariances(gradient, state), "seen": count + 1}

        def descend() -> tuple[Array, State]:
            m = running_mean(state["m"], gradient, self.beta_1)
            v = running_mean(state["v"], ops.square(self.rotated(gradient, state)), self.beta_2)
            u = self.rotated(
                self.rotated(m, state) / (ops.sqrt(v) + self.epsilon), state, back=True
            )
            t = ops.zeros_like(step) + count
            correction = (
                ops.sqrt(1 - self.beta_2**t) / (1 - self.beta_1**t) if self.correct_bias else 1.0
            )
            moved = (weight - self.learning_rate * correction * u) * (
                1 - self.learning_rate * self.weight_decay
            )
            slots = {**state, "m": m, "v": v}
            is_due = ops.equal(count % self.precondition_frequency, 0)
            return moved, ops.cond(is_due, lambda: self.refreshed_bases(slots), lambda: slots)

        return ops.cond(count > 0, descend, lambda: (weight, self.first_bases(state)))


def _scaled(covariance: Array) -> Array:
    """The same eigenvectors, from numbers whose squares cannot overflow."""
    return divide_or_zero(covariance, ops.sum(ops.diagonal(covariance)))
