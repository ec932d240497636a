"""The warning about a `fit` that went on long after its rate had fallen to nearly 0."""

from tfa_optreg import fields
from tfa_optreg.hosts import holders
from tfa_optreg.protocols import Model, Varying
from tfa_optreg.rules.rates import WarmupStableDecay
from tfa_optreg.steppers.rule import RuleStepper, rule_steppers

# A count of batches that was rounded down is no mistake, and nor is a short tail at a low rate.
_TOLERATED_OVERRUN = 1.25
_NEGLIGIBLE_SHARE = 0.02


def warn_of_overruns(model: Model) -> None:
    for root in holders.steppers_of(model):
        for stepper in rule_steppers(root):
            _warn_of_overrun(stepper)


def _warn_of_overrun(stepper: RuleStepper) -> None:
    schedule = _as_warmup_stable_decay(stepper.given_rate())
    if schedule is None or stepper.runtime.in_v1_graph():
        return
    planned = schedule.warmup_steps + schedule.stable_steps + schedule.decay_steps
    taken = int(stepper.runtime.numpy(stepper.iterations))
    ends_near_zero = schedule.final < _NEGLIGIBLE_SHARE * schedule.peak
    if ends_near_zero and taken > _TOLERATED_OVERRUN * planned:
        stepper.warn_once(
            "overrun",
            f"{stepper.kind} has taken {taken} steps, but its schedule ended after {planned}. "
            f"Since then the rate has been {schedule.final:g}, so the model has learned little. "
            "Give the recipe or the schedule the steps of the whole run: epochs times batches.",
        )


def _as_warmup_stable_decay(rate: Varying) -> WarmupStableDecay | None:
    """Each Keras has a class of its own for it, which a floor above makes."""
    cls = type(rate)
    is_ours = cls.__module__.startswith("tfa_optreg.")
    if not is_ours or cls.__name__ != WarmupStableDecay.__name__:
        return None
    names = fields.annotations(WarmupStableDecay)
    return WarmupStableDecay(**{name: getattr(rate, name) for name in names})
