"""The arguments that every optimizer takes, whatever its rule."""

from dataclasses import dataclass
from typing import Annotated

from tfa_optreg.rules.arguments import (
    Arguments,
    Dtype,
    Factors,
    NonNegative,
    Number,
    Patterns,
    Period,
    Positive,
    Rate,
)


@dataclass(frozen=True)
class Options(Arguments):
    """Keyword arguments of every optimizer:

    - `weight_decay`: for a rule without its own, `w -= learning_rate * weight_decay * w` before the step.
    - `exclude_from_weight_decay`: patterns, layers, models or variables that are not decayed.
    - `lr_multipliers`: `{pattern, layer or model: factor or schedule}`. The first match scales a variable's rate.
    - `lazy_update`: whether a sparse gradient updates only its own rows.
    - `clipvalue`, `clipnorm`, `global_clipnorm`: limit each element, each gradient's norm, or their joint norm.
    - `decay`: divides the rate by `1 + decay * iterations`.
    - `skip_nonfinite`: skips a step with a NaN or infinite gradient, and counts it in `skipped_steps`.
    - `max_consecutive_skips`: raises once this many steps in a row have been skipped. Ten in a row warn.
    - `state_dtype`: "bfloat16" or "int8" stores the slots in fewer bits.
    - `stochastic_rounding`: rounds float16 and bfloat16 weights at random, so that small steps add up.
    - `seed`: sets the random numbers of those two.
    - `jit_compile`: False turns XLA off.
    - `gradient_accumulation_steps` (keras3, keras2): steps on the mean of this many gradients.
    - `use_ema`, `ema_momentum`, `ema_overwrite_frequency` (keras3, keras2): as in Keras.
    - `loss_scale_factor` (keras3): as in Keras.
    """

    weight_decay: Rate | None = None
    exclude_from_weight_decay: Patterns = None
    lr_multipliers: Factors = None
    lazy_update: bool = False
    clipvalue: NonNegative | None = None
    clipnorm: NonNegative | None = None
    global_clipnorm: NonNegative | None = None
    decay: NonNegative = 0.0
    skip_nonfinite: bool = False
    max_consecutive_skips: Period | None = None
    state_dtype: Annotated[str, Dtype(("float32", "bfloat16", "int8"))] | None = None
    stochastic_rounding: bool = False
    seed: int = 0
    jit_compile: bool = True
    gradient_accumulation_steps: Period | None = None
    use_ema: bool = False
    ema_momentum: Annotated[float, Number(0, 1)] = 0.99
    ema_overwrite_frequency: Period | None = None
    loss_scale_factor: Positive | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_consecutive_skips and not self.skip_nonfinite:
            raise ValueError("max_consecutive_skips needs skip_nonfinite=True.")
        if self.clipnorm and self.global_clipnorm:
            raise ValueError(
                "Give clipnorm or global_clipnorm, not both. "
                f"Received: clipnorm={self.clipnorm}, global_clipnorm={self.global_clipnorm}"
            )

    @property
    def accumulates(self) -> bool:
        return (self.gradient_accumulation_steps or 1) > 1
