"""Turns the measuring of steps on and off, and reads what they have measured."""

import math
from collections.abc import Hashable, Sequence

from tfa_optreg.step import metrics
from tfa_optreg.step.groups import GroupStepper
from tfa_optreg.step.node import Node
from tfa_optreg.step.options import SKIPPED_STEPS
from tfa_optreg.step.state import NewVariable
from tfa_optreg.step.stepper import RuleStepper, Stepper, rule_steppers, steps_for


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
    return stepper.count_of(SKIPPED_STEPS)


# The log of gradients, and what else a report samples


def start_log(stepper: RuleStepper) -> None:
    stepper.gradient_log = metrics.GradientLog().made_for(stepper)


def stop_log(stepper: RuleStepper) -> None:
    stepper.gradient_log = None


def read_log(stepper: RuleStepper) -> tuple[dict[Hashable, float], int]:
    """The squared norms by the weights' keys, and the number of their batch since the clearing."""
    log = stepper.gradient_log
    if log is None or log.variable is None:
        return {}, 0
    *squares, batches = stepper.backend.numpy(log.variable).tolist()
    return dict(zip(log.keys, squares, strict=True)), int(batches)


def clear_log(stepper: RuleStepper) -> None:
    if stepper.gradient_log is not None and stepper.gradient_log.variable is not None:
        stepper.backend.fill(stepper.gradient_log.variable, 0.0)


def batches_in_a_round(node: Node) -> int:
    """In so many, each variable takes a step."""
    if not isinstance(node, RuleStepper):
        return node.batches_in_a_step()
    periods = [param.formula.period for param in node.state.params()]
    return node.batches_in_a_step() * max(periods, default=1)


def effective_rate(node: Node) -> float:
    """That of the coming step, with all that the rule itself does to it."""
    backend = node.backend
    if not isinstance(node, RuleStepper) or node.state.is_empty():
        has_rate = node.given_rate() is not None
        return float(backend.numpy(node.next_rate())) if has_rate else math.nan
    step = steps_for(node, node.state.params()[:1])[0]
    numbers = step.numbers(backend.read(step.count) + 1)
    return float(backend.numpy(step.effective_rate(numbers)))
