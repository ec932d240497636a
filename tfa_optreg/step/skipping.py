"""The options `skip_nonfinite` and `skip_spikes`: finding bad batches, counting them, and alarms.

A spike's gradient is far longer than the recent ones, and longer than those that the run began
with. Sizes are compared as logarithms, so that no outlier weighs much in a mean.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from tfa_optreg import ops
from tfa_optreg.ops import Array
from tfa_optreg.parts import losses
from tfa_optreg.protocols import Model
from tfa_optreg.rules.base import Rule
from tfa_optreg.rules.pieces import running_mean
from tfa_optreg.step import fits, tasks
from tfa_optreg.step.formula import Formula
from tfa_optreg.step.options import (
    EARLY_SIZE,
    FIRST_SKIP,
    RECENT_SIZE,
    SKIPPED_STEPS,
    SKIPS_IN_A_ROW,
    TAKEN_BATCHES,
    Options,
)
from tfa_optreg.step.param import Param, with_gradients, without_scales
from tfa_optreg.step.tasks import Task

if TYPE_CHECKING:
    from tfa_optreg.step.step import Step

SKIPS_THAT_WARN = 10
LEAD_THAT_RAISES = 20  # Of the skipped batches over the others. Chance alone may give a small one.
_LEAD_IN_FIT = 500  # Bad data may all come first. `SkipTally` judges once an epoch has ended.
LASTING = 5  # After this many skips in a row, a long gradient is the new usual.

_TIMES_RECENT = 10.0
_TIMES_EARLY_FOR_RARE_CLASSES = 100.0
_TIMES_EARLY_IF_CLIPPED = 10_000.0
_RECENT_BATCHES = 10
_EARLY_BATCHES = 20
_TINY = 1e-36

_NO_RULE = Formula(Rule())


class Alarm(NamedTuple):
    is_due: Array
    message: str
    is_error: bool


def unless_bad(step: Step, params: Sequence[Param], proceed: Callable[[], None]) -> None:
    """Proceeds, or counts a skip. `params` are the step's, with their gradients checked."""
    size = None
    if step.options.skip_spikes:
        size = ops.log(_total(step, tasks.squared_norm, without_scales(params)) + _TINY) / 2
        is_good = ops.isfinite(size) & ~_is_spike(step, size)
    else:
        is_good = ops.equal(_total(step, tasks.zero_if_finite, params), 0.0)

    def take() -> None:
        proceed()
        if SKIPS_IN_A_ROW in step.shared:
            step.backend.assign(step.shared[SKIPS_IN_A_ROW], 0 * _read(step, SKIPS_IN_A_ROW))
        if size is not None:
            _note_size(step, size)

    step.backend.when(is_good, take)
    step.backend.when(~is_good, functools.partial(count_skip, step, ~is_good))


def _total(step: Step, task: Task, params: Sequence[Param]) -> Array:
    """The sum of a task that needs only the gradients."""
    as_given = [param.gradient for param in with_gradients(step.params)]
    known = step.backend.known_total(task, as_given)
    if known is not None:
        return known
    gradients_alone = [_gradient_alone(param) for param in with_gradients(params)]
    sums = step.summed(task, gradients_alone, {"step": 0.0, "done": 0.0})
    return step.backend.scalar(sums.get("total", 0.0), step.dtype)


def _gradient_alone(param: Param) -> Param:
    return Param(_NO_RULE, param.variable, param.dtype, gradient=param.gradient, reads_weight=False)


def _read(step: Step, name: str, dtype: str | None = None) -> Array:
    return step.backend.scalar(step.shared[name], dtype)


# Spikes


def times_early(model: Model | None, is_auto: bool) -> float:
    """How many times as long as the run's early gradients a spike must be.

    A batch with an example of a rare class looks like one with a wild target, and to skip those
    would be to learn nothing of it. Auto can take less of that risk, because its rule clips.
    """
    if losses.is_regression(model):
        return 1.0
    if is_auto:
        return _TIMES_EARLY_IF_CLIPPED
    return _TIMES_EARLY_FOR_RARE_CLASSES if losses.names_in(model) else 1.0


def _is_spike(step: Step, size: Array) -> Array:
    is_above_recent = size > _read(step, RECENT_SIZE, step.dtype) + math.log(_TIMES_RECENT)
    is_above_early = size > _read(step, EARLY_SIZE, step.dtype) + math.log(step.times_early)
    patience = ops.minimum(_read(step, TAKEN_BATCHES), LASTING)
    return is_above_recent & is_above_early & (_read(step, SKIPS_IN_A_ROW) < patience)


def _note_size(step: Step, size: Array) -> None:
    """Takes an accepted gradient into the two means."""
    count = _read(step, TAKEN_BATCHES, step.dtype) + 1
    recent, early = _read(step, RECENT_SIZE, step.dtype), _read(step, EARLY_SIZE, step.dtype)
    size = ops.where(size > math.log(_TINY) / 2 + 1, size, recent)  # Zeros say nothing of a size.
    moved_on = running_mean(recent, size, 1 - 1 / ops.minimum(count, _RECENT_BATCHES))
    sizes = {
        RECENT_SIZE: ops.maximum(moved_on, size - math.log(2)),  # It follows a rise at once.
        EARLY_SIZE: ops.where(count > _EARLY_BATCHES, early, early + (size - early) / count),
    }
    for name, value in sizes.items():
        step.backend.assign(step.shared[name], ops.cast(value, ops.dtype(step.shared[name])))
    step.backend.increment(step.shared[TAKEN_BATCHES])


# Counting


def count_skip(step: Step, is_skipped: Array) -> None:
    """Call it under `when(is_skipped, ...)`. On JAX, that holds back no alarm by itself."""
    backend, shared = step.backend, step.shared
    backend.increment(shared[SKIPPED_STEPS])
    if SKIPS_IN_A_ROW not in shared:
        return
    backend.increment(shared[SKIPS_IN_A_ROW])
    counts = {name: _read(step, name) for name in shared}
    if step.options.skip_spikes:
        batch = counts[TAKEN_BATCHES] + counts[SKIPPED_STEPS]
        first = ops.where(counts[FIRST_SKIP] > 0, counts[FIRST_SKIP], batch)
        backend.assign(shared[FIRST_SKIP], ops.cast(first, ops.dtype(shared[FIRST_SKIP])))
    for alarm in alarms(step.options, counts):
        backend.alarm(alarm.is_due & is_skipped, alarm.message, alarm.is_error)


def alarms(
    options: Options, counts: Mapping[str, Array], steps_since_last_look: int = 1
) -> list[Alarm]:
    """What may have to be said, given the values of the counters."""
    in_a_row = counts[SKIPS_IN_A_ROW]
    cause = f"steps in a row were skipped: {_cause(options)}"
    was_below = in_a_row - steps_since_last_look < SKIPS_THAT_WARN
    has_just_reached = (in_a_row >= SKIPS_THAT_WARN) & was_below
    found = [Alarm(has_just_reached, f"{SKIPS_THAT_WARN} {cause}", is_error=False)]
    limit = options.max_consecutive_skips
    if limit:
        message = f"max_consecutive_skips: {limit} {cause}"
        found.append(Alarm(in_a_row >= limit, message, is_error=True))
    if options.skip_spikes:
        lead = counts[SKIPPED_STEPS] - counts[TAKEN_BATCHES]
        message = f"Most batches were skipped: {_cause(options)}"
        found.append(Alarm((lead >= lead_that_raises()) & (in_a_row > 0), message, is_error=True))
    return found


def lead_that_raises() -> int:
    return _LEAD_IN_FIT if fits.is_in_progress() else LEAD_THAT_RAISES


def _cause(options: Options) -> str:
    or_spike = ", or are far longer than usual" if options.skip_spikes else ""
    return f"their gradients hold NaN or infinity{or_spike}. Check the data, loss and rate."
