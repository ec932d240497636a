"""Maths that several rules share."""

from dataclasses import dataclass, field
from typing import TypeAlias

from tfa_optreg import ops
from tfa_optreg.checks import Rate
from tfa_optreg.ops import Array
from tfa_optreg.parts.selectors import Selectors, matches
from tfa_optreg.rules.base import Rule, Slot, State
from tfa_optreg.rules.traits import traits

# Some axes of a variable, each with its size.
SizedAxes: TypeAlias = tuple[tuple[int, int], ...]


def running_mean(mean: Array, value: Array, decay: Array) -> Array:
    return decay * mean + (1 - decay) * value


def unbiased(mean: Array, decay: Array, step: Array) -> Array:
    """Corrects a running mean for having started at zero."""
    # The reciprocal is taken once, not once for each element.
    return mean * (1 / (1 - decay**step))


def looking_ahead(m: Array, gradient: Array, decay: Array, step: Array) -> Array:
    """Nesterov's momentum, corrected for bias."""
    m_hat = unbiased(m, decay, step + 1)
    gradient_hat = unbiased(gradient, decay, step)
    return running_mean(m_hat, gradient_hat, decay)


def moments(state: State, gradient: Array, beta_1: Array, beta_2: Array) -> tuple[Array, Array]:
    """Adam's running means of the gradient and of its square."""
    m = running_mean(state["m"], gradient, beta_1)
    v = running_mean(state["v"], ops.square(gradient), beta_2)
    return m, v


def moment_slots(amsgrad: bool = False, shape: tuple[int, ...] | None = None) -> list[Slot]:
    """The slots of `moments` and `highest`. `shape` is that of the second moment."""
    slots = [Slot("m", kind="momentum"), Slot("v", shape, kind="square")]
    if amsgrad:
        slots.append(Slot("vhat", shape, kind="square"))
    return slots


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
    """A NaN in `bottom` gives NaN. As 0 it would hide spoiled state, and end training unseen."""
    is_empty = bottom <= 0
    return ops.where(is_empty, 0.0, top / ops.where(is_empty, 1.0, bottom))


def finite_or_zero(x: Array) -> Array:
    """For a decomposition, which may raise on NaN, and so leave a step half taken."""
    return ops.where(ops.isfinite(x), x, 0.0)


def is_zero(argument: Array) -> bool:
    """Whether an argument is the constant 0, so that its slot or its work can be spared."""
    return isinstance(argument, int | float) and argument == 0


def shrink(x: Array, amount: Array) -> Array:
    """Moves `x` towards zero, and no further."""
    return ops.sign(x) * ops.maximum(ops.abs(x) - amount, 0.0)


def where_agreeing(x: Array, guide: Array) -> Array:
    """`masked`, keeping the elements of `x` that have the guide's sign."""
    return masked(x, x * guide > 0)


def masked(x: Array, is_kept: Array) -> Array:
    """The kept elements of `x`, divided by the share of such elements, and 0 for the others."""
    mask = ops.cast(is_kept, ops.dtype(x))
    rescaled = x * mask / ops.maximum(ops.mean(mask), 1e-3)
    # XLA takes NaN times a mask of 0 for 0, and would hide a spoiled momentum for good.
    return ops.where(ops.isfinite(x), rescaled, x)


def proximal(weight: Array, rate: Array, l1: float, l2: float) -> Array:
    """The proximal step of L1 and L2 penalties."""
    if not is_zero(l1):
        weight = shrink(weight, l1 * rate)
    if not is_zero(l2):
        weight = weight / (1 + l2 * rate)
    return weight


def preconditioned_axes(shape: tuple[int, ...], longest: int, of_vectors: bool) -> SizedAxes:
    """The axes that get a covariance."""
    if len(shape) < 2 and not of_vectors:
        return ()
    return tuple((axis, size) for axis, size in enumerate(shape) if 0 < size <= longest)


def running_covariances(state: State, gradient: Array, axes: SizedAxes, decay: Array) -> State:
    """Shampoo's running mean of g g' along each of the axes, as slots."""
    slots = {}
    for axis, _ in axes:
        others = [other for other in range(len(gradient.shape)) if other != axis]
        outer = ops.tensordot(gradient, gradient, others, others)
        slots[f"covariance_{axis}"] = running_mean(state[f"covariance_{axis}"], outer, decay)
    return slots


def with_unit_trace(covariance: Array) -> Array:
    """The same eigenvectors, from numbers whose squares cannot overflow."""
    return finite_or_zero(divide_or_zero(covariance, ops.sum(ops.diagonal(covariance))))


def multiplied_along(x: Array, axis: int, matrix: Array, matrix_axis: int = 0) -> Array:
    """The product that sums over `axis` of `x` and `matrix_axis` of a square matrix."""
    last = len(x.shape) - 1
    product = ops.tensordot(x, matrix, [axis], [matrix_axis])
    # The product leaves the new axis last, so it is moved back to its place.
    return ops.transpose(product, [*range(axis), last, *range(axis, last)])


@dataclass(frozen=True)
class AdamLike(Rule):
    """A rule that takes `cautious` (Liang et al., 2024, https://arxiv.org/abs/2411.16085).

    Args:
        cautious: If True, drops the elements of a step's direction whose sign is not the
            gradient's, and scales up the rest.
    """

    cautious: bool = field(default=False, kw_only=True)

    def agreeing(self, direction: Array, gradient: Array) -> Array:
        return where_agreeing(direction, gradient) if self.cautious else direction


@dataclass(frozen=True)
class Layerwise(Rule):
    """A rule with a trust ratio, which `exclude_from_layer_adaptation` can turn off."""

    adapts = True  # `for_variable` sets it for each variable.

    def unadapted(self) -> Selectors:
        """The variables that get no trust ratio."""
        raise NotImplementedError

    def for_variable(self, path: str, shape: tuple[int, ...]) -> Rule:
        return self.knowing(adapts=not matches(self.unadapted(), path))


@traits(own_decay_fraction=lambda rule: rule.weight_decay)
@dataclass(frozen=True)
class Decoupled(Rule):
    """Puts `weight_decay` first among the arguments, as Addons does.

    Args:
        weight_decay: The share of each weight that a step removes, not multiplied by the rate.
    """

    weight_decay: Rate = 1e-4

    def decayed(self, weight: Array) -> Array:
        return weight - self.weight_decay * weight


@traits(has_keras_signature=True)
@dataclass(frozen=True)
class AsInKeras(Rule):
    """A rule with the signature, defaults and dense numbers of Keras 3's class of the same name."""
