"""The option `gradient_accumulation_steps`. A cycle is the batches that make up one step."""

from collections.abc import Sequence

from tfa_optreg import ops
from tfa_optreg.ops import Array
from tfa_optreg.protocols import Variable
from tfa_optreg.rules.base import Rule
from tfa_optreg.step import tasks
from tfa_optreg.step.formula import Formula
from tfa_optreg.step.operand import Operand
from tfa_optreg.step.slots import ACCUMULATED, ACCUMULATED_ROWS, ACCUMULATED_STEPS
from tfa_optreg.step.step import Step
from tfa_optreg.step.storage import packing


def add(step: Step, operands: Sequence[Operand]) -> Array:
    """Adds the operands' gradients to their totals, and gives whether that ends a cycle."""
    earlier_batches = batches_so_far(step)
    packed = []
    for operand in operands:
        total = _total_of(operand)
        step.backend.mark_rows(operand.option_slots[ACCUMULATED_ROWS], operand.gradient)
        if operand.is_float8_scale:  # It takes the cycle's highest value.
            rise = ops.maximum(operand.gradient - step.backend.read(total), 0.0)
            step.backend.add_to(total, rise)
        elif ACCUMULATED in operand.option_slots:
            step.backend.add_to(total, operand.gradient)
        else:
            packed.append(_with_packed_total_as_slot(operand))
    if packed:
        # The own count sets each cycle's random numbers apart, and this each batch's within it.
        seed = (step.seed + 1 + earlier_batches) % 2**24
        step.run(tasks.accumulate, packed, {"seed": seed, "step": 0.0, "done": 0.0})
    batches = (earlier_batches + 1) % cycle_length(step)
    step.backend.assign(step.shared[ACCUMULATED_STEPS], batches)
    return ops.equal(batches, 0)


def means(step: Step, operands: Sequence[Operand], batches: Array) -> list[Operand]:
    """The operands with their mean gradients over this many batches."""
    found = []
    for operand in operands:
        rows = operand.option_slots[ACCUMULATED_ROWS]
        # A variable with no gradient now takes part if it had one earlier in the cycle.
        condition = step.backend.is_any_set(rows) if operand.gradient is None else None
        divisor = step.backend.read(1 if operand.is_float8_scale else batches, operand.dtype)
        mean = step.backend.accumulated_mean(operand, _total_of(operand), rows, divisor)
        found.append(operand.with_gradient(mean)._replace(condition=condition))
    return found


def clear(step: Step, means: Sequence[Operand]) -> None:
    """Empties the totals for a new cycle."""
    for operand in means:
        rows = operand.option_slots[ACCUMULATED_ROWS]
        step.backend.clear_accumulated(_total_of(operand), rows, operand.gradient)


def batches_so_far(step: Step) -> Array:
    return step.backend.scalar(step.shared[ACCUMULATED_STEPS])


def count_from_zero(step: Step) -> None:
    zero = ops.zeros_like(batches_so_far(step))
    step.backend.assign(step.shared[ACCUMULATED_STEPS], zero)


def cycle_length(step: Step) -> int:
    return step.options.gradient_accumulation_steps or 1


def _total_of(operand: Operand) -> Variable:
    """The variable in which an operand's gradients add up, packed or not."""
    return next(slot for name, slot in operand.option_slots.items() if name.startswith(ACCUMULATED))


def _with_packed_total_as_slot(operand: Operand) -> Operand:
    """An operand whose one slot is the total, so that a task unpacks and packs it as any other."""
    (total_packing,) = packing.from_names(operand.option_slots)
    return Operand(
        Formula(Rule(), packings=(total_packing,)),
        operand.variable,
        operand.dtype,
        slots={total_packing.name: _total_of(operand), **operand.tallies()},
        gradient=operand.gradient,
        row_slots=frozenset([total_packing.name]),
    )
