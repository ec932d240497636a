"""What a version of the recipe is given, and what it returns."""

import dataclasses
from typing import NamedTuple

from tfa_optreg.parts.anatomy import Role
from tfa_optreg.protocols import Config, Variable

# The share of its peak at which the rate starts and ends. At 0, a step would do nothing.
_LOWEST_SHARE = 0.01


@dataclasses.dataclass(frozen=True, eq=False)
class Part:
    """One of a model's variables.

    Attributes:
        fan_in: A matrix's number of inputs, or a table's number of rows. It is 1 for a vector.
        fan_out: A matrix's number of outputs, or a table's width.
        positions: How often a matrix is applied to one example, as at each pixel or word.
        depth: Its level, from 0 for the stem. None if no output needs it.
        spread: The deviation of a pretrained matrix's values, and otherwise 0.
        is_excluded: Whether the user's `exclude_layers` keeps it from Muon's step.
    """

    variable: Variable
    role: Role
    size: int
    fan_in: int
    fan_out: int
    depth: int | None
    is_in_head: bool
    is_in_batch_norm: bool
    is_trainable: bool
    is_excluded: bool
    is_pretrained: bool = False
    positions: int = 1
    spread: float = 0.0

    @property
    def is_table(self) -> bool:
        return self.role == "embedding"

    @property
    def is_hidden_matrix(self) -> bool:
        return self.role == "matrix" and not self.is_in_head


class Schedule(NamedTuple):
    """The rate rises in a line, is held, and falls in a line.

    Attributes:
        rising_share: Of all steps.
        falling_share: Of the steps after the rise.
    """

    peak: float
    rising_share: float
    falling_share: float

    def arguments(self, steps: int) -> Config:
        """Those of a `WarmupStableDecay`."""
        rising_steps = round(self.rising_share * steps)
        falling_steps = round(self.falling_share * (steps - rising_steps))
        lowest = rounded(_LOWEST_SHARE * self.peak)
        return {
            "peak": rounded(self.peak),
            "warmup_steps": rising_steps,
            "stable_steps": steps - rising_steps - falling_steps,
            "decay_steps": falling_steps,
            "initial": lowest,
            "final": lowest,
        }


class Choices(NamedTuple):
    """An optimizer, as plain data.

    Attributes:
        rule: The name of one of our rules.
        arguments: The optimizer's, other than its rate.
        overrides: The arguments that differ for each part. Its rate is an `lr_multiplier`.
    """

    rule: str
    schedule: Schedule
    arguments: Config
    overrides: dict[Part, Config]


def rounded(number: float) -> float:
    """To three digits, which a summary shows in full, and which every machine agrees on."""
    return float(f"{number:.3g}")
