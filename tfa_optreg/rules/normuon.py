from dataclasses import dataclass, field

from tfa_optreg import ops
from tfa_optreg.checks import Fraction
from tfa_optreg.ops import Array
from tfa_optreg.rules.base import Slot, State
from tfa_optreg.rules.matrices import axes_of
from tfa_optreg.rules.muon import Muon
from tfa_optreg.rules.pieces import divide_or_zero, running_mean


@dataclass(frozen=True)
class NorMuon(Muon):
    """Muon, with each output neuron's step divided by its own running root mean square.

        x = Muon's step for the matrix, before the rate
        v = beta_2 * v + (1 - beta_2) * (the mean of x^2 over each output's inputs)
        y = x / (sqrt(v) + epsilon)
        w = w - learning_rate * (y * rms(x) / rms(y) + weight_decay * w)

    The step is as long as Muon's, as in the authors' code. `consistent_rms=0.2` gives the paper's
    length. The matrices, the momentum and Adam's step for all other variables are Muon's.

    Li et al., 2025, https://arxiv.org/abs/2510.05491

    Args:
        epsilon: Added to |m|, to sqrt(v), and to the denominator of Adam's step.
        consistent_rms: If given, it takes the place of rms(x).
        beta_2: The decay of v, from one orthogonal step to the next.
    """

    beta_2: Fraction = field(default=0.95, kw_only=True)

    _slots_of_turns = ("v",)

    def slots(self) -> list[Slot]:
        if self.uses_adam:
            return super().slots()
        axes = axes_of(self)
        return [*super().slots(), Slot("v", axes=axes.batch + axes.outputs, kind="square")]

    def _step_of_matrices(self, m_hat: Array, state: State) -> tuple[Array, State]:
        x, _ = super()._step_of_matrices(m_hat, state)
        mean_squares = ops.mean(ops.square(x), axes_of(self).inputs, keepdims=True)
        v = running_mean(state["v"], mean_squares, self.beta_2)
        y = x / (ops.sqrt(v) + self.epsilon)
        wanted_rms = self.consistent_rms
        if wanted_rms is None:
            wanted_rms = self.on_each_matrix(_filled_with_rms, x)
        return wanted_rms * self.on_each_matrix(_with_unit_rms, y), {"v": v}


def _rms(matrix: Array) -> Array:
    """Of a matrix, or of each in a stack."""
    return ops.sqrt(ops.mean(ops.square(matrix), (-2, -1), keepdims=True))


def _filled_with_rms(matrix: Array) -> Array:
    return _rms(matrix) * ops.ones_like(matrix)


def _with_unit_rms(matrix: Array) -> Array:
    return divide_or_zero(matrix, _rms(matrix))
