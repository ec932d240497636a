"""The option `gradient_accumulation_steps`. A cycle is the batches that make up one step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tfa_optreg import ops
from tfa_optreg.ops import Array
from tfa_optreg.protocols import Variable
from tfa_optreg.rules.base import Rule
from tfa_optreg.step import packing, tasks
from tfa_optreg.step.formula import Formula
from tfa_optreg.step.options import ACCUMULATED, ACCUMULATED_ROWS, ACCUMULATED_STEPS
from tfa_optreg.step.param import Param

if TYPE_CHECKING:
    from tfa_optreg.step.step import Step


def add(step: Step, params: Sequence[Param]) -> Array:
    """Adds the params' gradients to their totals, and gives whether that ends a cycle."""
    earlier_batches = batches_so_far(step)
    packed = []
    for param in params:
        total = _total_of(param)
        step.backend.mark_rows(param.option_slots[ACCUMULATED_ROWS], param.gradient)
        if param.is_float8_scale:  # It takes the cycle's highest value.
            rise = ops.maximum(param.gradient - step.backend.read(total), 0.0)
            step.backend.add_to(total, rise)
        elif ACCUMULATED in param.option_slots:
            step.backend.add_to(total, param.gradient)
        else:
            packed.append(_with_packed_total_as_slot(param))
    if packed:
        # The own count sets each cycle's random numbers apart, and this each batch's within it.
        seed = (step.seed + 1 + earlier_batches) % 2**24
        step.run(tasks.accumulate, packed, {"seed": seed, "step": 0.0, "done": 0.0})
    batches = (earlier_batches + 1) % cycle_length(step)
    step.backend.assign(step.shared[ACCUMULATED_STEPS], batches)
    return ops.equal(batches, 0)


def means(step: Step, params: Sequence[Param], batches: Array) -> list[Param]:
    """The params with their mean gradients over this many batches."""
    found = []
    for param in params:
        rows = param.option_slots[ACCUMULATED_ROWS]
        # A variable with no gradient now takes part if it had one earlier in the cycle.
        condition = step.backend.is_any_set(rows) if param.gradient is None else None
        divisor = step.backend.read(1 if param.is_float8_scale else batches, param.dtype)
        mean = step.backend.accumulated_mean(param, _total_of(param), rows, divisor)
        found.append(param.with_gradient(mean)._replace(condition=condition))
    return found


def clear(step: Step, means: Sequence[Param]) -> None:
    """Empties the totals for a new cycle."""
    for param in means:
        rows = param.option_slots[ACCUMULATED_ROWS]
        step.backend.clear_accumulated(_total_of(param), rows, param.gradient)


def batches_so_far(step: Step) -> Array:
    return step.backend.scalar(step.shared[ACCUMULATED_STEPS])


def count_from_zero(step: Step) -> None:
    zero = ops.zeros_like(batches_so_far(step))
    step.backend.assign(step.shared[ACCUMULATED_STEPS], zero)


def cycle_length(step: Step) -> int:
    return step.options.gradient_accumulation_steps or 1


def _total_of(param: Param) -> Variable:
    """The variable in which a param's gradients add up, packed or not."""
    return next(slot for name, slot in param.option_slots.items() if name.startswith(ACCUMULATED))


def _with_packed_total_as_slot(param: Param) -> Param:
    """A param whose one slot is the total, so that a task unpacks and packs it as any other."""
    (total_packing,) = packing.from_names(param.option_slots)
    return Param(
        Formula(Rule(), packings=(total_packing,)),
        param.variable,
        param.dtype,
        slots={total_packing.name: _total_of(param), **param.tallies()},
        gradient=param.gradient,
        rule_arrays=param.option_arrays,
    )
