"""Maths that several rules share."""

from dataclasses import dataclass, field

from tfa_optreg import ops
from tfa_optreg.checks import Rate
from tfa_optreg.ops import Array
from tfa_optreg.rules.base import Rule, Slot, State
from tfa_optreg.rules.traits import traits
from tfa_optreg.selectors import Selectors, matches


def running_mean(mean: Array, value: Array, decay: Array) -> Array:
    return decay * mean + (1 - decay) * value


def unbiased(mean: Array, decay: Array, step: Array) -> Array:
    """Corrects a running mean for having started at zero."""
    # The reciprocal is taken once, not once for each element.
    return mean * (1 / (1 - decay**step))


def moments(state: State, gradient: Array, beta_1: Array, beta_2: Array) -> tuple[Array, Array]:
    return running_mean(state["m"], gradient, beta_1), running_mean(
        state["v"], ops.square(gradient), beta_2
    )


def moment_slots(amsgrad: bool = False, shape: tuple[int, ...] | None = None) -> list[Slot]:
    return [Slot("m", kind="momentum")] + [
        Slot(name, shape, kind="square") for name in ("v", "vhat")[: 1 + amsgrad]
    ]


def highest(v: Array, state: State) -> tuple[Array, State]:
    """The second moment to divide by, and its slots: with AMSGrad's slot, the highest so far."""
    if "vhat" not in state:
        return v, {"v": v}
    vhat = ops.maximum(state["vhat"], v)
    return vhat, {"v": v, "vhat": vhat}


def ratio_or_one(top: Array, bottom: Array) -> Array:
    """A trust ratio, which is 1 where either norm is 0."""
    usable = (top > 0) & (bottom > 0)
    return ops.where(usable, top, 1.0) / ops.where(usable, bottom, 1.0)


def divide_or_zero(top: Array, bottom: Array) -> Array:
    return ops.where(bottom > 0, top / ops.where(bottom > 0, bottom, 1.0), 0.0)


def is_zero(argument: Array) -> bool:
    """Whether an argument is the constant 0, so that its slot or its work can be spared."""
    return isinstance(argument, int | float) and argument == 0


def shrink(x: Array, amount: Array) -> Array:
    """Moves `x` towards zero, and no further."""
    return ops.sign(x) * ops.maximum(ops.abs(x) - amount, 0.0)


def proximal(weight: Array, rate: Array, l1: float, l2: float) -> Array:
    """The proximal step of L1 and L2 penalties."""
    weight = weight if is_zero(l1) else shrink(weight, l1 * rate)
    return weight if is_zero(l2) else weight / (1 + l2 * rate)


@dataclass(frozen=True)
class AdamLike(Rule):
    """A rule that takes `cautious` (Liang et al., 2024, https://arxiv.org/abs/2411.16085)."""

    cautious: bool = field(default=False, kw_only=True)

    def agreeing(self, direction: Array, gradient: Array) -> Array:
        """If cautious, keeps only what points the gradient's way, scaled up to make good the rest."""
        if not self.cautious:
            return direction
        mask = ops.cast(direction * gradient > 0, ops.dtype(direction))
        return direction * mask / ops.maximum(ops.mean(mask), 1e-3)


@dataclass(frozen=True)
class Layerwise(Rule):
    """A rule with a trust ratio, which `exclude_from_layer_adaptation` turns off for some variables."""

    adapts = True

    def unadapted(self) -> Selectors:
        raise NotImplementedError

    def for_variable(self, path: str, shape: tuple[int, ...]) -> Rule:
        return self.knowing(adapts=not matches(self.unadapted(), path))


@dataclass(frozen=True)
class Decoupled(Rule):
    """Puts `weight_decay` first among the arguments, as Addons does."""

    weight_decay: Rate = 1e-4

    def decayed(self, weight: Array) -> Array:
        return weight - self.weight_decay * weight


@traits(has_keras_signature=True)
@dataclass(frozen=True)
class AsInKeras(Rule):
    """A rule with the signature, defaults and dense numbers of Keras 3's class of the same name."""
