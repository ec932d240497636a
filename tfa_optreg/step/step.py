"""One step on one replica: gradients in, variables updated.

A step skips or accumulates (`take_step`), and then clips, applies the rule, constrains, averages
and counts (`_update`). `Step.run` gives each param to an engine, and `run_plainly` assigns a
task's result.
"""

from __future__ import annotations

import abc
import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Concatenate, NamedTuple, ParamSpec, TypeAlias

from tfa_optreg import ops
from tfa_optreg.ops import Array
from tfa_optreg.protocols import Op, Variable, Varying
from tfa_optreg.rules import fields, traits
from tfa_optreg.rules.base import Rule, State, defines, delay_of
from tfa_optreg.step import accumulation, ema, metrics, skipping, tasks, turns
from tfa_optreg.step.arguments import (
    RATE_SCALE,
    SCHEDULE_START,
    current,
    decayed_rate,
    scaled_rate,
    since_start,
)
from tfa_optreg.step.formula import Formula, Numbers, constant_numbers, seed_number
from tfa_optreg.step.options import OWN_COUNT, SKIPPED_STEPS, WAIT, Options
from tfa_optreg.step.param import (
    OwnArgument,
    Param,
    widest,
    with_gradients,
    without_scales,
    working_dtype,
)
from tfa_optreg.step.tasks import SHARED, Inputs, Result, Sums, Task, perform
from tfa_optreg.transforms.base import is_built_in

if TYPE_CHECKING:
    from tfa_optreg.backends.base import Backend

Further = ParamSpec("Further")


class Outcome(NamedTuple):
    """Parts of a task's sums, and the params that no engine has taken."""

    sums: list[Sums]
    left: list[Param]


@dataclasses.dataclass(frozen=True)
class Step:
    """Every variable in here is the replica's own copy.

    Attributes:
        engines: The backend's, the most preferred first. The plain one takes what they leave.
        arguments: Those that may vary, in any form that `arguments.current` takes.
        count: The optimizer's count of its steps.
        shared: The rule's shared slots, and the options' counters.
        steering: The variables for `RATE_SCALE` and `SCHEDULE_START`, if there is a schedule.
        ema_copies_first: See `KerasAverage`.
        metric_totals: The variables of `metrics.TOTALS`, or none if the step is not measured.
        gradient_log: Where to note the size of each variable's gradient, if anywhere.
        times_early: See `skipping.times_early`.
    """

    backend: Backend
    engines: Sequence[Engine]
    rule: Rule
    options: Options
    arguments: Mapping[str, Varying]
    params: Sequence[Param]
    count: Variable
    shared: Mapping[str, Variable] = dataclasses.field(default_factory=dict)
    steering: Mapping[str, Variable] = dataclasses.field(default_factory=dict)
    ema_copies_first: bool = True
    metric_totals: Mapping[str, Variable] = dataclasses.field(default_factory=dict)
    gradient_log: metrics.GradientLog | None = None
    times_early: float = 1.0

    def run(self, task: Task, params: Sequence[Param], numbers: Numbers) -> list[Sums]:
        """Performs a task for each param, stores what changed, and gives parts of its sums."""
        return self.run_on([*self.engines, PlainEngine()], task, params, numbers).sums

    def run_on(
        self, engines: Sequence[Engine], task: Task, params: Sequence[Param], numbers: Numbers
    ) -> Outcome:
        """Gives each param to the first of these engines that takes it."""
        groups: dict[Hashable, list[Param]] = {}
        for param in self.backend.prepared(task, params):
            groups.setdefault(_arguments_key(param), []).append(param)

        sums, left = [], []
        for waiting in groups.values():
            job = self.job(task, waiting[0], numbers)
            for engine in engines:
                taken, waiting = engine.take(job, waiting)
                if taken:
                    sums += engine.run(job, taken)
            left += waiting
        return Outcome(sums, left)

    def summed(self, task: Task, params: Sequence[Param], numbers: Numbers) -> Sums:
        """Runs a task, and adds up its sums over the params."""
        return self.added(self.run(task, params, numbers))

    def added(self, parts: Sequence[Sums]) -> Sums:
        names = parts[0] if parts else ()
        return {name: sum(ops.cast(part[name], self.dtype) for part in parts) for name in names}

    def job(self, task: Task, param: Param, numbers: Numbers) -> Job:
        """The task with the numbers that this param gets."""
        return Job(task, self._numbers_for(param, numbers), param.dtype, self.backend)

    def numbers(self, step: Array) -> Numbers:
        """The scalars that tasks get at a step, which counts from 1."""
        done = _steps_before(step)
        scheduled = since_start(done, self.steering.get(SCHEDULE_START), self.backend)
        if scheduled is not done:
            step = step - done + scheduled
        if traits.traits_of(self.rule).counts_skipped_steps and self.options.skips:
            skipped = self.backend.scalar(self.shared[SKIPPED_STEPS], ops.dtype(step))
            step = step + skipped // accumulation.cycle_length(self)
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

    def _numbers_for(self, param: Param, numbers: Numbers) -> Numbers:
        """The numbers with a param's own arguments."""
        if not param.own_arguments:
            return numbers
        numbers = dict(numbers)
        done = _steps_before(numbers["step"])
        for own in param.own_arguments:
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

    def effective_rate(self, numbers: Numbers) -> Array:
        """The rate that the rule has used, which may depend on its shared slots."""
        arrays = self.backend.as_arrays(numbers, self.dtype)
        rule = Formula(self.rule).bind(arrays)
        return rule.effective_rate(self.shared_values(arrays), arrays["step"])

    def shared_values(self, numbers: Numbers) -> State:
        return {slot.name: numbers[SHARED + slot.name] for slot in self.rule.shared_slots()}

    def own_counts(self, params: Sequence[Param], otherwise: Array) -> Array:
        """Each param's own count, as a vector. In a v1 graph they have none."""
        counts = [param.slots.get(OWN_COUNT, otherwise) for param in params]
        return self.backend.scalars(counts)

    @property
    def seed(self) -> int:
        """The rule's seed if it has one, or else the option."""
        names = fields.seeds(type(self.rule))
        return seed_number(getattr(self.rule, names[0]) if names else self.options.seed)

    @functools.cached_property
    def dtype(self) -> str:
        """The type in which to compute what concerns all params."""
        return widest(param.dtype for param in self.params)


def entry_point(
    function: Callable[Concatenate[Step, Further], object],
) -> Callable[Concatenate[Step, Further], Op]:
    """Marks a function by which a stepper enters a step.

    It runs in its own precision and with its reads and writes in order, whatever the caller's
    scope. In a v1 graph it returns the op to run.
    """

    @functools.wraps(function)
    def enter(step: Step, /, *args: Further.args, **kwargs: Further.kwargs) -> Op:
        work = functools.partial(function, step, *args, **kwargs)
        with step.backend.own_precision(step.params):
            return step.backend.in_order(work)()

    return enter


def _steps_before(step: Array) -> Array:
    return ops.maximum(step - 1, 0)


def _arguments_key(param: Param) -> Hashable:
    """Equal for params that have the same arguments, and so get the same numbers."""
    if not param.overridden and not param.own_arguments:
        return param.dtype
    overridden = tuple((name, _identity(value)) for name, value in param.overridden.items())
    own = tuple(each._replace(offset=_identity(each.offset)) for each in param.own_arguments)
    return param.dtype, overridden, own


def _identity(value: Varying) -> Hashable:
    """A schedule or a variable need not be hashable."""
    return value if isinstance(value, float) else id(value)


# The order of a step


@entry_point
def take_step(step: Step) -> None:
    """Takes a step with the params' gradients, and counts it."""
    with step.backend.checked(step.params) as checked:
        params = _not_empty(checked)
        proceed = _accumulate if step.options.accumulates else _update
        if step.gradient_log is not None:
            metrics.log_gradients(step, step.gradient_log, params)
        if step.options.skips:
            skipping.unless_bad(step, params, functools.partial(proceed, step, params))
        else:
            proceed(step, params)


@entry_point
def finish_cycle(step: Step) -> None:
    """Updates by the means of the batches that have accumulated, if there are any."""
    params = _not_empty(step.params)
    batches = accumulation.batches_so_far(step)
    step.backend.when(batches > 0, functools.partial(_update_by_means, step, params, batches))
    accumulation.count_from_zero(step)


def _not_empty(params: Sequence[Param]) -> list[Param]:
    return [param for param in params if 0 not in ops.shape(param.variable)]


def _accumulate(step: Step, params: Sequence[Param]) -> None:
    """Adds the gradients to their totals, and at the end of a cycle updates by the means."""
    is_end_of_cycle = accumulation.add(step, with_gradients(params))
    batches = accumulation.cycle_length(step)
    step.backend.when(is_end_of_cycle, functools.partial(_update_by_means, step, params, batches))


def _update_by_means(step: Step, params: Sequence[Param], batches: Array) -> None:
    means = accumulation.means(step, params, batches)
    _update(step, means)
    accumulation.clear(step, means)


def _update(step: Step, params: Sequence[Param]) -> None:
    done = step.backend.scalar(step.count)
    stepping = with_gradients(params)
    moving = without_scales(stepping)
    renew_at_first_step(step, moving, done)

    numbers = step.numbers(done + 1)
    if step.options.global_clipnorm:
        limit = step.options.global_clipnorm
        numbers["gradient_scale"] = global_scale(step.backend, moving, limit)
    if step.rule.shared_slots() and moving:
        numbers |= _update_shared_slots(step, moving, numbers)

    joint_sums, others = _update_jointly(step, stepping, numbers)
    with metrics.measured(step, without_scales(others), numbers, joint_sums):
        _move(step, [param for param in others if param.condition is None], numbers)
        for param in others:
            if param.condition is not None:
                move_alone = functools.partial(_move, step, [param], numbers)
                step.backend.when(param.condition, move_alone)

    if step.options.use_ema:
        resting = [param for param in params if param.gradient is None]
        ema.update_averages(step, without_scales([*others, *resting]), done + 1)
    step.backend.increment(step.count)


def _move(step: Step, params: Sequence[Param], numbers: Numbers) -> None:
    for param in params:
        if param.is_float8_scale:
            next_scale = ops.cast(param.gradient, ops.dtype(param.variable))
            step.backend.assign(param.variable, next_scale)
    moving = without_scales(params)
    usual = []
    for param in moving:
        if "weight_decay" in numbers and _decays_rows_that_it_skips(step, param):
            _decay_all_and_update_rows(step, param, numbers)
        else:
            usual.append(param)
    _update_by_turns(step, usual, numbers)
    apply_constraints(step, moving, numbers)


def _update_by_turns(step: Step, params: Sequence[Param], numbers: Numbers) -> None:
    """Runs `tasks.update`. A rule with a period branches on whether it is the param's turn.

    That is settled here where it can be, so that any engine takes a resting param's cheap update.
    """
    backend = step.backend
    run = functools.partial(step.run, tasks.update, numbers=numbers)
    ready = []
    unshared = backend.update_in_rounds(step, params, numbers)
    for param in unshared:
        if not param.formula.takes_turns or not backend.when_skips_work:
            ready.append(param.settled(False) if param.leaves_matrix_work else param)
            continue
        is_turn = turns.is_due(backend.scalar(param.slots[WAIT]))
        if backend.is_eager():
            ready.append(param.settled(bool(is_turn)))
        else:
            backend.when(is_turn, functools.partial(run, [param.settled(True)]))
            backend.when(~is_turn, functools.partial(run, [param.settled(False)]))
    run(ready)


def _decays_rows_that_it_skips(step: Step, param: Param) -> bool:
    """Some rules skip the rows without a gradient even when not lazy. The decay must not."""
    runs_on_rows = step.backend.runs_on_rows(tasks.update, param)
    return runs_on_rows and not param.is_lazy and param.formula.uses_decay_option


def _decay_all_and_update_rows(step: Step, param: Param, numbers: Numbers) -> None:
    decay: Array = step.job(tasks.decay, param, numbers).numbers["weight_decay"]
    whole = param.with_gradient(None)
    step.backend.when(decay > 0, functools.partial(step.run, tasks.decay, [whole], numbers))
    step.run(tasks.update, [param.with_formula(decays=False)], numbers)


def _update_shared_slots(step: Step, params: Sequence[Param], numbers: Numbers) -> Numbers:
    """Runs `measure` and `update_shared`, and gives the numbers that have changed."""
    sums = step.summed(tasks.measure, params, numbers) if defines(step.rule, "measure") else {}
    arrays = step.backend.as_arrays(numbers, step.dtype)
    rule = Formula(step.rule).bind(arrays)
    changed = rule.update_shared(sums, step.shared_values(arrays), arrays["done"] + 1)
    for name, value in changed.items():
        slot = step.shared[name]
        step.backend.assign(slot, ops.cast(value, ops.dtype(slot)))
    return {SHARED + name: value for name, value in changed.items()}


def _update_jointly(
    step: Step, params: Sequence[Param], numbers: Numbers
) -> tuple[Sums, Sequence[Param]]:
    """The update, the metrics and the average of `use_ema` as one task, which spares memory reads.

    It gives the sums of `tasks.measured_update`, and the params that must take the three in turn.
    """
    engines = [engine for engine in step.engines if engine.gains_from_joining]
    if not engines or not (step.metric_totals or step.options.use_ema):
        return {}, params

    task: Task = tasks.measured_update if step.metric_totals else tasks.update
    suited = [param for param in params if _only_update_moves(step, param)]
    if step.options.use_ema:
        task, numbers = ema.after(task, step, numbers)
        suited = list(map(ema.with_average_among_slots, suited))

    sums, left = step.run_on(engines, task, suited, numbers)
    updated = {id(param.variable) for param in suited} - {id(param.variable) for param in left}
    return step.added(sums), [param for param in params if id(param.variable) not in updated]


def _only_update_moves(step: Step, param: Param) -> bool:
    is_dense = step.backend.values_of(param.gradient) is param.gradient
    is_certain = param.condition is None and not param.is_float8_scale
    is_rounded_later = ops.dtype(param.variable) != param.dtype
    return is_dense and is_certain and not is_rounded_later and param.constraint is None


# Parts of a step, which wrappers and groups use too


def is_any(flags: Array) -> Array:
    return ops.sum(ops.cast(flags, "float32")) > 0


def renew_at_first_step(step: Step, params: Sequence[Param], done: Array) -> None:
    """Copies a weight again at its first step. It may have been loaded since it was built.

    `done` is how many steps the optimizer has taken.
    """
    copied = [param for param in params if param.weight_copies]
    if not copied:
        return
    delay = delay_of(step.rule)
    is_first = ops.equal(step.own_counts(copied, done - delay), 0) & (done >= delay)

    def renew() -> None:
        for index, param in enumerate(copied):
            slots = {**param.slots, **param.option_slots}
            for name in param.weight_copies:
                step.backend.copy_if(is_first[index], param.variable, slots[name])

    step.backend.when(is_any(is_first), renew)


def global_scale(backend: Backend, params: Sequence[Param], limit: float) -> Array:
    """What to multiply the gradients by, so that their joint norm is within the limit."""
    dtype = widest(param.dtype for param in params)
    squared_norm = backend.read(0.0, dtype)
    for param in params:
        gradient = ops.cast(backend.values_of(param.gradient), param.dtype)
        clipvalue = param.options.clipvalue
        if clipvalue:
            gradient = ops.clip(gradient, -clipvalue, clipvalue)
        squared_norm = squared_norm + ops.cast(backend.squared_norm(gradient), dtype)
    return limit / ops.maximum(ops.sqrt(squared_norm), limit)


def apply_constraints(step: Step, params: Sequence[Param], numbers: Numbers) -> None:
    for param in params:
        if param.constraint is None:
            continue
        if defines(step.rule, "constrained") or param.formula.rounds_at_random:
            # A constraint is the user's own code, which XLA might refuse. So no engine is chosen.
            task = functools.partial(tasks.constrain, param.constraint)
            run_plainly(step.job(task, param, numbers), param.with_gradient(None))
        else:
            weight = step.backend.read(param.variable)
            step.backend.assign(param.variable, param.constraint(weight))


# Between steps


@entry_point
def run_between_steps(step: Step, task: Task) -> None:
    """Performs a task with the numbers of the latest step."""
    count = step.backend.read(step.count)
    numbers = step.numbers(count) | {"done": count - delay_of(step.rule)}
    step.run(task, step.params, numbers)


assign_ema = entry_point(ema.assign_averages)


@entry_point
def _decay_weights(step: Step) -> None:
    count = step.backend.read(step.count)
    step.run(tasks.decay, step.params, step.numbers(count + 1))


def decay_alone(
    backend: Backend, variables: Sequence[Variable], fraction: Varying, count: Variable
) -> Op:
    """Takes a fraction of each weight away, on every replica, for an optimizer that is not ours.

    A schedule for the fraction follows `count`.
    """
    formula = Formula(Rule())
    params = [Param(formula, variable, working_dtype(variable)) for variable in variables]
    results = []
    for view in backend.replica_views(variables):
        step = Step(
            backend=backend,
            engines=backend.engines(jit_compile=True, compiled_code={}),
            rule=formula.rule,
            options=Options(),
            arguments={"weight_decay": fraction},
            params=[param.on_replica(view) for param in params],
            count=view.copy_of(count),
        )
        results.append(_decay_weights(step))
    return backend.joined(results)


# Engines


# Where an optimizer keeps its compiled code, so that no cache can drop that while it lives.
CompiledCode: TypeAlias = dict[Hashable, object]


def is_shareable(formula: Formula) -> bool:
    """Whether code that was compiled for one optimizer may serve later ones.

    A user's maths may read a global, or call a function, that has been changed since.
    """
    classes = [type(applied.transform) for applied in formula.transforms]
    return traits.is_built_in(type(formula.rule)) and all(map(is_built_in, classes))


@dataclasses.dataclass(frozen=True)
class Job:
    """A task with its numbers, for params that share those and a working type.

    Attributes:
        numbers: Each is an array, or a number of Python or NumPy.
    """

    task: Task
    numbers: Numbers
    dtype: str
    backend: Backend

    @functools.cached_property
    def arrays(self) -> Numbers:
        """The numbers as arrays of the working type.

        They are made at the first use, which in a graph must not be inside a branch.
        """
        return self.backend.as_arrays(self.numbers, self.dtype)


class Engine(abc.ABC):
    """One way of running a task. Each gives the results of the plain one, up to rounding.

    An engine that calls `perform` gets the maths, the packing and the own count from there. One
    that does not must advance each param's `OWN_COUNT` and any `WAIT` after an update. Either must
    leave the weight alone unless `param.reads_weight`, and on JAX must assign through the backend,
    which knows whether the step is skipped.

    Attributes:
        gains_from_joining: Whether it computes a task's several results side by side.
    """

    gains_from_joining = False

    @abc.abstractmethod
    def accepts(self, job: Job, param: Param) -> bool:
        """Whether this engine knows all that the job and the param ask for."""

    def take(self, job: Job, params: Sequence[Param]) -> tuple[list[Param], list[Param]]:
        """The params that it will run, and the others. It may make their code to find that out."""
        taken, left = [], []
        for param in params:
            if self.accepts(job, param):
                taken.append(param)
            else:
                left.append(param)
        return taken, left

    @abc.abstractmethod
    def run(self, job: Job, params: Sequence[Param]) -> list[Sums]:
        """Performs the job for params that it has taken, and stores what changed.

        Returns:
            Parts of the task's sums, which together cover each param once.
        """


class PlainEngine(Engine):
    """The task as it is written, one operation at a time, in any framework."""

    def accepts(self, job: Job, param: Param) -> bool:
        return True

    def run(self, job: Job, params: Sequence[Param]) -> list[Sums]:
        backend = job.backend
        sums = []
        # Packed slots are unpacked for one variable after another. In a graph they could otherwise
        # all be float32 at once.
        previous_packed: list[Array] = []
        for param in params:
            is_packed = bool(param.formula.packings)
            with backend.beside(param), backend.after(previous_packed if is_packed else []):
                sums.append(run_plainly(job, param))
            if is_packed:
                previous_packed = backend.once_written(param)
        return sums


def run_plainly(job: Job, param: Param) -> Sums:
    """Reads a param's arrays, performs the task, and assigns the results."""
    inputs = read_inputs(job, param)
    result = perform(job.task, param.formula, inputs, job.backend.bits_dtype(param))
    store_result(job, param, job.backend.in_own_memory(result, inputs))
    return result.sums


def read_inputs(job: Job, param: Param) -> Inputs:
    backend = job.backend
    weight = backend.read(param.variable) if param.reads_weight else None
    branching_slots = param.formula.branching_slots
    state = {}
    for name, slot in param.slots.items():
        state[name] = backend.scalar(slot) if name in branching_slots else backend.read(slot)
    return Inputs(weight, backend.values_of(param.gradient), state, job.arrays)


def store_result(job: Job, param: Param, result: Result) -> None:
    for name, value in result.slots.items():
        job.backend.assign(param.slots[name], value)
    if result.weight is not None:
        job.backend.assign(param.variable, result.weight)
