"""Turns the measuring of steps on and off, and reads the totals as metrics."""

import math
from collections.abc import Sequence

from tfa_optreg.core.groups import GroupStepper
from tfa_optreg.core.stepper import Stepper
from tfa_optreg.core.steppers import RuleStepper, rule_steppers
from tfa_optreg.step import metrics


def measurable(root: Stepper) -> list[Stepper]:
    """The optimizers of a tree that keep totals, outer ones first. There are none without one of our rules."""
    return [node for node in root.ours() if rule_steppers(node) and _keeps_totals(node)]


def _keeps_totals(node: Stepper) -> bool:
    if not isinstance(node, GroupStepper):
        return isinstance(node, RuleStepper)
    # Groups see each batch's gradients. Where those are accumulated and not clipped, the steps' own say more.
    accumulates = any(rule.settings.options.accumulates for rule in rule_steppers(node))
    return bool(node.settings.options.global_clipnorm) or not accumulates


def turn(node: Stepper, is_on: bool) -> None:
    if not is_on:
        node.totals = {}
    elif not node.totals:
        with node.runtime.creating(beside=next((item.variable for item in node.unretired()), None)):
            node.totals = {
                name: node.platform.new_variable(node.name, f"total_{name}", 0.0, (), "float32")
                for name in metrics.TOTALS
            }


def read(nodes: Sequence[Stepper]) -> dict[str, float]:
    """The means over the steps since the last reading. Groups count as parts of one vector."""
    if not nodes or not all(node.totals for node in nodes):
        raise RuntimeError(
            "Nothing is being measured. Call track_metrics() before the step is traced."
        )
    totals = {node: _take_totals(node) for node in nodes}
    stepped = [node for node in nodes if totals[node]["steps"]]
    rules = [node for node in stepped if isinstance(node, RuleStepper)]
    inside = {inner for node in stepped for inner in node.ours()[1:]}
    outermost = [node for node in stepped if node not in inside]

    def means(name: str, among: Sequence[Stepper]) -> list[float]:
        return [totals[node][name] / totals[node]["steps"] for node in among] or [math.nan]

    skipped = [
        node.runtime.numpy(node.get("skipped_steps"))
        for node in nodes
        if isinstance(node, RuleStepper)
    ]
    weight_norm = math.hypot(*means("weight_norm", rules))
    return {
        "gradient_norm": math.hypot(*means("gradient_norm", outermost)),
        "clipped_fraction": max(means("clipped", stepped)),
        "update_ratio": math.hypot(*means("update_norm", rules)) / (weight_norm or math.nan),
        "effective_learning_rate": totals[rules[0]]["rate"] if rules else math.nan,
        "skipped_steps": sum(map(int, skipped)),
    }


def _take_totals(node: Stepper) -> dict[str, float]:
    totals = {name: float(node.runtime.numpy(total)) for name, total in node.totals.items()}
    for total in node.totals.values():
        node.runtime.fill(total, 0.0)
    return totals
