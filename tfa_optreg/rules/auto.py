"""The maths of `"auto"`. Saved runs resume with these numbers, so they never change."""

import math
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple, TypeAlias

from typing_extensions import Self

from tfa_optreg import ops
from tfa_optreg.checks import Epsilon, Fraction, NonNegative, Period, Positive, Rate, clean
from tfa_optreg.ops import Array
from tfa_optreg.parts.selectors import Selecting, Selectors, anatomy_at, matches
from tfa_optreg.protocols import Value
from tfa_optreg.rules import newton_schulz
from tfa_optreg.rules.base import Slot, State
from tfa_optreg.rules.matrices import OnMatrices, axes_of, shape_as_matrices
from tfa_optreg.rules.muon import BATCHES_POWER, COEFFICIENTS, Batches
from tfa_optreg.rules.pieces import (
    divide_or_zero,
    is_zero,
    looking_ahead,
    moment_slots,
    running_mean,
    unbiased,
)
from tfa_optreg.rules.traits import traits

DEFAULT_RATE = 0.003
DEFAULT_DECAY = 0.04
UNKNOWN_EPOCH = 300.0  # The steps that it is taken to have.

_FALLING_SHARE = 0.6
_SHARE_WITHOUT_AN_END = 0.3
_WARMUP_STEPS = 20.0
_FIRST_SIZE_OF_A_TABLE = 0.05  # That of Keras's initializer.
_MOST_CROWDING = 10.0  # Weights for each target. More of them overfit no sooner.
_NEVER = 1e15
_TINY = 1e-12  # Far enough below it squares underflow, and a norm comes out too small.


class Course(NamedTuple):
    """Where a run is going. These are Auto's shared slots, which each `fit` sets.

    Attributes:
        end: The count of steps at which the rate has fallen to 0, or 0 if no end is known.
        falling_steps: How many steps that fall takes.
        epoch_steps: The steps in which the data repeats, or 0 if that is not known.
        length: The count of steps that the run is likely to reach, or 0 if that is not known.
    """

    end: float = 0
    falling_steps: float = 0
    epoch_steps: float = 0
    length: float = 0

    @classmethod
    def between(cls, start: int, end: int, epoch_steps: float) -> "Course":
        return cls(end, _FALLING_SHARE * (end - start), epoch_steps, end)

    @classmethod
    def without_end(cls, epoch_steps: float, length: float = 0) -> "Course":
        """The rate stays low, so that any step is a good one to stop at."""
        return cls(0, 0, epoch_steps, length)

    @classmethod
    def without_fall(cls, epoch_steps: float, length: float) -> "Course":
        """The user's own schedule lowers the rate."""
        return cls(_NEVER, 0, epoch_steps, length)

    @property
    def ever_falls(self) -> bool:
        return self.end < _NEVER / 2  # A slot holds it rounded.


class _FlagOrSelectors(Selecting):
    def clean(self, name: str, value: Value) -> Value:
        if value is None:
            return None
        is_flag = isinstance(value, int) or getattr(value, "dtype", None) == "bool"
        return clean(name, value, bool if is_flag else Selectors)


Pretrained: TypeAlias = Annotated[Value, _FlagOrSelectors()]


@traits(
    is_faster_stacked=lambda rule: not rule.uses_adam,
    has_matrix_work=lambda rule: not rule.uses_adam,
    slots_before_matrix_work=("m",),
    period=lambda rule: 1 if rule.uses_adam else rule.period,
    part_in_use=lambda rule: "Adam" if rule.uses_adam else "Muon",
    shared_arguments=("steps", "epochs", "adversarial"),
    move_depends_on_weight=True,
    can_be_projected=False,
    has_lazy_tables=True,
    option_defaults=(("skip_spikes", True), ("shard_state", "auto")),
    counts_skipped_steps=True,
)
@dataclass(frozen=True)
class Auto(OnMatrices):
    """Needs no tuning: the recipe chooses its rules and rates from the model and from `fit`.

        g = g / max(1, |g| / longest_gradient)
        u = Muon's step for a matrix with a period, and Adam's with Nesterov's momentum for the rest
        u = u * min(1, sqrt(8 * recent mean of |g|^2 / whole mean of |g|^2))
        u = u * growth, in the head
        d = u + weight_decay * (1 + terms for data that repeats) * w
        rate = learning_rate * factors * schedule / restraint^holding_back
        w = w - rate * d      (Muon's d is partly a running mean)

    Its `summary()` says what was chosen. Without a model, every variable takes Adam's step.
    `skip_spikes` is on by default, and `shard_state` is "auto".

    For Muon's step, see Jordan et al., 2024, https://kellerjordan.github.io/posts/muon/

    Args:
        learning_rate: Scales all rates. In fine-tuning it is the peak rate of the last trained
            block, and the recipe replaces this default with its own.
        steps: The steps of the whole run, for a loop of your own or several calls of `fit`.
        epochs: The epochs of the whole run, for the same cases.
        pretrained: By default, the weights' values tell which layers are trained. To say it
            yourself, give False, True for all but a new head, or the trained layers.
        adversarial: Whether it trains one of a GAN's nets. By default `fit` and
            `train_on_batch` tell.
        rate_factor: Scales all rates, whatever the recipe has chosen.
        weight_decay: Scales all decay, which spares biases and norms. 0 turns it off.
        period: The batches for each of Muon's steps on a hidden matrix. By default the recipe
            chooses it, or Adam.
        exclude_layers: Selectors of matrices that must take Adam's step.
        beta_1: The decay of the momentum. The recipe lowers this default for a short run.
        targets: How many targets a batch counts for in the restraint. The recipe gives it.
        weights_per_target: The model's weights for each target in a batch, which tell how soon
            data that repeats is learned by heart. The recipe gives it.
        holding_back: The power of the restraint, which rises from 1 to 40 with the passes over
            little data. 0 turns it off. The recipe lowers it for each variable.
        relative_rate: A variable's rate over the optimizer's. The recipe gives it.
        input_size: How small a matrix's inputs are, and so how much larger it may become. The
            recipe gives it.
        longest_gradient: The norm to which each variable's gradient is cut. The recipe raises it
            for `class_weight` and `sample_weight`, which the cut would undo.
        is_head: Whether a variable's rate may grow to reach large targets. The recipe gives it.
    """

    learning_rate: Rate = DEFAULT_RATE
    steps: Period | None = field(default=None, kw_only=True)
    epochs: Period | None = field(default=None, kw_only=True)
    pretrained: Pretrained = field(default=None, kw_only=True)
    adversarial: bool | None = field(default=None, kw_only=True)
    rate_factor: Positive = field(default=1.0, kw_only=True)
    weight_decay: Rate = field(default=DEFAULT_DECAY, kw_only=True)
    period: Batches | None = field(default=None, kw_only=True)
    exclude_layers: Selectors = field(default=None, kw_only=True)
    beta_1: Fraction = field(default=0.92, kw_only=True)
    beta_2: Fraction = field(default=0.99, kw_only=True)
    epsilon: Epsilon = field(default=1e-8, kw_only=True)
    targets: Positive = field(default=32.0, kw_only=True)
    weights_per_target: NonNegative = field(default=0.0, kw_only=True)
    holding_back: NonNegative = field(default=1.0, kw_only=True)
    relative_rate: Positive = field(default=1.0, kw_only=True)
    input_size: Positive = field(default=1.0, kw_only=True)
    longest_gradient: Positive = field(default=1.0, kw_only=True)
    is_head: bool = field(default=False, kw_only=True)

    # `for_variable` sets these.
    uses_adam = True
    _first_size = 1.0  # The root mean square that such a variable usually starts with.

    # A step sets these, with a period or where another device has the matrix.
    _is_turn = True
    _batches = 1

    def for_variable(self, path: str, shape: tuple[int, ...]) -> Self:
        rule = super().for_variable(path, shape)
        if anatomy_at(path, shape).role == "embedding":
            return rule.knowing(_first_size=_FIRST_SIZE_OF_A_TABLE)
        if not rule.is_matrix:
            return rule
        inputs = shape_as_matrices(shape, axes_of(rule))[-2]
        uses_adam = self.period is None or matches(self.exclude_layers, path)
        first_size = 1 / math.sqrt(max(inputs, 1))
        return rule.knowing(uses_adam=uses_adam, supports_lazy=uses_adam, _first_size=first_size)

    def slots(self) -> list[Slot]:
        of_muon = [Slot("m", kind="momentum"), Slot("trend", kind="momentum")]
        scalars = ["recent_square", "mean_square", *(["growth"] if self.is_head else [])]
        return (moment_slots() if self.uses_adam else of_muon) + [
            Slot(name, ()) for name in scalars
        ]

    def first_course(self) -> Course:
        """As far as the arguments tell it."""
        steps = self.steps or 0
        return Course.between(0, steps, steps / self.epochs if self.epochs else 0)

    def shared_slots(self) -> list[Slot]:
        course = self.first_course()
        return [Slot(name, (), float(value)) for name, value in course._asdict().items()]

    def effective_rate(self, shared: State, step: Array) -> Array:
        peak = self.learning_rate * self.rate_factor * self.relative_rate
        return peak * schedule(shared, self.optimizer_step(step))

    def update(
        self, weight: Array, gradient: Array, state: State, step: Array
    ) -> tuple[Array, State]:
        norm = ops.norm(gradient)
        gradient = gradient / ops.maximum(norm / self.longest_gradient, 1.0)
        fade, slots = _fading(state, ops.square(ops.minimum(norm, self.longest_gradient)), step)
        moved_by = self._adam if self.uses_adam else self._muon
        moved, further_slots = moved_by(weight, gradient, fade / self.input_size, state, step)
        return moved, slots | further_slots

    def _adam(
        self, weight: Array, gradient: Array, factor: Array, state: State, step: Array
    ) -> tuple[Array, State]:
        m = running_mean(state["m"], gradient, self.beta_1)
        v = running_mean(state["v"], ops.square(gradient), self.beta_2)
        m_hat = looking_ahead(m, gradient, self.beta_1, step)
        u = m_hat / (ops.sqrt(unbiased(v, self.beta_2, step)) + self.epsilon)
        slots = {"m": m, "v": v}

        if self.is_head:
            slots["growth"] = _growth(state, gradient)
            # Once it has grown, its steps must stay in proportion to it.
            factor = factor * ops.maximum(ops.exp(slots["growth"]), self._size(weight) / 4)
        rate, decay = self._rate_and_decay(weight, state, step)
        return weight - rate * (factor * u + decay * weight), slots

    def _muon(
        self, weight: Array, gradient: Array, factor: Array, state: State, step: Array
    ) -> tuple[Array, State]:
        period: Array = self.period
        momentum = ops.maximum(self.beta_1, 1 - 1 / period)
        m = running_mean(state["m"], gradient, momentum)

        def at_turn() -> tuple[Array, Array]:
            u = self.on_each_matrix(_orthogonal, running_mean(m, gradient, momentum))
            rate, decay = self._rate_and_decay(weight, state, step)
            d = factor * u + decay * weight
            trend = running_mean(state["trend"], d, ops.maximum(1 - 3 * period / step, 0.0))
            blend = running_mean(trend, d, _share_of_trend(step))
            return weight - rate * self._batches**BATCHES_POWER * blend, trend

        moved, trend = ops.cond(self._is_turn, at_turn, lambda: (weight, state["trend"]))
        return moved, {"m": m, "trend": trend}

    def _size(self, weight: Array) -> Array:
        """In multiples of the usual start, for inputs of size 1."""
        return ops.sqrt(ops.mean(ops.square(weight))) * self.input_size / self._first_size

    def _rate_and_decay(self, weight: Array, course: State, step: Array) -> tuple[Array, Array]:
        """The decay is the share of the weight that goes, before the rate."""
        rate = self.effective_rate(course, step)
        plain = 0.0 if self.is_head else 1.0
        if is_zero(self.weights_per_target):
            return rate, self.weight_decay * plain
        step = self.optimizer_step(step)
        noise = _noise_of_data(self.weights_per_target, course, step)
        if not is_zero(self.holding_back):
            restrained = restraint(self.targets, self.weights_per_target, course, step)
            rate = rate / restrained**self.holding_back
            # The plain decay slows less than the steps. That for repeats would outweigh them.
            plain = plain * restrained ** (2 / 3 * self.holding_back)
            noise = noise / ops.square(restrained)
        for_repeats = self._decay_for(noise, weight)
        return rate, self.weight_decay * (plain + for_repeats / DEFAULT_DECAY)

    def _decay_for(self, noise: Array, weight: Array) -> Array:
        """Its pull stops growing with the weight, so that it does not depend on the data's scale.

        It is at most a whole step of Adam's, or a quarter of Muon's. The numbers are measured.
        """
        size = self._size(weight)
        if self.uses_adam:
            return ops.minimum(noise, 1.0) / self._first_size / ops.maximum(size, 1.0)
        return ops.minimum(2.8 * noise, 0.25) / ops.maximum(size, 1.4)


def schedule(course: State, step: Array) -> Array:
    """The share of its peak that the rate has at a step, which counts from 1."""
    end, done = course["end"], step - 1
    warmup_steps = ops.where(end > 0, ops.clip(0.05 * end, 1.0, _WARMUP_STEPS), _WARMUP_STEPS)
    risen = ops.minimum(step / warmup_steps, 1.0)
    not_fallen = ops.minimum((end - done) / ops.maximum(course["falling_steps"], 1.0), 1.0)
    risen_again = ops.minimum((step - end) / _WARMUP_STEPS, 1.0)
    share = ops.where(done < end, risen * not_fallen, _SHARE_WITHOUT_AN_END * risen_again)
    return share * (1 + done / 250) ** -0.3


def _orthogonal(matrix: Array) -> Array:
    inputs, outputs = ops.shape(matrix)[-2:]
    x = matrix / (ops.norm(matrix, (-2, -1), keepdims=True) + _TINY)
    return max(1, outputs / inputs) ** 0.5 * newton_schulz.iterated(x, [COEFFICIENTS] * 5)


def _share_of_trend(step: Array) -> Array:
    """The mean move over the last third of the run takes over from the latest move.

    That calms the weights as averaging them would, and leaves one set of them for validation,
    checkpoints and batch norm.
    """
    return 0.9 * step / (step + 300)


def _fading(state: State, square: Array, step: Array) -> tuple[Array, State]:
    """Steps shrink with a gradient that has gone. Otherwise logits would grow for ever."""
    recent = running_mean(state["recent_square"], square, 0.98)
    mean = running_mean(state["mean_square"], square, 1 - 1 / step)
    ratio = divide_or_zero(unbiased(recent, 0.98, step), mean)
    return ops.sqrt(ops.minimum(8 * ratio, 1.0)), {"recent_square": recent, "mean_square": mean}


def _growth(state: State, gradient: Array) -> Array:
    """The logarithm of a factor that rises for as long as the gradient keeps its direction."""
    m = state["m"]
    cosine = ops.sum(gradient * m) / (ops.norm(gradient) * ops.norm(m) + _TINY**2)
    return ops.clip(state["growth"] + 0.05 * (cosine - 0.6), 0.0, 12.0)


def _epoch_steps(course: State) -> Array:
    return ops.where(course["epoch_steps"] > 0, course["epoch_steps"], UNKNOWN_EPOCH)


def restraint(targets: Array, weights_per_target: Array, course: State, step: Array) -> Array:
    """What Muon's rate is divided by, from 1 to 40.

    In many passes over few targets, only short steps keep a net from learning them by heart. A
    decay that did so would also remove a faint signal. The numbers are measured.
    """
    epoch_steps = _epoch_steps(course)
    steps = ops.maximum(course["length"], step)
    crowding = ops.minimum(weights_per_target / epoch_steps, _MOST_CROWDING)
    wanted = 1 + ops.sqrt(crowding) * ops.square(steps / epoch_steps) / (3 * targets)
    return ops.minimum(wanted, ops.clip(steps / 25, 1.0, 40.0))  # Few steps must still get far.


def _noise_of_data(weights_per_target: Array, course: State, step: Array) -> Array:
    """The size of Adam's mean step that the chance of a finite sample would explain.

    A decay of that size leaves only what the data bears out, as the square-root lasso does. It
    counts for more where the model has many weights for each target, and as the data repeats.
    """
    epoch_steps = _epoch_steps(course)
    repeats = ops.maximum(step / epoch_steps - 1, 0.0)
    crowding = ops.minimum(weights_per_target / epoch_steps, _MOST_CROWDING)
    by_heart = crowding * repeats / (crowding * repeats + 6)
    return 0.27 * crowding / ops.sqrt(epoch_steps) * by_heart
