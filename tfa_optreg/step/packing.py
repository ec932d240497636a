"""Slots in fewer bits, and weights that are rounded at random. A rule sees neither."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple, cast

import numpy as np

from tfa_optreg import ops
from tfa_optreg.ops import Array, bits
from tfa_optreg.rules.base import Slot, State

# Which slots are packed into fewer bits, and what the arrays that hold them are called.
#
# An array's name says how to read it, and zeros always read as zeros:
#
#     "v+m"         two bfloat16 slots in the halves of one float32, so that a compiled step writes
#                   both in one loop
#     "m@bfloat16"  one bfloat16 slot, as the bits of an int16
#     "m@int8"      a sign and 127 levels, with "m@range"
#     "v@uint8"     255 levels, with "v@range"


# Smaller variables would save little, and are often norms and biases, which are delicate.
SMALLEST_VARIABLE = 1024

# With shorter rows, a range for each row would cost what 8 bits save.
SHORTEST_ROW = 8

# At least this many elements share a range, if a row is that long.
SMALLEST_BLOCK = 64

Form = Literal["pair", "bfloat16", "int8", "uint8"]


class ArraySpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: str


class Packing(NamedTuple):
    """How one slot, or a pair of them, is stored."""

    form: Form
    slot_names: tuple[str, ...]
    is_momentum: bool = False

    @property
    def has_8_bits(self) -> bool:
        return self.form in ("int8", "uint8")

    @property
    def name(self) -> str:
        """Of the array that holds the values."""
        if self.form == "pair":
            return "+".join(self.slot_names)
        return f"{self.slot_names[0]}@{self.form}"

    @property
    def range_name(self) -> str:
        """Of the further array that 8 bits need."""
        return f"{self.slot_names[0]}@range"

    @property
    def array_names(self) -> list[str]:
        return [self.name, self.range_name] if self.has_8_bits else [self.name]

    def arrays(self, shape: tuple[int, ...]) -> dict[str, ArraySpec]:
        """The arrays for a variable of this shape."""
        if self.form == "pair":
            return {self.name: ArraySpec(shape, "float32")}
        if self.form == "bfloat16":
            return {self.name: ArraySpec(shape, "int16")}
        blocks_in_a_row = math.prod(shape[1:]) // block_size(shape)
        ranges = ArraySpec((shape[0], blocks_in_a_row), "float32")
        return {self.name: ArraySpec(shape, self.form), self.range_name: ranges}


def for_slots(
    slots: Sequence[Slot], shape: tuple[int, ...], state_dtype: str | None
) -> tuple[Packing, ...]:
    """The packings for those of a variable's slots that can do with fewer bits."""
    if state_dtype in (None, "float32") or math.prod(shape) < SMALLEST_VARIABLE:
        return ()
    allows_8_bits = state_dtype == "int8" and math.prod(shape[1:]) >= SHORTEST_ROW
    packings = []
    in_16_bits = []
    for slot in slots:
        if not _can_be_packed(slot, shape):
            continue
        if allows_8_bits and slot.precision == "int8":
            form: Form = "uint8" if slot.kind == "square" else "int8"
            packings.append(Packing(form, (slot.name,), slot.kind == "momentum"))
        else:
            in_16_bits.append(slot)
    return (*packings, *_in_pairs(in_16_bits))


def _can_be_packed(slot: Slot, shape: tuple[int, ...]) -> bool:
    # A slot that declares a shape is a preconditioner or the like, even if that is the weight's.
    is_elementwise = slot.shape is None and slot.shape_for(shape) == shape
    return is_elementwise and slot.initial != "weight" and slot.precision != "float32"


def _in_pairs(slots: Sequence[Slot]) -> list[Packing]:
    # A momentum goes last, so a square takes the top half, and the float32 is seldom subnormal.
    names = [slot.name for slot in sorted(slots, key=lambda slot: slot.kind == "momentum")]
    groups = [tuple(names[start : start + 2]) for start in range(0, len(names), 2)]
    return [Packing("pair" if len(group) == 2 else "bfloat16", group) for group in groups]


def for_running_sum(
    name: str, shape: tuple[int, ...], state_dtype: str | None
) -> tuple[Packing, ...]:
    """The packing for a sum of gradients, which 8 bits would make too coarse."""
    return for_slots([Slot(name, precision="bfloat16")], shape, state_dtype)


def from_names(array_names: Iterable[str]) -> tuple[Packing, ...]:
    """Enough of the packings to unpack arrays with these names."""
    packings = []
    for name in array_names:
        slot_name, _, form = name.rpartition("@")
        if name.count("+") == 1:
            packings.append(Packing("pair", tuple(name.split("+"))))
        elif slot_name and form in ("bfloat16", "int8", "uint8"):
            packings.append(Packing(cast(Form, form), (slot_name,)))
    return tuple(packings)


def is_packed(array_name: str) -> bool:
    return "@" in array_name or "+" in array_name


def slots_in(array_name: str) -> list[str]:
    """The names of the slots that an array holds, or helps to hold."""
    return [part.partition("@")[0] for part in array_name.split("+")]


def as_identifier(array_name: str) -> str:
    """The name in the characters that TensorFlow allows in a graph, and so in a SavedModel."""
    return array_name.replace("@", "_").replace("+", "_")


def block_size(shape: Sequence[int]) -> int:
    """How many elements share a range. It divides a row's length, so no block crosses rows."""
    row_length = math.prod(shape[1:])
    candidates = range(min(SMALLEST_BLOCK, row_length), row_length + 1)
    return next(size for size in candidates if row_length % size == 0)


# From slots to those arrays, and back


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
            slots[first] = _decode(packing, array, slots.pop(packing.range_name), word)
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
        codes, ranges = _encode(packing, value_bits, noise.draw(values[0]))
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


# Slots in 8 bits: a code for each element, and a range for each block of elements.
#
# The bits of a positive float32, read as an integer, rise with its value. Here they are called its
# size. A level is a size without its last bits, and a code counts levels from the block's start. So
# neighbouring codes differ by a share of their value, and a block that gets one huge value becomes
# coarser.
#
# A momentum often passes through zero, so its small values must not make its large ones coarser.
# Its upper 64 codes always lie an eighth of a power of two apart. The lower 63, below the "knee",
# spread out as far as the block needs, down to 2^-70 of its largest value.
#
# A range is `spread << 20 | start << 5 | dropped bits`, stored as a float32.


# Sizes
_SMALLEST_NORMAL = 0x00800000
_LARGEST = 0x7D000000  # That of 1e37, which can be rounded up without overflow.
_INFINITE = 0x7F800000

# For a momentum
_DROPPED_ABOVE_KNEE = 20  # Leaves 8 levels between powers of two.
_KNEE = 64
_WIDEST_SPREAD = 3  # Below the knee one code is then left for each power of two.

_SPREAD_PLACE = 20


def _encode(packing: Packing, value_bits: Array, noise: Array) -> tuple[Array, Array]:
    """The codes and the ranges for float32s, which are given as their bits."""
    blocks = _in_blocks(value_bits)
    noise = ops.zeros_like(blocks) + noise if isinstance(noise, int) else _in_blocks(noise)
    sizes = blocks & 0x7FFFFFFF
    # Any other value is stored as 0, and does not widen its block's range.
    is_normal = (sizes >= _SMALLEST_NORMAL) & (sizes < _INFINITE)
    sizes = ops.minimum(sizes, _LARGEST)
    if packing.is_momentum:
        codes, ranges = _codes_with_knee(sizes, is_normal, noise)
    else:
        highest_code = 255 if packing.form == "uint8" else 127
        codes, ranges = _even_codes(sizes, is_normal, noise, highest_code)
    codes = ops.where(is_normal, ops.maximum(codes, 0), 0)
    if packing.form == "int8":
        codes = ops.where(blocks < 0, -codes, codes)
    codes = _out_of_blocks(ops.cast(codes, packing.form), like=value_bits)
    return codes, ops.cast(ranges, "float32")[:, :, 0]


def _decode(packing: Packing, stored_codes: Array, stored_ranges: Array, word: str) -> Array:
    codes = _in_blocks(ops.cast(stored_codes, word))
    ranges = ops.cast(stored_ranges[:, :, None], word)
    levels = ops.abs(codes)
    if packing.form == "int8":  # Only a momentum has a spread, and one of 0 changes nothing here.
        spread = bits.shift_right(ranges, _SPREAD_PLACE)
        under_knee = ops.maximum(_KNEE - levels, 0)
        levels = levels + under_knee - bits.shift_left(under_knee, spread)
    start = bits.shift_right(ranges & (2**_SPREAD_PLACE - 1), 5)
    dropped = ranges & 31
    magnitudes = bits.to_float(bits.shift_left(levels + start, dropped))
    values = ops.where(codes > 0, magnitudes, ops.where(codes < 0, -magnitudes, 0.0))
    return _out_of_blocks(values, like=stored_codes)


def _even_codes(
    sizes: Array, is_normal: Array, noise: Array, highest_code: int
) -> tuple[Array, Array]:
    highest = _highest(ops.where(is_normal, sizes, 0))
    lowest = _lowest(sizes, is_normal, highest)
    # Three codes are spare: one for 0, and one at each end for rounding.
    least_gap = ops.cast(highest - lowest, "float32") * (1 / (highest_code - 3))
    gap_exponent = bits.shift_right_unsigned(bits.of_float(least_gap, ops.dtype(sizes)), 23) - 126
    dropped = ops.maximum(gap_exponent, 16)
    start = ops.maximum(bits.shift_right(lowest, dropped) - 1, 0)
    return _rounded_levels(sizes, noise, dropped) - start, start * 32 + dropped


def _codes_with_knee(sizes: Array, is_normal: Array, noise: Array) -> tuple[Array, Array]:
    highest = _highest(ops.where(is_normal, sizes, 0))
    knee = ops.maximum(_fine_levels(highest) + 1 - 127, 0) + _KNEE
    lower_codes = _KNEE - 1
    is_in_reach = _fine_levels(sizes) >= knee - (lower_codes << _WIDEST_SPREAD)
    depth = knee - _fine_levels(_lowest(sizes, is_normal & is_in_reach, highest))

    # Below the knee, codes lie 2^spread levels apart.
    spread = ops.zeros_like(knee)
    for tried in range(_WIDEST_SPREAD):
        is_too_narrow = depth + (2**tried - 1) > lower_codes << tried
        spread = spread + ops.cast(is_too_narrow, ops.dtype(knee))

    # Rounding is right on average only if no gap crosses a power of two. So the knee rises to a
    # multiple of the gap.
    knee = -bits.shift_left(bits.shift_right(-knee, spread), spread)
    over_knee = sizes - bits.shift_left(knee, _DROPPED_ABOVE_KNEE)
    dropped = ops.where(over_knee < 0, spread, 0) + _DROPPED_ABOVE_KNEE
    start = knee - _KNEE
    ranges = bits.shift_left(spread, _SPREAD_PLACE) + start * 32 + _DROPPED_ABOVE_KNEE
    return _KNEE + _rounded_levels(over_knee, noise, dropped), ranges


def _fine_levels(sizes: Array) -> Array:
    return bits.shift_right(sizes, _DROPPED_ABOVE_KNEE)


def _rounded_levels(sizes: Array, noise: Array, dropped: Array) -> Array:
    """Drops the last bits, after adding 16 bits of noise at the top of those."""
    return bits.shift_right(sizes + bits.shift_left(noise, dropped - 16), dropped)


def _in_blocks(x: Array) -> Array:
    """`x` with the axes rows, blocks and elements."""
    shape = ops.shape(x)
    size = block_size(shape)
    return ops.reshape(x, (-1, math.prod(shape[1:]) // size, size))


def _out_of_blocks(blocks: Array, like: Array) -> Array:
    return ops.reshape(blocks, (-1, *ops.shape(like)[1:]))


def _highest(blocks: Array) -> Array:
    return ops.max(blocks, -1, keepdims=True)


def _lowest(sizes: Array, counts: Array, highest: Array) -> Array:
    """The least of each block's sizes, among those where `counts` holds."""
    counted = ops.where(counts, sizes, _LARGEST)
    if ops.dtype(sizes) == "int64":  # For this type, TensorFlow has a GPU kernel only of Max.
        lowest = -_highest(-counted)
    else:
        lowest = ops.min(counted, -1, keepdims=True)
    return ops.minimum(lowest, highest)


# Rounding at random, up or down, so that the mean is right and small changes add up


# The bits of a float32 that a bfloat16 keeps.
TOP_HALF = -(2**16)

# The bits of a float32 that a normal float16 keeps.
_FLOAT16_BITS = -(2**13)


class Noise:
    """What to add to the 16 bits that rounding drops.

    Args:
        random_key: Seeds the noise. With None, rounding goes to the nearest value.
    """

    def __init__(self, random_key: Array) -> None:
        self._random_key = random_key
        self._spare: Array = None

    def draw(self, like: Array) -> Array:
        """16 bits for each element. One hash has 32, and so serves two calls."""
        if self._random_key is None:
            return 2**15
        if self._spare is not None:
            noise, self._spare = self._spare, None
            return noise
        random = bits.random(like, self._random_key)
        self._random_key = self._random_key + 1
        self._spare = bits.shift_right_unsigned(random, 16)
        return random & 0xFFFF


def rounded_weight(weight: Array, dtype: str, random_key: Array) -> Array:
    """A float32 weight as float16 or bfloat16."""
    # Another key than the slots are rounded by.
    noise = Noise(random_key ^ 0x5BD1E995).draw(weight)
    weight_bits = bits.of_float(weight, ops.dtype(random_key))
    if dtype == "bfloat16":
        rounded = bits.to_float((weight_bits + noise) & TOP_HALF)
    else:
        noise_in_13_bits = bits.shift_right_unsigned(noise, 3)
        normal = bits.to_float((weight_bits + noise_in_13_bits) & _FLOAT16_BITS)
        # Below 2^-14, float16's values are the multiples of 2^-24.
        noise_below_one = ops.cast(noise, "float32") * 2.0**-16
        subnormal = ops.floor(weight * 2.0**24 + noise_below_one) * 2.0**-24
        rounded = ops.where(ops.abs(weight) < 2.0**-14, subnormal, normal)
    return ops.cast(ops.where(ops.isfinite(weight), rounded, weight), dtype)
