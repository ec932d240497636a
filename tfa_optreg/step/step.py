"""`Step`: all that one optimizer reads and writes on one replica, and how a task runs there."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Concatenate, ParamSpec

from tfa_optreg import fields, ops
from tfa_optreg.ops import Array
from tfa_optreg.protocols import Op, Variable, Varying
from tfa_optreg.rules.base import Rule
from tfa_optreg.step.backends.base import Backend
from tfa_optreg.step.engines.base import Engine, Job
from tfa_optreg.step.formula import Numbers, constant_numbers, seed_number
from tfa_optreg.step.operand import Operand, OwnArgument, widest
from tfa_optreg.step.options import Options
from tfa_optreg.step.perform import SHARED
from tfa_optreg.step.slots import OWN_COUNT
from tfa_optreg.step.tasks import Sums, Task
from tfa_optreg.step.varying import (
    RATE_SCALE,
    SCHEDULE_START,
    current,
    decayed_rate,
    scaled_rate,
    since_start,
)

Further = ParamSpec("Further")


@dataclasses.dataclass(frozen=True)
class Step:
    """Every variable in here is the replica's own copy.

    Attributes:
        arguments: Those that may vary, in any form that `varying.current` takes.
        count: The optimizer's count of its steps.
        shared: The rule's shared slots, and the options' counters.
        steering: The variables for `RATE_SCALE` and `SCHEDULE_START`, if there is a schedule.
        ema_copies_first: See `KerasAverage`.
        metric_totals: The variables of `metrics.TOTALS`, or none if the step is not measured.
    """

    backend: Backend
    engine: Engine
    rule: Rule
    options: Options
    arguments: Mapping[str, Varying]
    operands: Sequence[Operand]
    count: Variable
    shared: Mapping[str, Variable] = dataclasses.field(default_factory=dict)
    steering: Mapping[str, Variable] = dataclasses.field(default_factory=dict)
    ema_copies_first: bool = True
    metric_totals: Mapping[str, Variable] = dataclasses.field(default_factory=dict)

    def run(self, task: Task, operands: Sequence[Operand], numbers: Numbers) -> list[Sums]:
        """Performs a task for each operand, stores what changed, and gives parts of its sums."""
        groups: dict[Hashable, list[Operand]] = {}
        for operand in operands:
            prepared = self.backend.prepared(task, operand)
            groups.setdefault(_arguments_key(operand), []).append(prepared)
        sums = []
        for group in groups.values():
            sums += self.engine.run(self.job(task, group[0], numbers), group)
        return sums

    def summed(self, task: Task, operands: Sequence[Operand], numbers: Numbers) -> Sums:
        """Runs a task, and adds up its sums over the operands."""
        parts = self.run(task, operands, numbers)
        names = parts[0] if parts else ()
        return {name: sum(ops.cast(part[name], self.dtype) for part in parts) for name in names}

    def job(self, task: Task, operand: Operand, numbers: Numbers) -> Job:
        """The task with the numbers that this operand gets."""
        return Job(task, self._numbers_for(operand, numbers), operand.dtype, self.backend)

    def numbers(self, step: Array) -> Numbers:
        """The scalars that tasks get at a step, which counts from 1."""
        done = _steps_before(step)
        scheduled = since_start(done, self.steering.get(SCHEDULE_START), self.backend)
        if scheduled is not done:
            step = step - done + scheduled
        numbers = constant_numbers(self.rule)
        for name, value in self.arguments.items():
            numbers[name] = self._current(name, value, scheduled)
        for slot in self.rule.shared_slots():
            numbers[SHARED + slot.name] = self.backend.read(self.shared[slot.name])
        if self.options.clipvalue:
            numbers["clipvalue"] = self.options.clipvalue
        if self.options.clipnorm:
            numbers["clipnorm"] = self.options.clipnorm
        return numbers | {"seed": self.seed, "step": step, "done": done}

    def _numbers_for(self, operand: Operand, numbers: Numbers) -> Numbers:
        """The numbers with an operand's multiplier, and with its own arguments."""
        if operand.multiplier is None and not operand.own_arguments:
            return numbers
        numbers = dict(numbers)
        done = _steps_before(numbers["step"])
        if operand.multiplier is not None:
            numbers["rate_factor"] = self._current("rate_factor", operand.multiplier, done)
        for own in operand.own_arguments:
            if own.offset is None:
                numbers.pop(own.name, None)
            else:
                numbers[own.name] = self._own_number(own, numbers, done)
        return numbers

    def _own_number(self, own: OwnArgument, numbers: Numbers, done: Array) -> Array:
        if own.in_proportion_from:
            # The option `decay` is in the optimizer's rate, so it must not be applied again.
            proportion = numbers[own.name] / own.in_proportion_from
            return proportion * current(own.offset, done, self.backend, self.dtype)
        offset = self._current(own.name, own.offset, done)
        return offset + own.slope * numbers[own.name] if own.slope else offset

    def _current(self, name: str, value: Varying, done: Array) -> Array:
        number = current(value, done, self.backend, self.dtype)
        if name != "learning_rate":
            return number
        rate = scaled_rate(number, self.steering.get(RATE_SCALE), self.backend)
        return decayed_rate(rate, self.options.decay, done)

    def own_counts(self, operands: Sequence[Operand], otherwise: Array) -> Array:
        """Each operand's own count, as a vector. In a v1 graph they have none."""
        counts = [operand.slots.get(OWN_COUNT, otherwise) for operand in operands]
        return self.backend.scalars(counts)

    @property
    def seed(self) -> int:
        """The rule's seed if it has one, or else the option."""
        names = fields.seeds(type(self.rule))
        return seed_number(getattr(self.rule, names[0]) if names else self.options.seed)

    @functools.cached_property
    def dtype(self) -> str:
        """The type in which to compute what concerns all operands."""
        return widest(operand.dtype for operand in self.operands)


def entry_point(
    function: Callable[Concatenate[Step, Further], object],
) -> Callable[Concatenate[Step, Further], Op]:
    """Marks a function by which the floors above enter this one.

    It runs in its own precision and with its reads and writes in order, whatever the caller's
    scope. In a v1 graph it returns the op to run.
    """

    @functools.wraps(function)
    def enter(step: Step, /, *args: Further.args, **kwargs: Further.kwargs) -> Op:
        work = functools.partial(function, step, *args, **kwargs)
        with step.backend.own_precision(step.operands):
            return step.backend.in_order(work)()

    return enter


def _steps_before(step: Array) -> Array:
    return ops.maximum(step - 1, 0)


def _arguments_key(operand: Operand) -> Hashable:
    """Equal for operands that have the same arguments, and so get the same numbers."""
    key = (operand.dtype, _identity(operand.multiplier))
    if not operand.overridden and not operand.own_arguments:
        return key
    overridden = tuple((name, _identity(value)) for name, value in operand.overridden.items())
    own = tuple(each._replace(offset=_identity(each.offset)) for each in operand.own_arguments)
    return key, overridden, own


def _identity(value: Varying) -> Hashable:
    """A schedule or a variable need not be hashable."""
    return value if isinstance(value, float) else id(value)
