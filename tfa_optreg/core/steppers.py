"""The steppers for a rule, and for a wrapper around another optimizer."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from tfa_optreg import ops
from tfa_optreg.core.arguments import RATE
from tfa_optreg.core.node import Inner
from tfa_optreg.core.runtime import Pick, path_of
from tfa_optreg.core.stepper import Stepper
from tfa_optreg.rules.arguments import Chosen, Patterns, cached, clean
from tfa_optreg.rules.averages import AveragedOptimizerWrapper
from tfa_optreg.step import step, tasks
from tfa_optreg.step.tasks import Item
from tfa_optreg.step.values import current, is_function


class RuleStepper(Stepper):
    def _step(
        self, gradients: list[Any], variables: list[Any], aggregate: bool, decayed: Any
    ) -> Any:
        key, items = self.runtime.key, self.state.items
        given = dict(zip(map(key, variables), gradients, strict=True))
        scales = {name: given.pop(name) for name in list(given) if items[name].is_scale}
        summed = self.runtime.combined(
            list(given.values()), self.settings.options.loss_scale_factor, aggregate
        )
        given = dict(
            zip(
                [*given, *scales], summed + self.runtime.highest(list(scales.values())), strict=True
            )
        )
        # Averages and accumulation also concern the variables that have no gradient in this call.
        options = self.settings.options
        others = (
            {key(item.variable) for item in self.trained()}
            if options.use_ema or options.accumulates
            else set()
        )
        chosen, stepping = set(map(key, decayed or ())), []
        for name, item in items.items():
            if name in given or name in others:
                recipe = (
                    dataclasses.replace(item.recipe, decays=name in chosen)
                    if decayed
                    else item.recipe
                )
                stepping.append(item._replace(gradient=given.get(name), recipe=recipe))
        if not self.has_stepped and not options.stochastic_rounding:
            self._warn_of_rounding(variables)
        counter = self.iterations
        with self.reading_ahead(list(given.values())):
            return self.on_steps(stepping, lambda local, pick: local.apply(pick(counter)))

    def rounding_stream(self, variable: Any) -> Any:
        item = self.state.items.get(self.runtime.key(variable))
        return item.slots.get(tasks.STREAM) if item is not None and item.recipe.rounds else None

    def _warn_of_rounding(self, variables: list[Any]) -> None:
        if narrow := [
            variable for variable in variables if ops.dtype(variable) in ("float16", "bfloat16")
        ]:
            message = (
                f"{path_of(narrow[0])} is {ops.dtype(narrow[0])}, so small steps are rounded away."
            )
            self.warn_once(
                "rounding", f"{message} Pass stochastic_rounding=True, or use a mixed policy."
            )

    def get(self, name: str) -> Any:
        if name == "skipped_steps":
            return self.state.shared.get(step.SKIPPED_STEPS, 0)
        if name not in self.settings.values():
            return 1.0  # A rule without a rate: Keras's callbacks log every optimizer's.
        value = super().get(name)
        if name == RATE and is_function(value) and self.platform.lists_rate():
            engine = self.runtime.engine()
            return current(
                self.arguments.for_step()[name], engine.read(self.iterations), engine, "float32"
            )
        return value

    def set(self, name: str, value: Any) -> Any:
        if name not in self.settings.values():
            raise AttributeError(f"{self.kind} has no {name.replace('_', ' ')} to set.")
        return super().set(name, value)

    def exclude(self, variables: Iterable[Any] | None, patterns: Patterns) -> None:
        if self.has_stepped:
            raise ValueError(
                "exclude_from_weight_decay() can only be called before the first step."
            )
        name = "exclude_from_weight_decay"
        self.set(name, self.settings.values()[name] + clean("var_names", patterns, Patterns))
        if chosen := tuple(variables or ()):
            undecayed = (*self.settings.undecayed, Chosen(chosen))
            self.arguments.settings = dataclasses.replace(self.settings, undecayed=undecayed)
            self.replan()

    def skips_in_a_row(self) -> int:
        counter = self.state.shared.get(step.SKIPS_IN_A_ROW)
        return 0 if counter is None else int(self.runtime.numpy(counter))

    def has_averages(self) -> bool:
        return self.settings.options.use_ema or self.has("for_evaluation")

    def assign_averages(self, variables: Sequence[Any]) -> Any:
        items = self.trained(variables)
        result = self.run(tasks.to_evaluation, items) if self.has("for_evaluation") else None
        if self.settings.options.use_ema:
            averages = [
                step.average_item(item, AveragedOptimizerWrapper())
                for item in items
                if not item.is_scale
            ]
            return self.run(tasks.to_evaluation, averages)
        return result

    def finalize(self, variables: Sequence[Any]) -> None:
        if self.settings.options.use_ema or self.has("for_training"):
            self.assign_averages(variables)


class Driver(Stepper):
    """Hands its gradients to other optimizers."""

    def _step_inner(
        self,
        inner: Inner,
        gradients: list[Any],
        variables: list[Any],
        aggregate: bool,
        decayed: Any,
    ) -> Any:
        node = inner.node
        with (
            self.runtime.counting(node.iterations)
            if node.counts_every_call
            else contextlib.nullcontext()
        ):
            return inner.apply(gradients, variables, aggregate, decayed)

    def rounding_stream(self, variable: Any) -> Any:
        streams = [inner.node.rounding_stream(variable) for inner in self.inners]
        return next((stream for stream in streams if stream is not None), None)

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
            getattr(self.inners[0].optimizer, "_initial_decay", 0)
            or getattr(self.inners[0].optimizer, "decay", 0)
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
        return (
            super().set(name, value)
            if self._is_own(name)
            else setattr(self.inners[0].optimizer, name, value)
        )

    def on_steps(self, items: Collection[Item], action: Callable[[step.Step, Pick], None]) -> Any:
        return super().on_steps(list(map(self._rounding_as_inside, items)), action)

    def _rounding_as_inside(self, item: Item) -> Item:
        """A weight that the inner optimizer rounds at random is rounded so here too."""
        stream = self.rounding_stream(item.variable)
        if stream is None:
            return item
        recipe = dataclasses.replace(item.recipe, rounds=True)
        return item._replace(recipe=recipe, slots=item.slots | {tasks.STREAM: stream})

    def _step(
        self, gradients: list[Any], variables: list[Any], aggregate: bool, decayed: Any
    ) -> Any:
        with self.reading_ahead(gradients):
            return self._step_and_follow(gradients, variables, aggregate, decayed)

    def _step_and_follow(
        self, gradients: list[Any], variables: list[Any], aggregate: bool, decayed: Any
    ) -> Any:
        inner, runtime, own_average = self.inners[0], self.runtime, self.average_op
        items = [
            item
            for item in map(self.state.items.__getitem__, map(runtime.key, variables))
            if not item.is_scale
        ]
        before = runtime.engine().scalar(self.iterations)

        def average(item: Item) -> Any:
            earlier = runtime.engine().read(before)
            return own_average and own_average(
                item.variable, item.slots["average"], {"iterations": earlier}
            )

        def follow(local: step.Step, _: Any) -> None:
            local.follow(
                before, local.engine.scalar(self.iterations), average if own_average else None
            )

        with runtime.after(before):
            seeded = self.on_steps(items, lambda local, _: local.seed(local.items, before))
        with runtime.after(seeded):
            stepped = self._step_inner(inner, gradients, variables, aggregate, decayed)
        with runtime.after(stepped):
            return self.on_steps(items, follow) if items else stepped


@cached
def _parameters(cls: Any) -> frozenset[str]:
    return frozenset(inspect.signature(cls.__init__).parameters) - {"self", "name", "kwargs"}


def rule_steppers(root: Stepper) -> list[RuleStepper]:
    return [node for node in root.tree() if isinstance(node, RuleStepper)]
