"""What a version of the recipe returns."""

from typing import NamedTuple

from tfa_optreg.protocols import Config
from tfa_optreg.training.recipes.survey import Part

# The share of its peak at which the rate starts and ends. At 0, a step would do nothing.
_LOWEST_SHARE = 0.01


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
