from dataclasses import dataclass
from typing import Literal

from tfa_optreg import ops
from tfa_optreg.checks import Epsilon, Fraction, NonNegative, Rate
from tfa_optreg.ops import Array
from tfa_optreg.rules.base import Slot, State
from tfa_optreg.rules.pieces import AdamLike, is_zero, proximal, running_mean
from tfa_optreg.rules.traits import traits


@traits(attribute_aliases=(("beta_1", "beta1"), ("beta_2", "beta2")))
@dataclass(frozen=True)
class Yogi(AdamLike):
    """Adam whose second moment changes by addition, so the step size cannot jump.

        m = beta1 * m + (1 - beta1) * g
        v = v + (1 - beta2) * sign(g^2 - v) * g^2      (with "tanh", tanh(10 * (g^2 - v)))
        a = learning_rate * sqrt(1 - beta2^t) / (1 - beta1^t) / (sqrt(v) + epsilon)
        z = w - a * m;  w = sign(z) * max(|z| - l1 * a, 0) / (1 + l2 * a)

    Zaheer et al., 2018, https://papers.nips.cc/paper/8186-adaptive-methods-for-nonconvex-optimization
    """

    learning_rate: Rate = 0.01
    beta1: Fraction = 0.9
    beta2: Fraction = 0.999
    epsilon: Epsilon = 1e-3
    l1_regularization_strength: NonNegative = 0.0
    l2_regularization_strength: NonNegative = 0.0
    initial_accumulator_value: NonNegative = 1e-6
    activation: Literal["sign", "tanh"] = "sign"

    def slots(self) -> list[Slot]:
        v = Slot("v", initial=self.initial_accumulator_value)
        return [v] if is_zero(self.beta1) else [v, Slot("m", kind="momentum")]

    def update(
        self, weight: Array, gradient: Array, state: State, step: Array
    ) -> tuple[Array, State]:
        squared = ops.square(gradient)
        change = (
            ops.sign(squared - state["v"])
            if self.activation == "sign"
            else ops.tanh(10 * (squared - state["v"]))
        )
        slots = {"v": state["v"] + (1 - self.beta2) * change * squared}
        if "m" in state:
            slots["m"] = running_mean(state["m"], gradient, self.beta1)
        rate = self.learning_rate * ops.sqrt(1 - self.beta2**step) / (1 - self.beta1**step)
        rate = rate / (ops.sqrt(slots["v"]) + self.epsilon)
        moved = weight - rate * self.agreeing(slots.get("m", gradient), gradient)
        return proximal(
            moved, rate, self.l1_regularization_strength, self.l2_regularization_strength
        ), slots
