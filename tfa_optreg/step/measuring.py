"""Turns the measuring of steps on and off, and reads the totals as metrics."""

import math
from collections.abc import Sequence

from tfa_optreg.step import metrics
from tfa_optreg.step.groups import GroupStepper
from tfa_optreg.step.state import NewVariable
from tfa_optreg.step.stepper import RuleStepper, Stepper, rule_steppers


def measurable(root: Stepper) -> list[Stepper]:
    """The steppers of a tree that can keep totals, outer ones first."""
    return [stepper for stepper in root.steppers() if _keeps_totals(stepper)]


def _keeps_totals(stepper: Stepper) -> bool:
    if not isinstance(stepper, GroupStepper):
        return isinstance(stepper, RuleStepper)
    rules = rule_steppers(stepper)
    if not rules:
        return False
    # Groups see each batch's gradients. If those are accumulated, the inner steps' own say more,
    # unless it is the groups that clip.
    accumulates = any(rule.settings.options.accumulates for rule in rules)
    return bool(stepper.settings.options.global_clipnorm) or not accumulates


def start(stepper: Stepper) -> None:
    if stepper.metric_totals:
        return
    beside = next(iter(stepper.state.unretired_variables()), None)
    totals = {}
    with stepper.backend.creating(beside):
        for name in metrics.TOTALS:
            wanted = NewVariable(stepper.name, f"total_{name}", 0.0, (), "float32")
            totals[name] = stepper.host.new_variable(wanted)
    stepper.metric_totals = totals


def stop(stepper: Stepper) -> None:
    stepper.metric_totals = {}


def read(steppers: Sequence[Stepper]) -> dict[str, float]:
    """The means over the steps since the last reading. Groups count as parts of one vector."""
    if not steppers or not all(stepper.metric_totals for stepper in steppers):
        raise RuntimeError(
            "Nothing is being measured. Call track_metrics() before the step is traced."
        )
    totals = {stepper: _take_totals(stepper) for stepper in steppers}
    stepped = [stepper for stepper in steppers if totals[stepper]["steps"]]
    rules = [stepper for stepper in stepped if isinstance(stepper, RuleStepper)]
    inside = {inner for stepper in stepped for inner in stepper.steppers()[1:]}
    outermost = [stepper for stepper in stepped if stepper not in inside]

    def means(name: str, among: Sequence[Stepper]) -> list[float]:
        return [totals[each][name] / totals[each]["steps"] for each in among] or [math.nan]

    weight_norm = math.hypot(*means("weight_norm", rules))
    update_norm = math.hypot(*means("update_norm", rules))
    return {
        "gradient_norm": math.hypot(*means("gradient_norm", outermost)),
        "clipped_fraction": max(means("clipped", stepped)),
        "update_ratio": update_norm / weight_norm if weight_norm else math.nan,
        "effective_learning_rate": totals[rules[0]]["rate"] if rules else math.nan,
        "skipped_steps": sum(map(_skipped_steps, steppers)),
    }


def _take_totals(stepper: Stepper) -> dict[str, float]:
    """Reads the totals, and sets them back to 0."""
    backend = stepper.backend
    values = {name: float(backend.numpy(total)) for name, total in stepper.metric_totals.items()}
    for total in stepper.metric_totals.values():
        backend.fill(total, 0.0)
    return values


def _skipped_steps(stepper: Stepper) -> int:
    if not isinstance(stepper, RuleStepper):
        return 0  # Groups would count their rules' again.
    return int(stepper.backend.numpy(stepper.get("skipped_steps")))
