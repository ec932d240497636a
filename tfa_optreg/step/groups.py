"""The stepper that gives each group of variables an optimizer of its own."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING

from tfa_optreg.checks import InRange
from tfa_optreg.ops import Array
from tfa_optreg.parts.paths import path_of
from tfa_optreg.parts.selectors import (
    ROLE_SELECTORS,
    AnyOf,
    Selection,
    Selector,
    VariablePath,
    flattened,
    matches,
)
from tfa_optreg.protocols import Config, Gradient, Op, Value, Variable, Varying, is_variable
from tfa_optreg.step import doubts, editing, metrics, requests, saved_selectors, stepper
from tfa_optreg.step.arguments import AssignableFloat
from tfa_optreg.step.doubts import Choice, Doubt
from tfa_optreg.step.node import Inner, StepRequest
from tfa_optreg.step.param import ONLY_COPY, without_scales
from tfa_optreg.step.saved_selectors import Resolver
from tfa_optreg.step.settings import RATE, Settings
from tfa_optreg.step.step import Step, entry_point, global_scale
from tfa_optreg.step.wrappers import OuterStepper

if TYPE_CHECKING:
    from tfa_optreg.backends.base import Backend
    from tfa_optreg.hosts.base import Host


class GroupStepper(OuterStepper):
    """Group `i` is trained by `inners[i]`.

    Args:
        rate_shares: The proportions of the groups' rates, for as long as all of those are 0.
    """

    def __init__(
        self,
        settings: Settings,
        host: Host,
        name: str,
        inners: Sequence[Inner],
        membership: Membership,
        rate_shares: Sequence[float],
    ) -> None:
        super().__init__(settings, host, name, inners)
        self._membership = membership
        self._rate_shares = list(rate_shares)
        self._note_rate_shares([self._number(inner.node.given_rate()) for inner in inners])

    # Stepping

    def apply(self, request: StepRequest) -> Op:
        request = requests.checked(self, request)
        if self.settings.options.global_clipnorm or self.metric_totals:
            request = request._replace(gradients=self._measured_and_clipped(request))
        inner_steps = [functools.partial(self._step_inner, *pair) for pair in self._split(request)]
        with self.backend.stepping(self, request.gradients):
            result = self._as_one_step(inner_steps, beside=request.variables[0])
        self.has_stepped = True
        return result

    def finish_accumulation(self) -> None:
        if not self.state.is_empty():
            inner_steps = [inner.node.finish_accumulation for inner in self.inners]
            self._as_one_step(inner_steps, beside=self.state.variables()[0])

    def _as_one_step(self, inner_steps: Sequence[Callable[[], Op]], beside: Variable) -> Op:
        """Runs them in turn, and counts one step on the replicas that hold the variable."""
        backend = self.backend
        inner_counts = [inner.node.iterations for inner in self.inners]
        total_before = _total_of(backend, inner_counts)
        result = total_before
        for step_inner in inner_steps:
            with backend.following(result):
                result = step_inner()
        steps = stepper.steps_for(self, [self.state.param_of(beside)])
        with backend.following(result):
            counted = [_count_if_any_stepped(step, inner_counts, total_before) for step in steps]
            return backend.joined(counted)

    def _split(self, request: StepRequest) -> list[tuple[Inner, StepRequest]]:
        key = self.backend.key
        by_key = dict(zip(map(key, request.variables), request.gradients, strict=True))
        found = []
        for inner, variables in self.split_by_inner(request.variables):
            gradients = [by_key[key(variable)] for variable in variables]
            found.append((inner, request._replace(gradients=gradients, variables=variables)))
        return found

    def _measured_and_clipped(self, request: StepRequest) -> Sequence[Gradient]:
        """Each replica scales its own gradients by the norm of the replicas' sum.

        The sum itself cannot be passed on, because the groups' optimizers will sum again.
        """
        backend = self.backend
        options = self.settings.options
        params = [self.state.param_of(variable) for variable in request.variables]
        summed = self.backend.summed(list(request.gradients), None, request.aggregates)
        pairs = zip(params, summed, strict=True)
        params = [param.on_replica(ONLY_COPY, gradient) for param, gradient in pairs]
        with backend.checked(params) as checked:
            moving = without_scales(checked)
            if self.metric_totals and moving:
                for step in stepper.steps_for(self, params[:1]):
                    entry_point(metrics.measure_gradients)(step, moving)
            if not options.global_clipnorm:
                return request.gradients
            factor = global_scale(backend, moving, options.global_clipnorm)
        return [
            gradient if param.is_float8_scale else backend.scaled(gradient, factor)
            for param, gradient in zip(params, request.gradients, strict=True)
        ]

    # Groups

    def split_by_inner(self, variables: Sequence[Variable]) -> list[tuple[Inner, list[Variable]]]:
        newcomers = self._membership.newcomers(variables)
        if newcomers:
            self._membership.admit(newcomers, self.paths(newcomers))
        by_group: list[list[Variable]] = [[] for _ in self.inners]
        for variable in variables:
            by_group[self._membership.group_of(variable)].append(variable)
        return [(inner, own) for inner, own in zip(self.inners, by_group, strict=True) if own]

    def selectors(self) -> list[Selector]:
        return [selector for group in self._membership.selectors for selector in group]

    def _resolve_selectors(self, resolver: Resolver) -> None:
        groups = self._membership.selectors
        self._membership.selectors = [list(map(resolver.resolve, group)) for group in groups]
        has_role = any(selector in ROLE_SELECTORS for selector in flattened(self.selectors()))
        if has_role:  # It may have chosen other variables when the config was saved.
            for group, paths in enumerate(self._membership.saved_members):
                members = resolver.variables_at(paths)
                self._membership.join(members, [group] * len(members))

    def choices(self) -> list[doubts.Choice]:
        return self._membership.choices(knows_model=self.surroundings.model() is not None)

    def further_doubts(self, paths: Sequence[VariablePath]) -> Iterator[doubts.Doubt]:
        return self._membership.misplaced(paths)

    def _member_paths(self) -> list[list[str]]:
        """The paths of each group's known variables. A config has those before it has variables."""
        saved = self.surroundings.saved_paths()
        if saved.paths:
            return [saved.chosen_by(group) for group in self._membership.selectors]
        known = self.known_variables()
        by_group: list[list[str]] = [[] for _ in self.inners]
        for variable, path in zip(known, self.paths(known), strict=True):
            for group in self._membership.groups_for(variable, path):
                by_group[group].append(path_of(variable))
        return by_group

    # Arguments

    def config(self) -> Config:
        known = self.known_variables()
        paths = self.paths(known)
        specs = self._specs()
        for group, spec in enumerate(specs):
            selectors = tuple(self._membership.selectors[group])
            spec["selectors"] = saved_selectors.to_config(selectors, paths)
            spec["is_default"] = group == self._membership.default
            spec["rate_share"] = self._rate_shares[group]
        own = {"optimizer_specs": specs, "global_clipnorm": self.settings.options.global_clipnorm}
        return own | self.surroundings.paths_for_config(known).as_config()

    def _specs(self) -> list[Config]:
        """The groups in Addons' form."""
        pairs = zip(self.inners, self._member_paths(), strict=True)
        return [{"optimizer": inner.optimizer, "weights": paths} for inner, paths in pairs]

    def extra_attributes(self) -> frozenset[str]:
        return frozenset(["optimizer_specs"])

    def get(self, name: str) -> Value:
        if name == RATE:
            return AssignableFloat.of(self.next_rate(), self._set_rates)
        if name == "optimizer_specs":
            return self._specs()
        if name == "skipped_steps":  # Each group skips steps for itself.
            counts = [getattr(inner.optimizer, name, 0) for inner in self.inners]
            return sum(int(self.backend.numpy(count)) for count in counts)
        if name == "shard_state":
            of_groups = [getattr(inner.optimizer, name, False) for inner in self.inners]
            return next(filter(None, of_groups), False)
        return self.settings.values()[name]

    def set(self, name: str, value: Value) -> Op:
        if name == "global_clipnorm":
            editing.change(self, name, value)
        elif name == RATE:
            self._set_rates(value)
        elif name == "shard_state":
            editing.set_sharding(self, value)
        elif value != self.get(name):
            raise ValueError(
                f"A MultiOptimizer has no {name} of its own. Set it on a group's optimizer, which "
                'is optimizer_specs[index]["optimizer"].'
            )

    def next_rate(self) -> float:
        return _first_nonzero(self._rates())

    def _rates(self) -> list[float]:
        return [float(self.backend.numpy(inner.node.next_rate())) for inner in self.inners]

    def _number(self, rate: Varying) -> float:
        """0 for a rate that is no number, or that cannot be read yet."""
        if is_variable(rate) and not self.backend.in_v1_graph():
            return self.backend.peek(rate) or 0.0
        return rate if isinstance(rate, float) else 0.0

    def _note_rate_shares(self, rates: Sequence[float]) -> None:
        if any(rates):  # Otherwise the earlier proportions hold, as in a warm-up from zero.
            self._rate_shares = [rate / _first_nonzero(rates) for rate in rates]

    def _set_rates(self, value: Value) -> None:
        """Gives the value to the first group whose rate is not 0, and scales all in proportion."""
        value = InRange(0).clean(RATE, value)
        for inner in self.inners:
            if not hasattr(inner.optimizer.learning_rate, "assign"):
                raise TypeError(
                    f"The groups' rates cannot be set, because {inner.node.kind} has a schedule "
                    "or no rate."
                )
        self._note_rate_shares(self._rates())
        for inner, share in zip(self.inners, self._rate_shares, strict=True):
            inner.optimizer.learning_rate = value * share


def _first_nonzero(rates: Sequence[float]) -> float:
    return next((rate for rate in rates if rate), 0.0)


def _total_of(backend: Backend, counts: Sequence[Variable]) -> Array:
    return sum(backend.scalar(count) for count in counts)


@entry_point
def _count_if_any_stepped(
    step: Step, inner_counts: Sequence[Variable], total_before: Array
) -> None:
    """Groups have taken a step if any of their inner optimizers has."""
    has_stepped = _total_of(step.backend, inner_counts) > total_before
    step.backend.when(has_stepped, lambda: step.backend.increment(step.count))


# Which group each variable is in


class Membership:
    """A variable joins a group when it is first met, and stays in it.

    Attributes:
        selectors: Those of each group.
        default: The group for the variables that are in no other, if there is one.
        saved_members: The paths that a config lists for each group.
    """

    def __init__(
        self, backend: Backend, selectors: list[list[Selector]], default: int | None
    ) -> None:
        self.selectors = selectors
        self.default = default
        self.saved_members: Sequence[Sequence[str]] = ()
        self._backend = backend
        self._group_by_key: dict[Hashable, int] = {}

    def newcomers(self, variables: Sequence[Variable]) -> list[Variable]:
        """Those that are in no group yet."""
        return [each for each in variables if self._backend.key(each) not in self._group_by_key]

    def admit(self, newcomers: Sequence[Variable], paths: Sequence[VariablePath]) -> None:
        """Puts each variable into its group. Raises, and admits none, if any has no single one."""
        self.join(newcomers, [self._only_group(path) for path in paths])

    def has_members(self) -> bool:
        return bool(self._group_by_key)

    def join(self, variables: Sequence[Variable], groups: Sequence[int]) -> None:
        self._group_by_key.update(zip(map(self._backend.key, variables), groups, strict=True))

    def group_of(self, member: Variable) -> int:
        return self._group_by_key[self._backend.key(member)]

    def groups_for(self, variable: Variable, path: VariablePath) -> list[int]:
        """A member's group, or else all whose selectors choose the variable."""
        return self._matching(path) if self.newcomers([variable]) else [self.group_of(variable)]

    def choices(self, knows_model: bool) -> list[Choice]:
        """Without a default, a missed variable raises when it comes, so a group may wait for it."""
        found = []
        for group, selectors in enumerate(self.selectors):
            has_layers = any(isinstance(each, Selection) for each in flattened(selectors))
            may_wait = self.default is None and (has_layers or not knows_model)
            if group != self.default:
                found.append(Choice(f"group {group}", AnyOf(tuple(selectors)), None, may_wait))
        return found

    def misplaced(self, paths: Sequence[VariablePath]) -> Iterator[Doubt]:
        """Members of the default group that another chooses, now that the model is known."""
        for path in paths:
            group = self._group_by_key.get(self._backend.key(path.variable), -1)
            groups = self._matching(path) if group == self.default else []
            if groups and groups != [self.default]:
                yield Doubt(
                    f"This MultiOptimizer was built before it knew its model, so {path} is in the "
                    f"default group and not in group {groups[0]}. Make a new one, and compile the "
                    "model with it before you build it.",
                    refuses=AnyOf(tuple(self.selectors[groups[0]])),
                )

    def _matching(self, path: VariablePath) -> list[int]:
        return [group for group, own in enumerate(self.selectors) if matches(own, path)]

    def _only_group(self, path: VariablePath) -> int:
        groups = self._matching(path)
        if len(groups) == 1:
            return groups[0]
        if groups:
            problem = f"is in groups {groups}"
        elif self.default is None:
            problem = "is in no group; add its layer to one, freeze it, or pass a default"
        else:
            return self.default
        raise ValueError(
            f"MultiOptimizer needs each variable in exactly one group, but {path} {problem}."
        )
