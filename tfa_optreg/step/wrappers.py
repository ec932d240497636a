"""The steppers that hand their gradients to inner optimizers, and a wrapper's own rule.

They learn from an inner optimizer's count whether it has really stepped. So accumulation and
skipped steps need no code here.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Protocol, cast

import numpy as np

from tfa_optreg import ops
from tfa_optreg.ops import Array
from tfa_optreg.protocols import Config, Op, Value, Variable, Varying
from tfa_optreg.rules import fields
from tfa_optreg.rules.base import WrapperRule, defines, delay_of
from tfa_optreg.step import averages, editing, outside_changes, requests, stepper, tasks
from tfa_optreg.step.node import Inner, StepRequest
from tfa_optreg.step.options import OWN_COUNT, RANDOM_STREAM
from tfa_optreg.step.param import Param, without_scales
from tfa_optreg.step.saved_selectors import CONFIG_KEYS
from tfa_optreg.step.settings import Settings
from tfa_optreg.step.step import Step, apply_constraints, entry_point, is_any, renew_at_first_step
from tfa_optreg.step.stepper import Stepper

if TYPE_CHECKING:
    from tfa_optreg.hosts.base import Host


class OuterStepper(Stepper):
    def _step_inner(self, inner: Inner, request: StepRequest) -> Op:
        """The inner optimizer takes the request as it would from a user, through its own host."""
        node = inner.node
        is_foreseeable = node.counts_every_call
        with self.backend.counting(node.iterations) if is_foreseeable else contextlib.nullcontext():
            return node.host.apply(inner.optimizer, request)

    def random_stream_for_rounding(self, variable: Variable) -> Variable | None:
        for inner in self.inners:
            stream = inner.node.random_stream_for_rounding(variable)
            if stream is not None:
                return stream
        return None

    def exclude_from_decay(self, variables: Sequence[Variable], patterns: Value) -> None:
        for inner in self.inners:
            inner.optimizer.exclude_from_weight_decay(var_list=variables, var_names=patterns)

    def inner_of(self, variable: Variable) -> Inner:
        """The inner optimizer that trains a variable."""
        ((inner, _),) = self.split_by_inner([variable])
        return inner

    def weight_decay_of(self, variable: Variable) -> Varying:
        return self.inner_of(variable).node.weight_decay_of(variable)

    def shards_state_of(self, variable: Variable) -> bool:
        return self.inner_of(variable).node.shards_state_of(variable)

    def _with_sharding(self, new: Sequence[Param]) -> list[Param]:
        return [each._replace(shards_state=self.shards_state_of(each.variable)) for each in new]

    def has_averages(self) -> bool:
        return any(inner.node.has_averages() for inner in self.inners)

    def assign_averages(self, variables: Sequence[Variable]) -> Op:
        with outside_changes.own_move(self):
            for inner, its_variables in self._trained_by_inner(variables):
                inner.node.assign_averages(its_variables)

    def finalize(self, variables: Sequence[Variable]) -> None:
        may_move = any(inner.node.has_averages() for inner in self.inners)
        with outside_changes.own_move(self) if may_move else contextlib.nullcontext():
            for inner, its_variables in self._trained_by_inner(variables):
                inner.node.finalize(its_variables)

    def _trained_by_inner(
        self, variables: Sequence[Variable]
    ) -> list[tuple[Inner, list[Variable]]]:
        return self.split_by_inner([param.variable for param in self.state.trained(variables)])


# Programs written for Addons find the inner optimizer under either name.
_INNER_ATTRIBUTES = frozenset(["optimizer", "_optimizer"])


class WrapperStepper(OuterStepper):
    """The rate, the count and all options are the inner optimizer's.

    Args:
        uses_average_op: Whether the optimizer's method `average_op` takes the rule's place.
    """

    has_own_count = False

    def __init__(
        self, settings: Settings, host: Host, name: str, inner: Inner, uses_average_op: bool
    ) -> None:
        super().__init__(settings, host, name, [inner])
        self._inner = inner
        self._uses_average_op = uses_average_op
        self._swapped_in: dict[int, tuple[Array, Array]] = {}

    # Stepping

    def apply(self, request: StepRequest) -> Op:
        request = requests.checked(self, request)
        params = [self.state.param_of(variable) for variable in request.variables]
        step_inner = functools.partial(self._step_inner, self._inner, request)
        with self.backend.stepping(self, request.gradients):
            result = self._around(step_inner, self._for_own_rule(params))
        self.has_stepped = True
        return result

    def finish_accumulation(self) -> None:
        params = self._for_own_rule(self.state.trained())
        if params:
            self._around(self._inner.node.finish_accumulation, params)

    def _around(self, step_inner: Callable[[], Op], params: Sequence[Param]) -> Op:
        """Lets the inner optimizer step, and follows it with the wrapper's own rule."""
        backend = self.backend
        count_before = backend.scalar(self.iterations)
        steps = stepper.steps_for(self, params)
        with backend.following(count_before):
            result = backend.joined([_prepare(step, count_before) for step in steps])
        with backend.following(result):
            result = step_inner()
        if not params:
            return result
        with backend.following(result):
            return backend.joined([self._follow(step, count_before) for step in steps])

    def _follow(self, step: Step, count_before: Array) -> Op:
        if not self._uses_average_op:
            return _follow(step, count_before)
        averager = cast(Averager, self.optimizer())
        return _follow_by_method(step, count_before, averager)

    def _for_own_rule(self, params: Sequence[Param]) -> list[Param]:
        return [self._rounded_as_inside(param) for param in without_scales(params)]

    def _rounded_as_inside(self, param: Param) -> Param:
        """A weight that the inner optimizer rounds at random is rounded so by the wrapper too."""
        stream = self.random_stream_for_rounding(param.variable)
        if stream is None:
            return param
        with_stream = param._replace(slots={**param.slots, RANDOM_STREAM: stream})
        return with_stream.with_formula(rounds_at_random=True)

    # Averaged weights

    def has_averages(self) -> bool:
        return self.rule_defines("for_evaluation") or super().has_averages()

    def assign_averages(self, variables: Sequence[Variable]) -> Op:
        if not self.rule_defines("for_evaluation"):
            return super().assign_averages(variables)
        # A schedule-free rule inside then takes the weights to be final, and leaves them alone.
        averages.to_evaluation_point(self, variables)
        params = self._for_own_rule(self.state.trained(variables))
        with outside_changes.own_move(self):
            return stepper.run_task(self, tasks.to_evaluation, params)

    def swap_with_averages(self) -> Op:
        params = self._for_own_rule(self.state.trained())
        with outside_changes.own_move(self), self._undoing_rounding(params):
            return stepper.run_task(self, tasks.swap_with_average, params)

    @contextlib.contextmanager
    def _undoing_rounding(self, params: Sequence[Param]) -> Iterator[None]:
        """A 16-bit weight holds its average rounded. The swap back gives the slot its lost bits."""
        backend = self.backend
        narrow = [each for each in params if ops.dtype(each.variable) != each.dtype]
        slots = [(each.variable, each.slots["average"]) for each in narrow if backend.is_eager()]
        exact = [backend.numpy(average) for _, average in slots]
        yield
        earlier, self._swapped_in = self._swapped_in, {}
        for (weight, average), value in zip(slots, exact, strict=True):
            rounded, unrounded = earlier.get(id(average), (None, None))
            if np.array_equal(rounded, backend.numpy(average)):
                backend.set_value(average, unrounded)
            else:
                self._swapped_in[id(average)] = (backend.numpy(weight).astype(value.dtype), value)

    # What is the inner optimizer's

    @property
    def iterations(self) -> Variable:
        return self._inner.node.iterations

    def count_in(self, variable: Variable) -> None:
        self.set("iterations", variable)

    def given_rate(self) -> Varying:
        return self._inner.node.given_rate()

    def next_rate(self) -> Varying:
        return self._inner.node.next_rate()

    def rate_decay(self) -> float:
        return self._inner.node.rate_decay()

    # Arguments

    def extra_attributes(self) -> frozenset[str]:
        return _INNER_ATTRIBUTES

    def passed_on_arguments(self) -> frozenset[str]:
        node = self._inner.node
        deeper = node.passed_on_arguments() if isinstance(node, Stepper) else frozenset()
        return deeper | _constructor_parameters(type(self._inner.optimizer))

    def get(self, name: str) -> Value:
        if name in _INNER_ATTRIBUTES:
            return self._inner.optimizer
        if name == "overrides":
            return editing.listed_overrides(self)
        if self._is_own(name):
            return editing.read(self, name)
        return getattr(self._inner.optimizer, name)

    def set(self, name: str, value: Value) -> Op:
        if self._is_own(name):
            return editing.change(self, name, value)
        if name == "overrides":
            editing.replace_overrides(self, value)
        elif name == "shard_state":
            editing.set_sharding(self, value)
        else:
            setattr(self._inner.optimizer, name, value)
        return None

    def config(self) -> Config:
        arguments = editing.config_of_arguments(self)
        own = {name: value for name, value in arguments.items() if self._is_own(name)}
        if self.settings.options.overrides:
            kept = arguments.keys() & {"overrides", *CONFIG_KEYS}
            own |= {name: arguments[name] for name in sorted(kept)}
        return own | {"optimizer": self._inner.optimizer}

    def _is_own(self, name: str) -> bool:
        return hasattr(self.settings.rule, name)


@fields.cached
def _constructor_parameters(cls: Any) -> frozenset[str]:
    return frozenset(inspect.signature(cls.__init__).parameters) - {"self", "name", "kwargs"}


# On one replica


class Averager(Protocol):
    """A user's subclass of Addons' `AveragedOptimizerWrapper`. Its method takes a rule's place."""

    def average_op(
        self, var: Variable, average_var: Variable, local_apply_state: dict[str, Array], /
    ) -> object: ...


@entry_point
def _prepare(step: Step, count_before: Array) -> None:
    """What must happen before the inner optimizer moves the weights."""
    renew_at_first_step(step, step.params, count_before)


@entry_point
def _follow(step: Step, count_before: Array) -> None:
    """Runs the wrapper's rule, if the inner optimizer has stepped and the rule is due."""
    rule = step.rule
    assert isinstance(rule, WrapperRule)
    count = step.backend.scalar(step.count)
    is_due = _advance_own_counts(step, count_before, count)
    done = count - rule.delay()
    if defines(rule, "is_due"):
        is_due = is_due & is_any(rule.is_due(step.own_counts(step.params, done)))

    def run_rule() -> None:
        numbers = step.numbers(count) | {"done": done}
        step.run(tasks.follow, step.params, numbers)
        if not defines(rule, "for_evaluation"):  # A rule that only averages moves no weight.
            apply_constraints(step, step.params, numbers)

    step.backend.when(is_due, run_rule)


@entry_point
def _follow_by_method(step: Step, count_before: Array, averager: Averager) -> None:
    """Calls `average_op` for each variable, if the inner optimizer has stepped."""
    count = step.backend.scalar(step.count)
    has_stepped = _advance_own_counts(step, count_before, count)

    def call_method() -> None:
        for param in step.params:
            apply_state = {"iterations": step.backend.read(count_before)}
            averager.average_op(param.variable, param.slots["average"], apply_state)

    step.backend.when(has_stepped, call_method)


def _advance_own_counts(step: Step, count_before: Array, count: Array) -> Array:
    """Raises the own counts if there was a step after the rule's delay, and gives whether so."""
    has_stepped = (count > count_before) & (count > delay_of(step.rule))
    own_counts = [param.slots[OWN_COUNT] for param in step.params if OWN_COUNT in param.slots]
    if own_counts:
        one_if_stepped = ops.cast(has_stepped, ops.dtype(own_counts[0]))
        for own_count in own_counts:
            step.backend.increment(own_count, one_if_stepped)
    return has_stepped
