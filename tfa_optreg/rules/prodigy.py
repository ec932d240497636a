from dataclasses import dataclass
from typing import Annotated

from tfa_optreg import ops
from tfa_optreg.checks import Epsilon, Fraction, InRange, Positive, Rate
from tfa_optreg.ops import Array
from tfa_optreg.rules.base import Rule, Slot, State
from tfa_optreg.rules.pieces import divide_or_zero, moment_slots, moments
from tfa_optreg.rules.traits import traits


@traits(shared_arguments=("beta_3", "d0", "d_coef", "growth_rate"))
@dataclass(frozen=True)
class Prodigy(Rule):
    """Adam that finds its own step size d from the distance travelled. Leave the rate at 1.

        m = mean(d * g, beta_1);  v = mean((d * g)^2, beta_2);  a = d * learning_rate
        r = beta_3 * r + d / d0 * a * <g, first w - w>;  s = beta_3 * s + d / d0 * a * g
        d = max(d, d_coef * r / sum(|s|))      (sums over all variables)
        w = w - a * (m / (sqrt(v) + d * epsilon) + weight_decay * w)

    Mishchenko and Defazio, 2023, https://arxiv.org/abs/2306.06101

    Args:
        learning_rate: A factor on d. Leave it at 1, or give a schedule that peaks at 1.
        beta_3: The decay of r and s. Defaults to sqrt(beta_2).
        weight_decay: The share of each weight that a step removes, multiplied by d and the rate.
        decouple: If False, `weight_decay * w` is added to g instead.
        use_bias_correction: If True, a is multiplied by sqrt(1 - beta_2^t) / (1 - beta_1^t).
        safeguard_warmup: If True, s uses d in place of a, and so leaves the rate out.
        d0: Where d starts.
        d_coef: A factor on the estimate of d.
        growth_rate: If given, the highest factor by which d grows in one step, once it is above d0.
    """

    learning_rate: Rate = 1.0
    beta_1: Fraction = 0.9
    beta_2: Fraction = 0.999
    beta_3: Fraction | None = None
    epsilon: Epsilon = 1e-8
    weight_decay: Rate = 0.0
    decouple: bool = True
    use_bias_correction: bool = False
    safeguard_warmup: bool = False
    d0: Positive = 1e-6
    d_coef: Positive = 1.0
    growth_rate: Annotated[float, InRange(1)] | None = None

    supports_lazy = False

    def slots(self) -> list[Slot]:
        return [*moment_slots(), Slot("s"), Slot("start", initial="weight")]

    def shared_slots(self) -> list[Slot]:
        return [
            Slot("d", (), initial=self.d0),
            Slot("previous_d", (), initial=self.d0),
            Slot("d_max", (), initial=self.d0),
            Slot("r", ()),
        ]

    def step_size(self, d: Array, step: Array) -> Array:
        correction = 1.0
        if self.use_bias_correction:
            correction = ops.sqrt(1 - self.beta_2**step) / (1 - self.beta_1**step)
        return d * self.learning_rate * correction

    def effective_rate(self, shared: State, step: Array) -> Array:
        return self.step_size(shared["previous_d"], step)

    def faded(self, total: Array) -> Array:
        beta_3 = ops.sqrt(self.beta_2) if self.beta_3 is None else self.beta_3
        return total * beta_3

    def coupled(self, gradient: Array, weight: Array) -> Array:
        return gradient if self.decouple else gradient + self.weight_decay * weight

    def next_s(self, s: Array, gradient: Array, d: Array, step: Array) -> Array:
        if self.safeguard_warmup:
            # The sign is 0 at a rate of 0, so that such a step adds nothing to s.
            size = d * ops.sign(self.learning_rate)
        else:
            size = self.step_size(d, step)
        return self.faded(s) + d / self.d0 * size * gradient

    def measure(self, weight: Array, gradient: Array, state: State, step: Array) -> State:
        gradient = self.coupled(gradient, weight)
        d = ops.maximum(state["d"], self.d0)
        alignment = ops.sum(gradient * (state["start"] - weight))
        progress = d / self.d0 * self.step_size(d, step) * alignment
        s = self.next_s(state["s"], gradient, d, step)
        size = ops.sum(ops.abs(s))
        return {"progress": progress, "size": ops.where(self.learning_rate > 0, size, 0.0)}

    def update_shared(self, sums: State, shared: State, step: Array) -> State:
        r = self.faded(shared["r"]) + sums["progress"]
        estimate = divide_or_zero(self.d_coef * r, sums["size"])
        # If the slots were reset to zero, d starts again from d0.
        previous = ops.maximum(shared["d"], self.d0)
        d_max = ops.maximum(ops.maximum(shared["d_max"], previous), estimate)
        d = d_max
        if self.growth_rate is not None:
            limited = ops.minimum(d_max, previous * self.growth_rate)
            d = ops.where(previous > self.d0, limited, d_max)
        return {"d": d, "previous_d": previous, "d_max": d_max, "r": r}

    def update(
        self, weight: Array, gradient: Array, state: State, step: Array
    ) -> tuple[Array, State]:
        gradient = self.coupled(gradient, weight)
        d = state["previous_d"]  # `update_shared` has already put the next step's d in "d".
        m, v = moments(state, d * gradient, self.beta_1, self.beta_2)
        u = m / (ops.sqrt(v) + state["d"] * self.epsilon)
        if self.decouple:
            u = u + self.weight_decay * weight
        s = self.next_s(state["s"], gradient, d, step)
        return weight - self.step_size(d, step) * u, {"m": m, "v": v, "s": s}
