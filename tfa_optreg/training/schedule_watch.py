"""Warnings about a `fit` that does not go as its optimizer's `WarmupStableDecay` has planned."""

from tfa_optreg import fields
from tfa_optreg.hosts import holders
from tfa_optreg.protocols import Model
from tfa_optreg.rules.rates import WarmupStableDecay
from tfa_optreg.steppers.rule import RuleStepper

# A count of batches that was rounded down is no mistake, and nor is a short tail at a low rate.
_TOLERATED_OVERRUN = 1.25
_NEGLIGIBLE_SHARE = 0.02
_MEANING_OF_STEPS = "Give the recipe or the schedule this run's steps: epochs times batches."


class ScheduleWatch:
    """It is made when the `fit` begins."""

    def __init__(self, model: Model) -> None:
        self._schedules: dict[RuleStepper, WarmupStableDecay] = {}
        self._epochs = 0
        for stepper in holders.rule_steppers_of(model):
            schedule = _schedule_of(stepper)
            if schedule is not None and not stepper.runtime.in_v1_graph():
                self._schedules[stepper] = schedule

    def after_epoch(self) -> None:
        self._epochs += 1
        replaced = [stepper for stepper in self._schedules if _schedule_of(stepper) is None]
        for stepper in replaced:
            del self._schedules[stepper]
            stepper.warn_once(
                "replaced schedule",
                f"A callback has set {stepper.kind}'s rate, which has ended its schedule: the rate "
                "no longer warms up or falls. Leave out the callback, or give the optimizer or the "
                "recipe a number as its learning_rate.",
            )

    def after_fit(self) -> None:
        for stepper, schedule in self._schedules.items():
            taken = int(stepper.runtime.numpy(stepper.iterations))
            _warn_of_overrun(stepper, schedule, taken)
            if self._epochs > 1:  # A loop of the user's may call `fit` for each epoch.
                _warn_if_warming_up(stepper, schedule, taken)


def _warn_of_overrun(stepper: RuleStepper, schedule: WarmupStableDecay, taken: int) -> None:
    planned = schedule.warmup_steps + schedule.stable_steps + schedule.decay_steps
    ends_near_zero = schedule.final < _NEGLIGIBLE_SHARE * schedule.peak
    if ends_near_zero and taken > _TOLERATED_OVERRUN * planned:
        stepper.warn_once(
            "overrun",
            f"{stepper.kind} has taken {taken} steps, but its schedule ended after {planned}. "
            f"The others had a rate of only {schedule.final:g}. {_MEANING_OF_STEPS} To begin a new "
            "run from saved weights, load them before compile.",
        )


def _warn_if_warming_up(stepper: RuleStepper, schedule: WarmupStableDecay, taken: int) -> None:
    if taken < schedule.warmup_steps:
        stepper.warn_once(
            "warming up",
            f"This fit has ended at step {taken}, inside {stepper.kind}'s warm-up of "
            f"{schedule.warmup_steps}. {_MEANING_OF_STEPS}",
        )


def _schedule_of(stepper: RuleStepper) -> WarmupStableDecay | None:
    """`registry/schedules.py` makes a class of this name for each Keras, with the same fields."""
    rate = stepper.given_rate()
    cls = type(rate)
    is_ours = cls.__module__.startswith("tfa_optreg.")
    if not is_ours or cls.__name__ != WarmupStableDecay.__name__:
        return None
    names = fields.annotations(WarmupStableDecay)
    return WarmupStableDecay(**{name: getattr(rate, name) for name in names})
