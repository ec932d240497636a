"""The stepper that gives each group of variables an optimizer of its own."""

import functools
from collections.abc import Callable, Iterator, Sequence

from tfa_optreg.checks import InRange
from tfa_optreg.interfaces.host import Host, StepRequest
from tfa_optreg.interfaces.runtime import ReplicaView
from tfa_optreg.paths import path_of
from tfa_optreg.protocols import Config, Gradient, Op, Value, Variable, Varying, is_variable
from tfa_optreg.selectors import ROLE_SELECTORS, Selector, VariablePath, flattened
from tfa_optreg.settings import doubts, saved_selectors
from tfa_optreg.settings.live import AssignableFloat
from tfa_optreg.settings.saved_selectors import Resolver
from tfa_optreg.settings.settings import RATE, Settings
from tfa_optreg.step import clipping, metrics, wrapping
from tfa_optreg.step.operand import without_scales
from tfa_optreg.steppers import editing, fetching, replicas, requests
from tfa_optreg.steppers.membership import Membership
from tfa_optreg.steppers.node import Inner
from tfa_optreg.steppers.outer import OuterStepper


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
        with fetching.ahead(self, request.gradients):
            result = self._as_one_step(inner_steps, beside=request.variables[0])
        self.has_stepped = True
        return result

    def finish_accumulation(self) -> None:
        if not self.state.is_empty():
            inner_steps = [inner.node.finish_accumulation for inner in self.inners]
            self._as_one_step(inner_steps, beside=self.state.variables()[0])

    def _as_one_step(self, inner_steps: Sequence[Callable[[], Op]], beside: Variable) -> Op:
        """Runs them in turn, and counts one step on the replicas that hold the variable."""
        runtime = self.runtime
        inner_counts = [inner.node.iterations for inner in self.inners]
        total_before = wrapping.total_of(runtime.backend(), inner_counts)
        result = total_before
        for step_inner in inner_steps:
            with runtime.after(result):
                result = step_inner()
        steps = replicas.steps_for(self, [self.state.record_of(beside)])
        with runtime.after(result):
            counted = [
                wrapping.count_if_any_stepped(step, inner_counts, total_before) for step in steps
            ]
            return runtime.joined(counted)

    def _split(self, request: StepRequest) -> list[tuple[Inner, StepRequest]]:
        key = self.runtime.key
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
        backend = self.runtime.backend()
        options = self.settings.options
        records = [self.state.record_of(variable) for variable in request.variables]
        summed = self.runtime.summed(list(request.gradients), None, request.aggregates)
        pairs = zip(records, summed, strict=True)
        operands = [record.operand(ReplicaView(), gradient) for record, gradient in pairs]
        with backend.checked(operands) as checked:
            moving = without_scales(checked)
            if self.metric_totals and moving:
                for step in replicas.steps_for(self, records[:1]):
                    metrics.measure_gradients(step, moving)
            if not options.global_clipnorm:
                return request.gradients
            factor = clipping.global_scale(backend, moving, options.global_clipnorm)
        return [
            gradient if operand.is_float8_scale else backend.scaled(gradient, factor)
            for operand, gradient in zip(operands, request.gradients, strict=True)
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
            return sum(int(self.runtime.numpy(count)) for count in counts)
        return self.settings.values()[name]

    def set(self, name: str, value: Value) -> Op:
        if name == "global_clipnorm":
            editing.change(self, name, value)
        elif name == RATE:
            self._set_rates(value)
        elif value != self.get(name):
            raise ValueError(
                f"A MultiOptimizer has no {name} of its own. Set it on a group's optimizer, which "
                'is optimizer_specs[index]["optimizer"].'
            )

    def next_rate(self) -> float:
        return _first_nonzero(self._rates())

    def _rates(self) -> list[float]:
        return [float(self.runtime.numpy(inner.node.next_rate())) for inner in self.inners]

    def _number(self, rate: Varying) -> float:
        """0 for a rate that is no number, or that cannot be read yet."""
        if is_variable(rate) and not self.runtime.in_v1_graph():
            return self.runtime.peek(rate) or 0.0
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
