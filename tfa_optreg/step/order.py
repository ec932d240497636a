"""The order of a step: skip, accumulate, clip, apply the rule, constrain, average, count."""

import dataclasses
import functools
from collections.abc import Sequence

from tfa_optreg import ops
from tfa_optreg.ops import Array
from tfa_optreg.step import (
    accumulation,
    averaging,
    clipping,
    constraints,
    joint_task,
    metrics,
    shared_slots,
    skipping,
    tasks,
    weight_copies,
)
from tfa_optreg.step.formula import Numbers
from tfa_optreg.step.operand import Operand, with_gradients, without_scales
from tfa_optreg.step.step import Step, entry_point


@entry_point
def take_step(step: Step) -> None:
    """Takes a step with the operands' gradients, and counts it."""
    with step.backend.checked(step.operands) as checked:
        operands = _not_empty(checked)
        proceed = _accumulate if step.options.accumulates else _update
        if step.options.skip_nonfinite:
            is_finite = skipping.are_gradients_finite(step, operands)
            step.backend.when(is_finite, functools.partial(proceed, step, operands))
            skipping.count_skip(step, ~is_finite)
        else:
            proceed(step, operands)


@entry_point
def finish_cycle(step: Step) -> None:
    """Updates by the means of the batches that have accumulated, if there are any."""
    operands = _not_empty(step.operands)
    batches = accumulation.batches_so_far(step)
    step.backend.when(batches > 0, functools.partial(_update_by_means, step, operands, batches))
    accumulation.count_from_zero(step)


def _not_empty(operands: Sequence[Operand]) -> list[Operand]:
    return [operand for operand in operands if 0 not in ops.shape(operand.variable)]


def _accumulate(step: Step, operands: Sequence[Operand]) -> None:
    """Adds the gradients to their totals, and at the end of a cycle updates by the means."""
    is_end_of_cycle = accumulation.add(step, with_gradients(operands))
    batches = accumulation.cycle_length(step)
    step.backend.when(is_end_of_cycle, functools.partial(_update_by_means, step, operands, batches))


def _update_by_means(step: Step, operands: Sequence[Operand], batches: Array) -> None:
    means = accumulation.means(step, operands, batches)
    _update(step, means)
    accumulation.clear(step, means)


def _update(step: Step, operands: Sequence[Operand]) -> None:
    done = step.backend.scalar(step.count)
    stepping = with_gradients(operands)
    moving = without_scales(stepping)
    weight_copies.renew_at_first_step(step, moving, done)

    numbers = step.numbers(done + 1)
    if step.options.global_clipnorm:
        limit = step.options.global_clipnorm
        numbers["gradient_scale"] = clipping.global_scale(step.backend, moving, limit)
    if step.rule.shared_slots() and moving:
        numbers |= shared_slots.update(step, moving, numbers)

    joint_sums, others = joint_task.run_where_it_suits(step, stepping, numbers)
    with metrics.measured(step, without_scales(others), numbers, joint_sums):
        _move(step, [operand for operand in others if operand.condition is None], numbers)
        for operand in others:
            if operand.condition is not None:
                move_alone = functools.partial(_move, step, [operand], numbers)
                step.backend.when(operand.condition, move_alone)

    if step.options.use_ema:
        resting = [operand for operand in operands if operand.gradient is None]
        averaging.update_averages(step, without_scales([*others, *resting]), done + 1)
    step.backend.increment(step.count)


def _move(step: Step, operands: Sequence[Operand], numbers: Numbers) -> None:
    for operand in operands:
        if operand.is_float8_scale:
            next_scale = ops.cast(operand.gradient, ops.dtype(operand.variable))
            step.backend.assign(operand.variable, next_scale)
    moving = without_scales(operands)
    usual = []
    for operand in moving:
        if "weight_decay" in numbers and _decays_rows_that_it_skips(step, operand):
            _decay_all_and_update_rows(step, operand, numbers)
        else:
            usual.append(operand)
    step.run(tasks.update, usual, numbers)
    constraints.apply(step, moving, numbers)


def _decays_rows_that_it_skips(step: Step, operand: Operand) -> bool:
    """Some rules skip the rows without a gradient even when not lazy. The decay must not."""
    runs_on_rows = step.backend.runs_on_rows(tasks.update, operand)
    return runs_on_rows and not operand.is_lazy and operand.formula.uses_decay_option


def _decay_all_and_update_rows(step: Step, operand: Operand, numbers: Numbers) -> None:
    decay: Array = step.job(tasks.decay, operand, numbers).numbers["weight_decay"]
    whole = operand.with_gradient(None)
    step.backend.when(decay > 0, functools.partial(step.run, tasks.decay, [whole], numbers))
    undecayed = operand._replace(formula=dataclasses.replace(operand.formula, decays=False))
    step.run(tasks.update, [undecayed], numbers)
