"""The options: the arguments that every optimizer takes, whatever its rule."""

from dataclasses import dataclass
from typing import Annotated, Literal

from tfa_optreg.checks import Dtype, FlagOr, InRange, NonNegative, Period, Positive, Rate
from tfa_optreg.parts.selectors import ArgumentsBySelector, FactorBySelector, Selectors
from tfa_optreg.rules import fields
from tfa_optreg.rules.base import Slot
from tfa_optreg.transforms.applied import Transforms

# In bytes. To divide less would save too little to gather the weights for.
_LARGE_STATE = 64 * 2**20


@dataclass(frozen=True)
class Options(fields.Checked):
    """Keyword arguments of every optimizer. A rule's own argument of the same name replaces one.

    Args:
        weight_decay: Does `w -= learning_rate * weight_decay * w` before the step. A rule without a
            rate takes that as 1.
        exclude_from_weight_decay: Selectors of the variables that are not decayed. A selector is a
            role such as "@norms", a pattern, a layer, a model, a variable, a layer class, a
            function of a variable, or a list of these.
        lr_multipliers: `{selector: factor or schedule}`. The first match scales a variable's rate.
        overrides: Pairs of a selector and a dict of other arguments for its variables, or a dict
            of those. For each argument, the first match counts.
        transforms: A list of pieces from `tfa_optreg.transforms`, which change the gradient, the
            move or the decay.
        lazy_update: Whether a sparse gradient updates only its own rows.
        clipvalue: Limits each element of the gradients.
        clipnorm: Limits each gradient's norm.
        global_clipnorm: Limits the gradients' joint norm.
        decay: Divides the rate by `1 + decay * iterations`.
        skip_nonfinite: Skips a step with a NaN or infinite gradient, and counts it in
            `skipped_steps`.
        skip_spikes: Skips those steps too, and any whose gradient is far longer than the recent
            ones. It raises if most batches are skipped.
        max_consecutive_skips: Raises once this many steps in a row have been skipped. Ten in a
            row warn.
        state_dtype: "bfloat16" or "int8" stores the slots in fewer bits.
        shard_state: Divides the slots among the devices of a `keras.distribution` on JAX. "auto"
            does so where that works and they have 64 MB or more.
        stochastic_rounding: Rounds float16 and bfloat16 weights at random, so that small steps
            add up. False rounds them to the nearest value.
        seed: Sets the random numbers of `state_dtype` and `stochastic_rounding`.
        jit_compile: False turns off all compiling. "native" lets your own `tf.function` use native
            loops too, and its graph then runs only in this process.
        gradient_accumulation_steps: Steps on the mean of this many gradients (keras3, keras2).
        use_ema: Keeps a moving average of the weights, as in Keras (keras3, keras2).
        ema_momentum: The share of that average that each step keeps (keras3, keras2).
        ema_overwrite_frequency: Every this many steps, the weights take that average (keras3,
            keras2).
        loss_scale_factor: What the loss was multiplied by, as in Keras (keras3).
    """

    weight_decay: Rate | None = None
    exclude_from_weight_decay: Selectors = None
    lr_multipliers: FactorBySelector = None
    overrides: ArgumentsBySelector = None
    transforms: Transforms = None
    lazy_update: bool = False
    clipvalue: NonNegative | None = None
    clipnorm: NonNegative | None = None
    global_clipnorm: NonNegative | None = None
    decay: NonNegative = 0.0
    skip_nonfinite: bool = False
    skip_spikes: bool = False
    max_consecutive_skips: Period | None = None
    state_dtype: Annotated[str, Dtype(("float32", "bfloat16", "int8"))] | None = None
    shard_state: Annotated[bool | Literal["auto"], FlagOr("auto")] = False
    stochastic_rounding: bool = True
    seed: int = 0
    jit_compile: Annotated[bool | Literal["native"], FlagOr("native")] = True
    gradient_accumulation_steps: Period | None = None
    use_ema: bool = False
    ema_momentum: Annotated[float, InRange(0, 1)] = 0.99
    ema_overwrite_frequency: Period | None = None
    loss_scale_factor: Positive | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_consecutive_skips and not self.skips:
            raise ValueError("max_consecutive_skips needs skip_nonfinite=True or skip_spikes=True.")
        if self.clipnorm and self.global_clipnorm:
            raise ValueError(
                "Give clipnorm or global_clipnorm, not both. "
                f"Received: clipnorm={self.clipnorm}, global_clipnorm={self.global_clipnorm}"
            )

    @property
    def accumulates(self) -> bool:
        return (self.gradient_accumulation_steps or 1) > 1

    @property
    def skips(self) -> bool:
        return self.skip_nonfinite or self.skip_spikes

    def shards(self, state_bytes: int) -> bool:
        """Whether to divide state of this size, where that is possible."""
        return state_bytes >= _LARGE_STATE if self.shard_state == "auto" else self.shard_state


CLIPPING = ("clipvalue", "clipnorm", "global_clipnorm")

# These act on each variable by itself, so `overrides` can set them.
FOR_ONE_VARIABLE = (
    "weight_decay",
    "lazy_update",
    "clipvalue",
    "clipnorm",
    "state_dtype",
    "stochastic_rounding",
)

# Some options exist only on the hosts whose own optimizers have them.
FROM_KERAS2 = ("gradient_accumulation_steps", "use_ema", "ema_momentum", "ema_overwrite_frequency")
FROM_KERAS3 = (*FROM_KERAS2, "loss_scale_factor")
ON_EVERY_HOST = tuple(name for name in fields.annotations(Options) if name not in FROM_KERAS3)


# The state that the step itself keeps, and no rule sees. The names are in the saved format.


# For each variable
OWN_COUNT = "own_steps"  # How many steps the variable has taken.
RANDOM_STREAM = "random_stream"  # Sets its random numbers apart from those of other variables.
WAIT = "steps_before_turn"  # How long it rests, if its rule has a period. See `turns.py`.
EMA = "ema_average"
ACCUMULATED = "accumulated_gradient"
ACCUMULATED_ROWS = "accumulated_rows"  # 1 for each row, or the whole, that has had a gradient.

# For the whole optimizer
ACCUMULATED_STEPS = "accumulated_steps"
SKIPPED_STEPS = "skipped_steps"
SKIPS_IN_A_ROW = "skips_in_a_row"
TAKEN_BATCHES = "taken_batches"
FIRST_SKIP = "first_skipped_batch"  # It counts from 1, and is 0 until there is one.
RECENT_SIZE = "recent_log_norm"  # The mean logarithm of the norms of the latest gradients.
EARLY_SIZE = "early_log_norm"  # The same for the run's first ones.

# A variable's tallies. They are kept beside its rule's slots, but never passed to the rule.
TALLIES = (OWN_COUNT, RANDOM_STREAM, WAIT)


def option_slots(options: Options, shape: tuple[int, ...]) -> list[Slot]:
    """The slots that the options add to a variable of this shape."""
    slots = []
    if options.use_ema:
        slots.append(Slot(EMA, initial="weight"))
    if options.accumulates:
        flags_shape = shape[:1] if options.lazy_update else ()
        slots += [Slot(ACCUMULATED), Slot(ACCUMULATED_ROWS, flags_shape)]
    return slots


def option_scalars(options: Options, in_v1_graph: bool) -> list[str]:
    """What the options add to the whole optimizer. All but the two sizes are counters."""
    names = []
    if options.accumulates:
        names.append(ACCUMULATED_STEPS)
    if options.skips:
        names.append(SKIPPED_STEPS)
        # A v1 Saver refuses a graph with a variable that it did not save, so none is spare.
        if options.max_consecutive_skips or options.skip_spikes or not in_v1_graph:
            names.append(SKIPS_IN_A_ROW)
    if options.skip_spikes:
        names += [TAKEN_BATCHES, FIRST_SKIP, RECENT_SIZE, EARLY_SIZE]
    return names
