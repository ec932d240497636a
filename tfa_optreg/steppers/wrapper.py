"""The stepper that applies a rule after each step of one inner optimizer."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import numpy as np

from tfa_optreg import fields, ops
from tfa_optreg.interfaces.host import Host, StepRequest
from tfa_optreg.ops import Array
from tfa_optreg.protocols import Config, Op, Value, Variable, Varying
from tfa_optreg.settings.saved_selectors import CONFIG_KEYS
from tfa_optreg.settings.settings import Settings
from tfa_optreg.state.record import Record
from tfa_optreg.step import tasks, wrapping
from tfa_optreg.step.slots import RANDOM_STREAM
from tfa_optreg.step.step import Step
from tfa_optreg.steppers import (
    averages,
    configs,
    editing,
    fetching,
    outside_changes,
    overriding,
    replicas,
    requests,
)
from tfa_optreg.steppers.base import Stepper
from tfa_optreg.steppers.node import Inner
from tfa_optreg.steppers.outer import OuterStepper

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
        records = [self.state.record_of(variable) for variable in request.variables]
        step_inner = functools.partial(self._step_inner, self._inner, request)
        with fetching.ahead(self, request.gradients):
            result = self._around(step_inner, self._for_own_rule(records))
        self.has_stepped = True
        return result

    def finish_accumulation(self) -> None:
        records = self._for_own_rule(self.state.trained())
        if records:
            self._around(self._inner.node.finish_accumulation, records)

    def _around(self, step_inner: Callable[[], Op], records: Sequence[Record]) -> Op:
        """Lets the inner optimizer step, and follows it with the wrapper's own rule."""
        runtime = self.runtime
        count_before = runtime.backend().scalar(self.iterations)
        steps = replicas.steps_for(self, records)
        with runtime.after(count_before):
            result = runtime.joined([wrapping.prepare(step, count_before) for step in steps])
        with runtime.after(result):
            result = step_inner()
        if not records:
            return result
        with runtime.after(result):
            return runtime.joined([self._follow(step, count_before) for step in steps])

    def _follow(self, step: Step, count_before: Array) -> Op:
        if not self._uses_average_op:
            return wrapping.follow(step, count_before)
        averager = cast(wrapping.Averager, self.optimizer())
        return wrapping.follow_by_method(step, count_before, averager)

    def _for_own_rule(self, records: Sequence[Record]) -> list[Record]:
        return [self._rounded_as_inside(record) for record in replicas.without_scales(records)]

    def _rounded_as_inside(self, record: Record) -> Record:
        """A weight that the inner optimizer rounds at random is rounded so by the wrapper too."""
        stream = self.random_stream_for_rounding(record.variable)
        if stream is None:
            return record
        with_stream = dataclasses.replace(record, slots={**record.slots, RANDOM_STREAM: stream})
        return with_stream.with_formula(rounds_at_random=True)

    # Averaged weights

    def has_averages(self) -> bool:
        return self.rule_defines("for_evaluation") or super().has_averages()

    def assign_averages(self, variables: Sequence[Variable]) -> Op:
        if not self.rule_defines("for_evaluation"):
            return super().assign_averages(variables)
        # A schedule-free rule inside then takes the weights to be final, and leaves them alone.
        averages.to_evaluation_point(self, variables)
        records = self._for_own_rule(self.state.trained(variables))
        with outside_changes.own_move(self):
            return replicas.run_task(self, tasks.to_evaluation, records)

    def swap_with_averages(self) -> Op:
        records = self._for_own_rule(self.state.trained())
        with outside_changes.own_move(self), self._undoing_rounding(records):
            return replicas.run_task(self, tasks.swap_with_average, records)

    @contextlib.contextmanager
    def _undoing_rounding(self, records: Sequence[Record]) -> Iterator[None]:
        """A 16-bit weight holds its average rounded. The swap back gives the slot its lost bits."""
        runtime = self.runtime
        narrow = [each for each in records if ops.dtype(each.variable) != each.layout.dtype]
        slots = [(each.variable, each.slots["average"]) for each in narrow if runtime.is_eager()]
        exact = [runtime.numpy(average) for _, average in slots]
        yield
        earlier, self._swapped_in = self._swapped_in, {}
        for (weight, average), value in zip(slots, exact, strict=True):
            rounded, unrounded = earlier.get(id(average), (None, None))
            if np.array_equal(rounded, runtime.numpy(average)):
                runtime.assign(average, unrounded)
            else:
                self._swapped_in[id(average)] = (runtime.numpy(weight).astype(value.dtype), value)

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
            return overriding.listed(self)
        if self._is_own(name):
            return editing.read(self, name)
        return getattr(self._inner.optimizer, name)

    def set(self, name: str, value: Value) -> Op:
        if self._is_own(name):
            return editing.change(self, name, value)
        if name == "overrides":
            overriding.replace(self, value)
        else:
            setattr(self._inner.optimizer, name, value)
        return None

    def config(self) -> Config:
        arguments = configs.of_arguments(self)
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
