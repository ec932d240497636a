"""Which arrays hold a variable's state, worked out before any of them is made."""

import dataclasses
from collections.abc import Sequence
from typing import Literal, NamedTuple

from tfa_optreg import fields, ops
from tfa_optreg.protocols import Variable
from tfa_optreg.rules.base import Slot
from tfa_optreg.step import slots as step_slots
from tfa_optreg.step.operand import Treatment, working_dtype
from tfa_optreg.step.storage import codec, packing
from tfa_optreg.step.storage.packing import Packing


class PlannedArray(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    initial: float | Literal["weight"]


@dataclasses.dataclass(frozen=True)
class Layout:
    """One variable's arrays, by their names. See `Operand` for the attributes that it has too.

    Attributes:
        rule_arrays: Those that hold the slots of its rule and of its transforms.
        option_arrays: Those that options add.
        packings: How the packed ones among both are packed.
        is_random: Whether it draws random numbers, and so needs a stream of them.
        only_rounds: Whether it draws them only to round its weight.
    """

    dtype: str
    rule_arrays: dict[str, PlannedArray]
    option_arrays: dict[str, PlannedArray]
    packings: tuple[Packing, ...] = ()
    is_random: bool = False
    only_rounds: bool = False
    is_float8_scale: bool = False
    row_slots: frozenset[str] = frozenset()
    ambiguous_slots: tuple[str, ...] = ()
    weight_copies: tuple[str, ...] = ()

    def has_arrays_of(self, other: "Layout") -> bool:
        """Whether state that was made for the other layout serves this one."""
        return (
            self.rule_arrays == other.rule_arrays
            and self.option_arrays == other.option_arrays
            and self.is_random == other.is_random
        )


def layout_of(variable: Variable, treatment: Treatment) -> Layout:
    formula, options = treatment.formula, treatment.options
    shape = ops.shape(variable)
    dtype = working_dtype(variable)
    option_slots = step_slots.option_slots(options, shape)
    if getattr(variable, "overwrite_with_gradient", False):
        # A float8 scale follows no rule, and has no average. Its "gradients" still accumulate.
        kept = [slot for slot in option_slots if slot.name != step_slots.EMA]
        return Layout(dtype, {}, _arrays(kept, (), shape, dtype), is_float8_scale=True)

    rule_slots = formula.rule.slots()
    transform_slots = formula.transform_slots()
    slots = [*rule_slots, *transform_slots]
    total_packings: tuple[Packing, ...] = ()
    if options.accumulates:
        total_packings = packing.for_running_sum(step_slots.ACCUMULATED, shape, options.state_dtype)
    packings = formula.packings + total_packings
    rule_arrays = _arrays(rule_slots, formula.packings, formula.rule.variable_shape, dtype)
    rule_arrays |= _arrays(transform_slots, formula.packings, shape, dtype)
    option_arrays = _arrays(option_slots, total_packings, shape, dtype)
    without_rows = {slot.name for slot in slots if not _has_rows(slot, shape)}
    all_arrays = rule_arrays | option_arrays
    has_seed = any(fields.seeds(type(maths)) for maths in formula.maths())
    return Layout(
        dtype,
        rule_arrays,
        option_arrays,
        packings,
        is_random=bool(packings or formula.rounds_at_random or has_seed),
        only_rounds=formula.rounds_at_random and not (packings or has_seed),
        row_slots=frozenset(rule_arrays.keys() - without_rows),
        ambiguous_slots=tuple(slot.name for slot in slots if _is_ambiguous(slot, shape)),
        weight_copies=tuple(name for name in all_arrays if all_arrays[name].initial == "weight"),
    )


def _arrays(
    slots: Sequence[Slot], packings: Sequence[Packing], shape: tuple[int, ...], dtype: str
) -> dict[str, PlannedArray]:
    """The slots that are not packed, and then the arrays that hold the others."""
    arrays = {slot.name: PlannedArray(slot.shape_for(shape), dtype, slot.initial) for slot in slots}
    for each in packings:
        if each.slot_names[0] not in arrays:  # It packs the slots of another list.
            continue
        for name in each.slot_names:
            del arrays[name]
        initial = codec.initial_numbers(each, slots)
        for name, spec in each.arrays(shape).items():
            arrays[name] = PlannedArray(spec.shape, spec.dtype, initial[name])
    return arrays


def _has_rows(slot: Slot, shape: tuple[int, ...]) -> bool:
    """Whether a slot has a row for each row of a weight with this shape."""
    if slot.axes is not None:
        return bool(shape) and any(axis % len(shape) == 0 for axis in slot.axes)
    if slot.shape is None:
        return True
    return bool(slot.shape) and slot.shape[:1] == shape[:1]


def _is_ambiguous(slot: Slot, shape: tuple[int, ...]) -> bool:
    """Whether a slot's first axis may stand for another of the weight's that is as long."""
    if slot.shape is None or not _has_rows(slot, shape):
        return False
    is_column = slot.shape[1:] == (1,) * (len(shape) - 1)
    return shape[0] in shape[1:] and not is_column
