"""Turns slots into the arrays that `packing.py` describes, and back."""

from collections.abc import Sequence

import numpy as np

from tfa_optreg import ops
from tfa_optreg.arrays import bits
from tfa_optreg.ops import Array
from tfa_optreg.rules.base import Slot, State
from tfa_optreg.step.storage import eight_bits
from tfa_optreg.step.storage.packing import SMALLEST_BLOCK, Packing
from tfa_optreg.step.storage.rounding import TOP_HALF, Noise


def unpack(packings: Sequence[Packing], arrays: State, word: str = "int32") -> State:
    """The slots, as float32. Arrays that are in no packing pass through.

    `word` is the integer type in which to work on bits.
    """
    slots = dict(arrays)
    for packing in packings:
        array = slots.pop(packing.name)
        first = packing.slot_names[0]
        if packing.form == "pair":
            both = bits.of_float(ops.cast(array, "float32"), word)
            slots[first] = bits.to_float(both & TOP_HALF)
            slots[packing.slot_names[1]] = bits.to_float(bits.shift_left(both, 16))
        elif packing.form == "bfloat16":
            slots[first] = unpack_bfloat16(array, word)
        else:
            slots[first] = eight_bits.decode(packing, array, slots.pop(packing.range_name), word)
    return slots


def unpack_bfloat16(array: Array, word: str) -> Array:
    """The values of a bfloat16 slot that is stored alone."""
    return bits.to_float(bits.shift_left(ops.cast(array, word), 16))


def pack(
    packings: Sequence[Packing], slots: State, random_key: Array, unchanged: State | None = None
) -> State:
    """The arrays that hold these slots. Slots that are in no packing pass through.

    Args:
        packings: How the slots are stored.
        slots: Those to store.
        random_key: Seeds the rounding. With None, it goes to the nearest value.
        unchanged: Has the other half of any pair of which `slots` has only one.
    """
    arrays = dict(slots)
    available = (unchanged or {}) | slots
    noise = Noise(random_key)
    word = "int32" if random_key is None else ops.dtype(random_key)
    for packing in packings:
        if slots.keys().isdisjoint(packing.slot_names):
            continue
        values = [ops.cast(available[name], "float32") for name in packing.slot_names]
        for name in packing.slot_names:
            arrays.pop(name, None)
        arrays |= _packed(packing, values, noise, word)
    return arrays


def _packed(packing: Packing, values: Sequence[Array], noise: Noise, word: str) -> State:
    if packing.has_8_bits:
        value_bits = bits.of_float(values[0], word)
        codes, ranges = eight_bits.encode(packing, value_bits, noise.draw(values[0]))
        return {packing.name: codes, packing.range_name: ranges}
    first = _noisy_bits(values[0], noise, word)
    if packing.form == "bfloat16":
        return {packing.name: ops.cast(bits.shift_right(first, 16), "int16")}
    second = _noisy_bits(values[1], noise, word)
    both = (first & TOP_HALF) | bits.shift_right_unsigned(second, 16)
    return {packing.name: bits.to_float(both)}


def _noisy_bits(value: Array, noise: Noise, word: str) -> Array:
    """Bits whose top half is the value, rounded to bfloat16."""
    # An infinity with another slot's bits below it would read as NaN.
    finite = ops.clip(value, -1e37, 1e37)
    return bits.of_float(finite, word) + noise.draw(value)


def initial_numbers(packing: Packing, slots: Sequence[Slot]) -> dict[str, float]:
    """The number that fills each of a packing's arrays at the start."""
    one_block = {
        slot.name: np.full((1, SMALLEST_BLOCK), slot.initial, "float32")
        for slot in slots
        if slot.name in packing.slot_names
    }
    arrays = pack([packing], one_block, random_key=None)
    return {name: array.flat[0].item() for name, array in arrays.items()}
