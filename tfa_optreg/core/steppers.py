"""The steppers for a rule, and for a wrapper around another optimizer."""

import dataclasses
import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tfa_optreg import ops
from tfa_optreg.core.arguments import RATE
from tfa_optreg.core.runtime import path_of
from tfa_optreg.core.stepper import Stepper
from tfa_optreg.rules.arguments import Chosen, Patterns, cached, clean
from tfa_optreg.rules.averages import AveragedOptimizerWrapper
from tfa_optreg.step import metrics, step, tasks
from tfa_optreg.step.engine import sound_alarm
from tfa_optreg.step.tasks import Item
from tfa_optreg.step.values import current, is_function


class RuleStepper(Stepper):
    def _step(self, gradients: list[Any], variables: list[Any], aggregate: bool, decayed: Any) -> Any:
        key, items = self.runtime.key, self.state.items
        given = dict(zip(map(key, variables), gradients, strict=True))
        scales = {name: given.pop(name) for name in list(given) if items[name].is_scale}
        summed = self.runtime.combined(list(given.values()), self.settings.options.loss_scale_factor, aggregate)
        given = dict(zip([*given, *scales], summed + self.runtime.highest(list(scales.values())), strict=True))
        # Averages and accumulation also concern the variables that have no gradient in this call.
        options = self.settings.options
        others = {key(item.variable) for item in self.trained()} if options.use_ema or options.accumulates else set()
        chosen, stepping = set(map(key, decayed or ())), []
        for name, item in items.items():
            if name in given or name in others:
                recipe = dataclasses.replace(item.recipe, decays=name in chosen) if decayed else item.recipe
                stepping.append(item._replace(gradient=given.get(name), recipe=recipe))
        if not self.has_stepped and not options.stochastic_rounding:
            self._warn_of_rounding(variables)
        counter = self.iterations
        return self.on_steps(stepping, lambda local, pick: local.apply(pick(counter)))

    def _warn_of_rounding(self, variables: list[Any]) -> None:
        if narrow := [variable for variable in variables if ops.dtype(variable) in ("float16", "bfloat16")]:
            message = f"{path_of(narrow[0])} is {ops.dtype(narrow[0])}, so small steps are rounded away."
            self.warn_once("rounding", f"{message} Pass stochastic_rounding=True, or use a mixed policy.")

    def get(self, name: str) -> Any:
        if name == "skipped_steps":
            return self.state.shared.get(step.SKIPPED_STEPS, 0)
        if name not in self.settings.values():
            return 1.0  # A rule without a rate: Keras's callbacks log every optimizer's.
        value = super().get(name)
        if name == RATE and is_function(value) and self.platform.lists_rate():
            engine = self.runtime.engine()
            return current(self.arguments.for_step()[name], engine.read(self.iterations), engine, "float32")
        return value

    def set(self, name: str, value: Any) -> Any:
        if name not in self.settings.values():
            raise AttributeError(f"{self.kind} has no {name.replace('_', ' ')} to set.")
        return super().set(name, value)

    def exclude(self, variables: Iterable[Any] | None, patterns: Patterns) -> None:
        if self.has_stepped:
            raise ValueError("exclude_from_weight_decay() can only be called before the first step.")
        name = "exclude_from_weight_decay"
        self.set(name, self.settings.values()[name] + clean("var_names", patterns, Patterns))
        if chosen := tuple(variables or ()):
            undecayed = (*self.settings.undecayed, Chosen(chosen))
            self.arguments.settings = dataclasses.replace(self.settings, undecayed=undecayed)
            self.replan()

    def measure(self, is_on: bool) -> None:
        if not is_on:
            self.totals = {}
        elif not self.totals:
            with self.runtime.creating(beside=next((item.variable for item in self.unretired()), None)):
                self.totals = {
                    name: self.platform.new_variable(self.name, f"total_{name}", 0.0, (), "float32")
                    for name in metrics.TOTALS
                }

    def check_skips(self) -> None:
        if step.SKIPS_IN_A_ROW in self.state.shared:
            run = self.runtime.numpy(self.state.shared[step.SKIPS_IN_A_ROW])
            for has_happened, message, is_error in step.skip_alarms(self.settings.options, run):
                if has_happened:
                    sound_alarm(message, is_error)

    def has_averages(self) -> bool:
        return self.settings.options.use_ema or self.has("for_evaluation")

    def assign_averages(self, variables: Sequence[Any]) -> Any:
        items = self.trained(variables)
        result = self.run(tasks.to_evaluation, items) if self.has("for_evaluation") else None
        if self.settings.options.use_ema:
            averages = [step.average_item(item, AveragedOptimizerWrapper()) for item in items if not item.is_scale]
            return self.run(tasks.to_evaluation, averages)
        return result

    def finalize(self, variables: Sequence[Any]) -> None:
        if self.settings.options.use_ema or self.has("for_training"):
            self.assign_averages(variables)


class Driver(Stepper):
    """Hands its gradients to other optimizers."""

    def has_averages(self) -> bool:
        return self.has("for_evaluation") or any(inner.node.has_averages() for inner in self.inners)

    def assign_averages(self, variables: Sequence[Any]) -> Any:
        items = self.trained(variables)
        if self.has("for_evaluation"):
            self.switch(tasks.to_evaluation, variables)  # So that no inner rule moves them again.
            return self.run(tasks.to_evaluation, items)
        for inner, share in self.shares([item.variable for item in items]):
            if share:
                inner.node.assign_averages(share)

    def finalize(self, variables: Sequence[Any]) -> None:
        for inner, share in self.shares([item.variable for item in self.trained(variables)]):
            if share:
                inner.node.finalize(share)

    def exclude(self, variables: Iterable[Any] | None, patterns: Patterns) -> None:
        variables = list(variables or ())
        for inner in self.inners:
            inner.optimizer.exclude_from_weight_decay(var_list=variables, var_names=patterns)


class WrapperStepper(Driver):
    """Applies a rule after each step of one inner optimizer, whose rate and count are its own.

    Attributes:
        average_op: A subclass's method that takes the rule's place.
    """

    has_own_count = False
    hidden = ("optimizer", "_optimizer")
    average_op: Callable[..., Any] | None = None

    @property
    def iterations(self) -> Any:
        return self.inners[0].node.iterations

    def count_in(self, variable: Any) -> None:
        self.inners[0].optimizer.iterations = variable

    def given_rate(self) -> Any:
        return getattr(self.inners[0].optimizer, "_learning_rate", None)

    def rate_decay(self) -> float:
        return float(
            getattr(self.inners[0].optimizer, "_initial_decay", 0) or getattr(self.inners[0].optimizer, "decay", 0)
        )

    def config(self) -> dict[str, Any]:
        own = {name: value for name, value in super().config().items() if self._is_own(name)}
        return own | {"optimizer": self.inners[0].optimizer}

    def inner_arguments(self) -> frozenset[str]:
        inner = self.inners[0]
        deeper = inner.node.inner_arguments() if isinstance(inner.node, Stepper) else frozenset()
        return deeper | _parameters(type(inner.optimizer))

    def _is_own(self, name: str) -> bool:
        return hasattr(self.settings.rule, name)

    def get(self, name: str) -> Any:
        if name in self.hidden:
            return self.inners[0].optimizer
        return super().get(name) if self._is_own(name) else getattr(self.inners[0].optimizer, name)

    def set(self, name: str, value: Any) -> Any:
        return super().set(name, value) if self._is_own(name) else setattr(self.inners[0].optimizer, name, value)

    def _step(self, gradients: list[Any], variables: list[Any], aggregate: bool, decayed: Any) -> Any:
        inner, runtime, own_average = self.inners[0], self.runtime, self.average_op
        items = [item for item in map(self.state.items.__getitem__, map(runtime.key, variables)) if not item.is_scale]
        before = runtime.engine().read(self.iterations)

        def average(item: Item) -> Any:
            return own_average and own_average(item.variable, item.slots["average"], {"iterations": before})

        def follow(local: step.Step, _: Any) -> None:
            local.follow(before, local.engine.read(self.iterations), average if own_average else None)

        with runtime.after(before):
            seeded = self.on_steps(items, lambda local, _: local.seed(local.items, before))
        with runtime.after(seeded):
            stepped = inner.apply(gradients, variables, aggregate, decayed)
        with runtime.after(stepped):
            return self.on_steps(items, follow) if items else stepped


@cached
def _parameters(cls: Any) -> frozenset[str]:
    return frozenset(inspect.signature(cls.__init__).parameters) - {"self", "name", "kwargs"}


def rule_steppers(root: Stepper) -> list[RuleStepper]:
    return [node for node in root.tree() if isinstance(node, RuleStepper)]


def read_metrics(nodes: Sequence[RuleStepper]) -> dict[str, float]:
    """The means over the steps since the last reading. Groups count as parts of one vector."""
    if not nodes or not all(node.totals for node in nodes):
        raise RuntimeError("Nothing is being measured. Call track_metrics() before the step is traced.")
    totals = [{name: float(node.runtime.numpy(total)) for name, total in node.totals.items()} for node in nodes]
    for node in nodes:
        for total in node.totals.values():
            node.runtime.fill(total, 0.0)
    stepped = [found for found in totals if found["steps"]]

    def norm(name: str) -> float:
        return math.hypot(*(found[name] / found["steps"] for found in stepped)) if stepped else math.nan

    return {
        "gradient_norm": norm("gradient_norm"),
        "clipped_fraction": max((found["clipped"] / found["steps"] for found in stepped), default=math.nan),
        "update_ratio": norm("update_norm") / (norm("weight_norm") or math.nan),
        "effective_learning_rate": stepped[0]["rate"] if stepped else math.nan,
        "skipped_steps": sum(int(node.runtime.numpy(node.get("skipped_steps"))) for node in nodes),
    }
