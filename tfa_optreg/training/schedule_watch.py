"""Keeps a `fit` from training at the rate of a schedule that has ended."""

from typing import TypeGuard

from tfa_optreg.hosts import holders
from tfa_optreg.protocols import Model, Varying
from tfa_optreg.rules.rates import WarmupStableDecay
from tfa_optreg.steppers import schedules
from tfa_optreg.steppers.node import Node
from tfa_optreg.steppers.rule import RuleStepper

# A count of batches that was rounded down is no mistake.
_TOLERATED_OVERRUN = 1.25


class ScheduleWatch:
    """It is made when the `fit` begins.

    Args:
        is_restored: Whether the `fit` has restored its own backup, and so goes on as it would have.
    """

    def __init__(self, model: Model, is_restored: bool) -> None:
        self._scheduled = _scheduled(model)
        self._is_restored = is_restored
        self._epochs = 0

    def before_epoch(self, batches_to_come: int | None) -> None:
        """At the first, restarts a schedule that has ended, or raises if it may not."""
        if self._epochs or self._is_restored:
            return
        ended = [n for n in self._scheduled if schedules.has_ended(n, schedules.position(n))]
        restartable = [node for node in ended if _may_restart(node)]
        for node in ended:
            if node not in restartable:
                raise _ended_error(node)
        for node in restartable:
            schedules.restart(node, _step_to_restart_at(node, batches_to_come))
            node.warn_once(
                "restart",
                f"{node.kind}'s schedule had ended, so this fit begins it again. For one run in "
                "several calls of fit, give the recipe or the schedule the steps of them all.",
            )

    def after_epoch(self) -> None:
        self._epochs += 1
        for stepper in self._steppers():
            stepper.warn_if_schedule_has_ended(
                int(schedules.position(stepper) / _TOLERATED_OVERRUN)
            )

    def after_fit(self) -> None:
        if self._epochs < 2:  # A loop of the user's may call `fit` for each epoch.
            return
        for stepper in self._steppers():
            taken = schedules.position(stepper)
            warmup_steps = getattr(stepper.given_rate(), "warmup_steps", None) or 0
            if taken < warmup_steps:
                stepper.warn_once(
                    "warming up",
                    f"This fit has ended at step {taken}, inside {stepper.kind}'s warm-up of "
                    f"{warmup_steps}. Give the recipe or the schedule this run's steps: epochs "
                    "times batches.",
                )

    def _steppers(self) -> list[RuleStepper]:
        return [node for node in self._scheduled if isinstance(node, RuleStepper)]


def scheduled_counts(model: Model) -> list[int]:
    return [int(node.runtime.numpy(node.iterations)) for node in _scheduled(model)]


def _scheduled(model: Model) -> list[Node]:
    nodes = [node for root in holders.steppers_of(model) for node in root.tree()]
    trainers = [node for node in nodes if not node.inners and node.runtime.is_eager()]
    return list(filter(schedules.has_schedule, trainers))


def _may_restart(node: Node) -> TypeGuard[RuleStepper]:
    """The recipe's schedule may, and one whose end a load has brought. Of others we cannot know."""
    if not isinstance(node, RuleStepper):
        return False
    is_loaded = not node.has_stepped or node.is_at(node.count_at_load)
    return is_loaded or _is_like_the_recipes(node.given_rate())


def _is_like_the_recipes(rate: Varying) -> bool:
    return type(rate).__name__ == WarmupStableDecay.__name__ and rate.final > 0


def _step_to_restart_at(stepper: RuleStepper, batches_to_come: int | None) -> int:
    """A shorter fit takes the last part of the recipe's schedule, so that it ends on a low rate."""
    rate = stepper.given_rate()
    if batches_to_come is None or not _is_like_the_recipes(rate):
        return 0
    steps_to_come = batches_to_come // (stepper.settings.options.gradient_accumulation_steps or 1)
    planned = int(rate.warmup_steps + rate.stable_steps + rate.decay_steps)
    return max(planned - steps_to_come, 0)


def _ended_error(node: Node) -> ValueError:
    message = f"The schedule of {node.kind} has ended, so this fit would learn nothing."
    if isinstance(node, RuleStepper) and node.settings.overrides_rate():
        message += " An overridden learning_rate follows it, as an lr_multiplier does."
    return ValueError(f"{message} Compile a new optimizer, or give the schedule all of your steps.")
