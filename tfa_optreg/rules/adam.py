from dataclasses import dataclass

from tfa_optreg import ops
from tfa_optreg.checks import Epsilon, Fraction, Rate
from tfa_optreg.ops import Array
from tfa_optreg.rules.base import Slot, State
from tfa_optreg.rules.pieces import AdamLike, Decoupled, highest, moment_slots, moments
from tfa_optreg.rules.traits import traits


@traits(survives_overflow=True)
@dataclass(frozen=True)
class Adam(AdamLike):
    """Scales each weight's momentum by the size of its recent gradients, as Keras's Adam does.

        m = beta_1 * m + (1 - beta_1) * g
        v = beta_2 * v + (1 - beta_2) * g^2
        w = w - learning_rate * sqrt(1 - beta_2^t) / (1 - beta_1^t) * m / (sqrt(v) + epsilon)

    `amsgrad` divides by the highest v so far.

    Kingma and Ba, 2014, https://arxiv.org/abs/1412.6980
    """

    learning_rate: Rate = 0.001
    beta_1: Fraction = 0.9
    beta_2: Fraction = 0.999
    epsilon: Epsilon = 1e-7
    amsgrad: bool = False

    def slots(self) -> list[Slot]:
        return moment_slots(self.amsgrad)

    def update(
        self, weight: Array, gradient: Array, state: State, step: Array
    ) -> tuple[Array, State]:
        m, v = moments(state, gradient, self.beta_1, self.beta_2)
        v, slots = highest(v, state)
        rate = self.learning_rate * ops.sqrt(1 - self.beta_2**step) / (1 - self.beta_1**step)
        move = rate * self.agreeing(m, gradient) / (ops.sqrt(v) + self.epsilon)
        return weight - move, {"m": m, **slots}


@dataclass(frozen=True)
class LazyAdam(Adam):
    """Adam that touches only the rows of an embedding that are in the batch.

        m = beta_1 * m + (1 - beta_1) * g
        v = beta_2 * v + (1 - beta_2) * g^2
        w = w - learning_rate * sqrt(1 - beta_2^t) / (1 - beta_1^t) * m / (sqrt(v) + epsilon)

    t counts all steps, not those in which a row was seen.

    Kingma and Ba, 2014, https://arxiv.org/abs/1412.6980
    """

    lazy_by_default = True


def _doubt_large_decay(rule: "AdamW", name: str) -> str | None:
    """A decay above the rate was most likely chosen for Keras's AdamW."""
    if name != "weight_decay":
        return None
    decay = rule.weight_decay
    rate = rule.learning_rate
    are_numbers = isinstance(decay, float) and isinstance(rate, float)
    decay_exceeds_rate = are_numbers and decay > rate > 0
    if not decay_exceeds_rate:
        return None
    return (
        f"This AdamW takes weight_decay={decay:g} of each weight at every step, as Addons' does. "
        f"The decay is not multiplied by the rate of {rate:g}. For Keras's meaning, "
        "use tfa_optreg.optimizers.Adam(weight_decay=...) or keras.optimizers.AdamW."
    )


@traits(doubt=_doubt_large_decay)
@dataclass(frozen=True)
class AdamW(Adam, Decoupled):
    """Adam after a weight decay that, unlike Keras's, is not multiplied by the learning rate.

        w = w - weight_decay * w
        w = Adam's step from w

    Loshchilov and Hutter, 2017, https://arxiv.org/abs/1711.05101
    """

    def update(
        self, weight: Array, gradient: Array, state: State, step: Array
    ) -> tuple[Array, State]:
        return super().update(self.decayed(weight), gradient, state, step)
