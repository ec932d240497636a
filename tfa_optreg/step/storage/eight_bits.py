"""Slots in 8 bits: a code for each element, and a range for each block of elements.

The bits of a positive float32, read as an integer, rise with its value. Here they are called its
size. A level is a size without its last bits, and a code counts levels from the block's start. So
neighbouring codes differ by a share of their value, and a block that gets one huge value becomes
coarser.

A momentum often passes through zero, so its small values must not make its large ones coarser. Its
upper 64 codes always lie an eighth of a power of two apart. The lower 63, below the "knee", spread
out as far as the block needs, down to 2^-70 of its largest value.

A range is `spread << 20 | start << 5 | dropped bits`, stored as a float32.
"""

import math

from tfa_optreg import ops
from tfa_optreg.arrays import bits
from tfa_optreg.ops import Array
from tfa_optreg.step.storage.packing import Packing, block_size

# Sizes
_SMALLEST_NORMAL = 0x00800000
_LARGEST = 0x7D000000  # That of 1e37, which can be rounded up without overflow.
_INFINITE = 0x7F800000

# For a momentum
_DROPPED_ABOVE_KNEE = 20  # Leaves 8 levels between powers of two.
_KNEE = 64
_WIDEST_SPREAD = 3  # Below the knee one code is then left for each power of two.

_SPREAD_PLACE = 20


def encode(packing: Packing, value_bits: Array, noise: Array) -> tuple[Array, Array]:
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


def decode(packing: Packing, stored_codes: Array, stored_ranges: Array, word: str) -> Array:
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
