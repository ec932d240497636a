"""The stepper that gives each group of variables an optimizer of its own."""

import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from tfa_optreg.core import selections
from tfa_optreg.core.arguments import RATE, Number
from tfa_optreg.core.node import Inner
from tfa_optreg.core.runtime import Pick, Platform, path_of
from tfa_optreg.core.settings import Settings
from tfa_optreg.core.steppers import Driver
from tfa_optreg.rules import arguments
from tfa_optreg.rules.arguments import Chosen, matches
from tfa_optreg.step import metrics
from tfa_optreg.step.step import Step
from tfa_optreg.step.values import current


class GroupStepper(Driver):
    """Attributes:
    groups: The selectors of each inner optimizer.
    default: The group of the variables that are in no other.
    old_order: Each variable's group by its position, from a format 1 config.
    """

    hidden = ("optimizer_specs",)

    def __init__(
        self,
        settings: Settings,
        platform: Platform,
        name: str,
        inners: Sequence[Inner],
        groups: list[list[Any]],
    ) -> None:
        super().__init__(settings, platform, name, inners)
        self.groups = groups
        self.default: int | None = None
        self.old_order: list[int] = []
        self._chosen: dict[Hashable, int] = {}
        self._proportions: list[float] = []

    def _check_selectors(self) -> None:
        """Without a default, a mistyped pattern shows as a variable in no group."""
        for index, members in enumerate(self.members()):
            if self.default not in (None, index) and not members:
                warnings.warn(
                    f"Group {index} of this MultiOptimizer matches no variable.", stacklevel=2
                )

    def selectors(self) -> list[str | Chosen]:
        return [selector for group in self.groups for selector in group]

    def _resolve(self, resolver: Callable[[Any], Any]) -> None:
        self.groups = [list(map(resolver, group)) for group in self.groups]

    def shares(self, variables: Sequence[Any]) -> list[tuple[Inner, list[Any]]]:
        key = self.runtime.key
        if variables and len(self.old_order) == len(variables) and not self._chosen:
            self._chosen = dict(zip(map(key, variables), self.old_order, strict=True))
            for index, group in enumerate(self.groups):
                group.append(Chosen(tuple(v for v in variables if self._chosen[key(v)] == index)))
        if new := [variable for variable in variables if key(variable) not in self._chosen]:
            self._chosen |= {
                key(v): self._group_of(path) for v, path in zip(new, self._paths(new), strict=True)
            }
        return [
            (inner, [v for v in variables if self._chosen[key(v)] == i])
            for i, inner in enumerate(self.inners)
        ]

    def _group_of(self, path: str) -> int:
        found = [index for index, group in enumerate(self.groups) if matches(group, path)]
        if not found and self.default is not None:
            return self.default
        if len(found) != 1:
            problem = (
                f"is in groups {found}"
                if found
                else "is in no group; add its layer to one, freeze it, or pass a default"
            )
            raise ValueError(
                f"MultiOptimizer needs each variable in exactly one group, but {path} {problem}."
            )
        return found[0]

    def members(self) -> list[list[Any]]:
        """The known variables of each group."""
        known = self.known_variables()
        places = [
            [self._chosen[key]]
            if key in self._chosen
            else [i for i, g in enumerate(self.groups) if matches(g, path)]
            for key, path in zip(map(self.runtime.key, known), self._paths(known), strict=True)
        ]
        return [
            [v for v, found in zip(known, places, strict=True) if i in found]
            for i in range(len(self.groups))
        ]

    def _member_paths(self) -> list[list[str]]:
        """The same as paths, which a config has before the variables are known."""
        if not self.saved_listing.paths:
            return [list(map(path_of, members)) for members in self.members()]
        return [selections.chosen_paths(group, self.saved_listing.paths) for group in self.groups]

    def config(self) -> dict[str, Any]:
        known = self.known_variables()
        specs = [
            {
                "optimizer": inner.optimizer,
                "weights": paths,
                "selectors": [
                    selections.saved(selector, known, self.runtime.key) for selector in group
                ],
                "is_default": index == self.default,
            }
            for index, (inner, group, paths) in enumerate(
                zip(self.inners, self.groups, self._member_paths(), strict=True)
            )
        ]
        own = {"optimizer_specs": specs, "global_clipnorm": self.settings.options.global_clipnorm}
        return own | self.listing(known).config()

    def _step(
        self, gradients: list[Any], variables: list[Any], aggregate: bool, decayed: Any
    ) -> Any:
        if self.settings.options.global_clipnorm or self.totals:
            gradients = self._measured_and_clipped(gradients, variables, aggregate)
        with self.reading_ahead(gradients):
            return self._step_groups(gradients, variables, aggregate, decayed)

    def _step_groups(
        self, gradients: list[Any], variables: list[Any], aggregate: bool, decayed: Any
    ) -> Any:
        runtime, counter = self.runtime, self.iterations

        def inner_steps() -> Any:
            return sum(runtime.engine().scalar(inner.node.iterations) for inner in self.inners)

        def count(local: Step, pick: Pick) -> None:
            local.engine.when(inner_steps() > before, lambda: local.engine.increment(pick(counter)))

        gradient_of = dict(zip(map(runtime.key, variables), gradients, strict=True))
        result = before = inner_steps()
        for inner, share in self.shares(variables):
            if share:
                own = [gradient_of[runtime.key(variable)] for variable in share]
                with runtime.after(result):
                    result = self._step_inner(inner, own, share, aggregate, decayed)
        with runtime.after(result):
            return self.on_steps([self.state.items[runtime.key(variables[0])]], count)

    def _measured_and_clipped(
        self, gradients: list[Any], variables: list[Any], aggregate: bool
    ) -> list[Any]:
        """Each replica scales its own gradients by the norm of their sum, because the groups will sum them again."""
        engine, items = (
            self.runtime.engine(),
            [self.state.items[self.runtime.key(v)] for v in variables],
        )
        options, summed = self.settings.options, self.runtime.combined(gradients, None, aggregate)
        with engine.checked(
            [item._replace(gradient=g) for item, g in zip(items, summed, strict=True)]
        ) as given:
            moving = [item for item in given if not item.is_scale]
            if self.totals and moving:
                self.on_steps(
                    items[:1],
                    lambda local, _: metrics.add_gradients(engine, local.totals, moving, options),
                )
            if not options.global_clipnorm:
                return gradients
            factor = Step(engine, self.settings.rule, options, {}, given).gradient_scale(moving)
        return [
            g if item.is_scale else engine.scaled(g, factor)
            for item, g in zip(items, gradients, strict=True)
        ]

    def _rates(self) -> list[float]:
        engine = self.runtime.engine()
        rates = [
            (inner.optimizer.learning_rate, engine.read(inner.node.iterations))
            for inner in self.inners
        ]
        return [
            float(self.runtime.numpy(current(rate, count, engine, "float32")))
            for rate, count in rates
        ]

    def get(self, name: str) -> Any:
        """The rate is the first among the groups that is not zero. Each group skips steps for itself."""
        if name == RATE:
            return Number.of(
                next(filter(None, self._rates()), 0.0), lambda value: self.set(RATE, value)
            )
        if name in self.hidden:
            pairs = zip(self.inners, self._member_paths(), strict=True)
            return [{"optimizer": inner.optimizer, "weights": paths} for inner, paths in pairs]
        if name == "skipped_steps":
            return sum(
                int(self.runtime.numpy(getattr(inner.optimizer, name, 0))) for inner in self.inners
            )
        return self.settings.values()[name]

    def set(self, name: str, value: Any) -> None:
        """Setting the rate scales all groups in proportion."""
        if name == "global_clipnorm":
            return super().set(name, value)
        if name != RATE:
            if value != self.get(name):
                warnings.warn(
                    f"{name} has no effect on a MultiOptimizer. Set it on a group's optimizer.",
                    stacklevel=2,
                )
            return
        value, rates = arguments.Number(0).clean(RATE, value), self._rates()
        if fixed := [
            inner.node.kind
            for inner in self.inners
            if not hasattr(inner.optimizer.learning_rate, "assign")
        ]:
            raise TypeError(
                f"The groups' rates cannot be set, because {fixed[0]} has a schedule or no rate."
            )
        if any(rates):  # Remembered, so that a warm-up from zero keeps them.
            self._proportions = [rate / next(filter(None, rates)) for rate in rates]
        for inner, proportion in zip(
            self.inners, self._proportions or [1.0] * len(rates), strict=True
        ):
            inner.optimizer.learning_rate = value * proportion
