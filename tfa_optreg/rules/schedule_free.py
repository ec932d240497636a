from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

from tfa_optreg import ops
from tfa_optreg.checks import Count, Epsilon, Fraction, InRange, NonNegative, Rate
from tfa_optreg.ops import Array
from tfa_optreg.rules.base import Rule, Slot, State
from tfa_optreg.rules.pieces import divide_or_zero, is_zero, running_mean, unbiased
from tfa_optreg.rules.traits import traits


@traits(rate_schedule_arguments=("warmup_steps",), shared_arguments=("r", "weight_lr_power"))
@dataclass(frozen=True)
class ScheduleFree(Rule):
    """Steps a point z, averages it into x, and takes gradients at y, between the two.

    The variable holds y, or x while its `evaluating` slot is 1.

    Args:
        weight_decay: The share of y that a step takes from z, multiplied by the rate.
        warmup_steps: The number of steps over which the rate rises in a line from 0.
        r: The power of t in a step's weight in the mean x.
        weight_lr_power: The power of the highest rate so far in a step's weight in the mean x.
    """

    if TYPE_CHECKING:
        learning_rate: Rate = 0.0
        weight_decay: Rate = 0.0
        warmup_steps: int = 0
        r: float = 0.0
        weight_lr_power: float = 0.0

    supports_lazy = False

    def interpolation(self) -> Array:
        """x's share in y."""
        raise NotImplementedError

    def direction(self, gradient: Array, state: State, step: Array) -> tuple[Array, State]:
        return gradient, {}

    def slots(self) -> list[Slot]:
        return [Slot("z", initial="weight"), Slot("evaluating", ())]

    def shared_slots(self) -> list[Slot]:
        return [Slot("highest_rate", ()), Slot("weight_sum", ()), Slot("share", ())]

    def rate(self, step: Array) -> Array:
        if is_zero(self.warmup_steps):
            return self.learning_rate
        risen = ops.minimum(self.optimizer_step(step) / self.warmup_steps, 1.0)
        return self.learning_rate * risen

    def effective_rate(self, shared: State, step: Array) -> Array:
        return self.rate(step)

    def update_shared(self, sums: State, shared: State, step: Array) -> State:
        highest_rate = ops.maximum(shared["highest_rate"], self.rate(step))
        weight = step**self.r * highest_rate**self.weight_lr_power
        total = shared["weight_sum"] + weight
        return {
            "highest_rate": highest_rate,
            "weight_sum": total,
            "share": divide_or_zero(weight, total),
        }

    def update(
        self, weight: Array, gradient: Array, state: State, step: Array
    ) -> tuple[Array, State]:
        y, mode = self.for_training(weight, state, step)
        u, slots = self.direction(gradient, state, step)
        u = self.rate(step) * (u + self.weight_decay * y)
        z = state["z"] - u
        # This gives y = interpolation * x + (1 - interpolation) * z, without storing x.
        share = state["share"]
        averaged = y + share * (z - y)
        y = averaged - (1 - self.interpolation()) * (1 - share) * u
        return y, {"z": z, **mode, **slots}

    def for_evaluation(self, weight: Array, state: State, step: Array) -> tuple[Array, State]:
        x = weight + (1 - 1 / self.interpolation()) * (state["z"] - weight)
        is_already_x = (state["evaluating"] > 0) | (step < 1)
        return ops.where(is_already_x, weight, x), {"evaluating": ops.minimum(step, 1.0)}

    def for_training(self, weight: Array, state: State, step: Array) -> tuple[Array, State]:
        y = weight + (1 - self.interpolation()) * (state["z"] - weight)
        is_x = state["evaluating"] > 0
        return ops.where(is_x, y, weight), {"evaluating": ops.zeros_like(step)}

    def constrained(
        self, weight: Array, state: State, constraint: Callable[[Array], Array]
    ) -> tuple[Array, State]:
        # z is constrained too, or it would drift ever further out, and take its mean x along.
        z = constraint(state["z"])
        # y follows that change: it holds z directly, and through this step's share of x.
        share_of_z = 1 - self.interpolation() * (1 - state["share"])
        y = weight + share_of_z * (z - state["z"])
        return constraint(y), {"z": z}


Interpolation: TypeAlias = Annotated[Any, InRange(0, 1, "()", varies=True)]


@dataclass(frozen=True)
class ScheduleFreeSGD(ScheduleFree):
    """SGD that needs no decaying schedule, because it evaluates an average of its path.

        z = z - learning_rate * (g + weight_decay * y)      (g is taken at y)
        x = mean of z, weighted by t^r * (highest rate so far)^weight_lr_power
        y = momentum * x + (1 - momentum) * z

    The model trains at y, and `fit` leaves it at x.

    Defazio et al., 2024, https://arxiv.org/abs/2405.15682

    Args:
        momentum: x's share in y, strictly between 0 and 1.
    """

    learning_rate: Rate = 1.0
    momentum: Interpolation = 0.9
    weight_decay: Rate = 0.0
    warmup_steps: Count = 0
    r: NonNegative = 0.0
    weight_lr_power: NonNegative = 2.0

    def interpolation(self) -> Array:
        return self.momentum


@traits(survives_overflow=True)
@dataclass(frozen=True)
class ScheduleFreeAdamW(ScheduleFree):
    """AdamW that needs no decaying schedule, because it evaluates an average of its path.

        z = z - learning_rate * (g / (sqrt(v^) + epsilon) + weight_decay * y)      (g is taken at y)
        x = mean of z, weighted by t^r * (highest rate so far)^weight_lr_power
        y = beta_1 * x + (1 - beta_1) * z

    The model trains at y, and `fit` leaves it at x.

    Defazio et al., 2024, https://arxiv.org/abs/2405.15682

    Args:
        beta_1: x's share in y, strictly between 0 and 1.
    """

    learning_rate: Rate = 0.0025
    beta_1: Interpolation = 0.9
    beta_2: Fraction = 0.999
    epsilon: Epsilon = 1e-8
    weight_decay: Rate = 0.0
    warmup_steps: Count = 0
    r: NonNegative = 0.0
    weight_lr_power: NonNegative = 2.0

    def interpolation(self) -> Array:
        return self.beta_1

    def slots(self) -> list[Slot]:
        return [*super().slots(), Slot("v", kind="square")]

    def direction(self, gradient: Array, state: State, step: Array) -> tuple[Array, State]:
        v = running_mean(state["v"], ops.square(gradient), self.beta_2)
        v_hat = unbiased(v, self.beta_2, step)
        return gradient / (ops.sqrt(v_hat) + self.epsilon), {"v": v}
