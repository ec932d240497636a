"""Slots in fewer bits, and weights that are rounded at random. A rule sees neither.

A stored array's name says how to read it, and zeros always read as zeros:

    "v+m"         two bfloat16 slots in the halves of one float32, so that a compiled step writes both in one loop
    "m@bfloat16"  one bfloat16 slot, as the bits of an int16
    "m@int8"      a sign and 127 sizes, with "m@range"
    "v@uint8"     255 sizes, with "v@range"

A size is the top bits of a float32, counted from the least in its block. So neighbouring sizes differ by a share of
their value, and a block that gets one huge value becomes coarser. A range packs where a block's sizes start, how
many bits they drop, and a momentum's spread.

A momentum often passes through zero, so its small values must not make its large ones coarser. Its upper 64 sizes
always lie an eighth of a power of two apart. The lower 63, below the "knee", spread out as far as the block needs,
down to 2^-70 of its largest value.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tfa_optreg import ops
from tfa_optreg.ops import Array
from tfa_optreg.rules.base import Slot, State

SMALLEST_VARIABLE = (
    1024  # Smaller ones would save little, and are often norms and biases, which are delicate.
)
_SHORTEST_ROW = 8  # Below this, a range for each row would cost what 8 bits save.
_BLOCK = 64

_TOP_HALF = -(2**16)
_LARGEST = 0x7D000000  # The bits of 1e37, which can be rounded up without overflow.
_SMALLEST, _INFINITE = 0x00800000, 0x7F800000
_MOMENTUM_SHIFT = 20  # Leaves 8 sizes between powers of two.
_KNEE = 64
_WIDEST_SPREAD = (
    3  # Below the knee one size is then left for each power of two, and a block spans 2^70.
)
_SPREAD_PLACE = 20  # A range is `spread << 20 | start << 5 | shift`.


class Stored(NamedTuple):
    """One way of storing: its form is "pair", "bfloat16", "int8" or "uint8"."""

    form: str
    names: tuple[str, ...]
    is_momentum: bool = False

    @property
    def name(self) -> str:
        return "+".join(self.names) if self.form == "pair" else f"{self.names[0]}@{self.form}"

    @property
    def range_name(self) -> str:
        return f"{self.names[0]}@range"

    def arrays(self, shape: tuple[int, ...]) -> dict[str, tuple[tuple[int, ...], str]]:
        """The shape and type of each stored array."""
        if self.form in ("pair", "bfloat16"):
            return {self.name: (shape, "float32" if self.form == "pair" else "int16")}
        blocks = math.prod(shape[1:]) // _block_size(shape)
        return {self.name: (shape, self.form), self.range_name: ((shape[0], blocks), "float32")}


def plan(
    slots: Sequence[Slot], shape: tuple[int, ...], state_dtype: str | None
) -> tuple[Stored, ...]:
    """How to store those of a variable's slots that can do with fewer bits."""
    if state_dtype in (None, "float32") or math.prod(shape) < SMALLEST_VARIABLE:
        return ()
    # A slot with a shape of its own is a preconditioner or the like, even where that shape is the weight's.
    whole = [
        s
        for s in slots
        if s.shape is None and s.shape_for(shape) == shape and s.initial != "weight"
    ]
    has_blocks = state_dtype == "int8" and math.prod(shape[1:]) >= _SHORTEST_ROW
    in_8 = [slot for slot in whole if has_blocks and slot.precision == "int8"]
    # A square goes in the top half, so that the float32 is seldom subnormal.
    in_16 = sorted(
        (s for s in whole if s not in in_8 and s.precision != "float32"),
        key=lambda s: s.kind == "momentum",
    )
    pairs = [
        tuple(slot.name for slot in in_16[start : start + 2]) for start in range(0, len(in_16), 2)
    ]
    return (
        *(
            Stored("uint8" if s.kind == "square" else "int8", (s.name,), s.kind == "momentum")
            for s in in_8
        ),
        *(Stored("pair" if len(names) == 2 else "bfloat16", names) for names in pairs),
    )


def plan_for_sum(name: str, shape: tuple[int, ...], state_dtype: str | None) -> tuple[Stored, ...]:
    """How to store a running sum of gradients, which 8 bits would make too coarse."""
    return plan([Slot(name, precision="bfloat16")], shape, state_dtype)


def plan_of(names: Iterable[str]) -> tuple[Stored, ...]:
    """Enough of a plan to read arrays with these names."""
    found = [(name, *name.rpartition("@")[::2]) for name in names]
    return (
        *(Stored("pair", tuple(name.split("+"))) for name, _, _ in found if name.count("+") == 1),
        *(
            Stored(form, (slot,))
            for _, slot, form in found
            if slot and form in ("bfloat16", "int8", "uint8")
        ),
    )


def is_packed(name: str) -> bool:
    return "@" in name or "+" in name


def slots_in(name: str) -> list[str]:
    """The names of the slots that a stored array holds."""
    return [part.partition("@")[0] for part in name.split("+")]


def identifier(name: str) -> str:
    """A stored array's name in the characters that TensorFlow allows in a graph, and so in a SavedModel."""
    return name.replace("@", "_").replace("+", "_")


def initial_numbers(stored: Stored, slots: Sequence[Slot]) -> dict[str, float]:
    """What fills each stored array at the start."""
    values = {
        slot.name: np.full((1, _BLOCK), slot.initial, "float32")
        for slot in slots
        if slot.name in stored.names
    }
    return {name: array.flat[0].item() for name, array in encode((stored,), values, None).items()}


def decode(plan: Sequence[Stored], arrays: State, word: str = "int32") -> State:
    """The slots as float32. Arrays that are in no plan pass through. `word` is the type to do the work on bits in."""
    slots = dict(arrays)
    for stored in plan:
        array = slots.pop(stored.name)
        if stored.form == "pair":
            bits = ops._bits_of(ops.cast(array, "float32"), word)
            halves = (bits & _TOP_HALF, ops._shift(bits, 16))
            slots |= {
                name: ops._from_bits(half) for name, half in zip(stored.names, halves, strict=True)
            }
        elif stored.form == "bfloat16":
            slots[stored.names[0]] = from_half(array, word)
        else:
            slots[stored.names[0]] = _from_codes(stored, array, slots.pop(stored.range_name), word)
    return slots


def from_half(array: Array, word: str) -> Array:
    """The values of a bfloat16 slot that is stored alone."""
    return ops._from_bits(ops._shift(ops.cast(array, word), 16))


def encode(
    plan: Sequence[Stored], slots: State, key: Array, unchanged: State | None = None
) -> State:
    """The stored arrays for the slots given, rounded at random by `key`, or to the nearest without one."""
    arrays, noises = dict(slots), _Noises(key)
    word = "int32" if key is None else ops.dtype(key)
    for stored in plan:
        if not slots.keys() & stored.names:
            continue
        values = [
            ops.cast(arrays.pop(n) if n in slots else (unchanged or {})[n], "float32")
            for n in stored.names
        ]
        if stored.form in ("int8", "uint8"):
            bits = ops._bits_of(values[0], word)
            arrays[stored.name], arrays[stored.range_name] = _to_codes(
                stored, bits, noises.next(values[0])
            )
            continue
        top, *bottom = (_rounded_bits(value, noises.next(value), word) for value in values)
        if bottom:
            arrays[stored.name] = ops._from_bits((top & _TOP_HALF) | ops._shift(bottom[0], -16))
        else:
            arrays[stored.name] = ops.cast(ops._shift_right(top, 16), "int16")
    return arrays


def rounded_weight(weight: Array, dtype: str, key: Array) -> Array:
    """A float32 weight as float16 or bfloat16, rounded up or down so that its mean is right."""
    noise, bits = _Noises(key ^ 0x5BD1E995).next(weight), ops._bits_of(weight, ops.dtype(key))
    if dtype == "bfloat16":
        rounded = ops._from_bits((bits + noise) & _TOP_HALF)
    else:
        normal = ops._from_bits((bits + ops._shift(noise, -3)) & -(2**13))
        subnormal = ops.floor(weight * 2.0**24 + ops.cast(noise, "float32") * 2.0**-16) * 2.0**-24
        rounded = ops.where(ops.abs(weight) < 2.0**-14, subnormal, normal)
    return ops.cast(ops.where(ops.isfinite(weight), rounded, weight), dtype)


class _Noises:
    """16 random bits for each element at each call. One hash serves two calls."""

    def __init__(self, key: Array) -> None:
        self._key, self._spare = key, None

    def next(self, like: Array) -> Array:
        if self._key is None:
            return 2**15
        if self._spare is not None:
            noise, self._spare = self._spare, None
            return noise
        bits = ops._random_bits(like, self._key)
        self._key, self._spare = self._key + 1, ops._shift(bits, -16)
        return bits & 0xFFFF


def _rounded_bits(value: Array, noise: Array, word: str) -> Array:
    # An infinity beside another slot's bits would read as NaN.
    return ops._bits_of(ops.clip(value, -1e37, 1e37), word) + noise


def _block_size(shape: Sequence[int]) -> int:
    """The least divisor of a row's length that is not below `_BLOCK`, so that no block crosses rows."""
    length = math.prod(shape[1:])
    return next(size for size in range(min(_BLOCK, length), length + 1) if length % size == 0)


def _in_blocks(x: Array) -> Array:
    shape = ops.shape(x)
    size = _block_size(shape)
    return ops.reshape(x, (-1, math.prod(shape[1:]) // size, size))


def _highest(blocks: Array) -> Array:
    # XLA writes out whatever it reduces in runs of more than 32, so the halves are compared first.
    size = ops.shape(blocks)[-1]
    half = (size + 1) // 2
    return ops.max(ops.maximum(blocks[..., :half], blocks[..., size - half :]), -1, keepdims=True)


def _lowest(sizes: Array, is_normal: Array, highest: Array) -> Array:
    """The least of each block's normal sizes."""
    return ops.minimum(-_highest(-ops.where(is_normal, sizes, _LARGEST)), highest)


def _to_codes(stored: Stored, bits: Array, noise: Array) -> tuple[Array, Array]:
    """The codes and the ranges for float32s, which are given as their bits."""
    blocks = _in_blocks(bits)
    noise = ops.zeros_like(blocks) + noise if isinstance(noise, int) else _in_blocks(noise)
    sizes = blocks & 0x7FFFFFFF
    is_normal = (sizes >= _SMALLEST) & (
        sizes < _INFINITE
    )  # The rest is stored as 0, and does not widen the range.
    sizes = ops.minimum(sizes, _LARGEST)
    if stored.is_momentum:
        codes, ranges = _codes_with_knee(sizes, is_normal, noise)
    else:
        codes, ranges = _even_codes(
            sizes, is_normal, noise, levels=255 if stored.form == "uint8" else 127
        )
    codes = ops.where(is_normal, ops.maximum(codes, 0), 0)
    if stored.form == "int8":
        codes = ops.where(blocks < 0, -codes, codes)
    codes = ops.reshape(ops.cast(codes, stored.form), (-1, *ops.shape(bits)[1:]))
    return codes, ops.cast(ranges, "float32")[:, :, 0]


def _even_codes(sizes: Array, is_normal: Array, noise: Array, levels: int) -> tuple[Array, Array]:
    highest = _highest(ops.where(is_normal, sizes, 0))
    lowest = _lowest(sizes, is_normal, highest)
    # The exponent of the least gap between sizes that lets them span the block.
    gap = ops._bits_of(ops.cast(highest - lowest, "float32") * (1 / (levels - 3)), ops.dtype(sizes))
    shift = ops.maximum(ops._shift(gap, -23) - 126, 16)
    start = ops.maximum(ops._shift_right(lowest, shift) - 1, 0)
    return _rounded_down(sizes, noise, shift) - start, start * 32 + shift


def _codes_with_knee(sizes: Array, is_normal: Array, noise: Array) -> tuple[Array, Array]:
    """Here a level is a size without its last `_MOMENTUM_SHIFT` bits."""
    highest = _highest(ops.where(is_normal, sizes, 0))
    knee = ops.maximum(ops._shift_right(highest, _MOMENTUM_SHIFT) + 1 - 127, 0) + _KNEE
    lower_codes = _KNEE - 1
    in_reach = ops._shift_right(sizes, _MOMENTUM_SHIFT) >= knee - (lower_codes << _WIDEST_SPREAD)
    depth = knee - ops._shift_right(_lowest(sizes, is_normal & in_reach, highest), _MOMENTUM_SHIFT)
    spread = ops.zeros_like(knee)
    for tried in range(_WIDEST_SPREAD):
        is_too_narrow = depth + (2**tried - 1) > lower_codes << tried
        spread = spread + ops.cast(is_too_narrow, ops.dtype(knee))
    # Rounding is right on average only if no gap crosses a power of two, so the knee rises to a multiple of the gap.
    knee = -ops._shift(ops._shift_right(-knee, spread), spread)
    over_knee = sizes - ops._shift(knee, _MOMENTUM_SHIFT)
    shift = ops.where(over_knee < 0, spread, 0) + _MOMENTUM_SHIFT
    ranges = ops._shift(spread, _SPREAD_PLACE) + (knee - _KNEE) * 32 + _MOMENTUM_SHIFT
    return _KNEE + _rounded_down(over_knee, noise, shift), ranges


def _rounded_down(sizes: Array, noise: Array, shift: Array) -> Array:
    """Drops the last `shift` bits, after adding 16 bits of noise at the top of those."""
    return ops._shift_right(sizes + ops._shift(noise, shift - 16), shift)


def _from_codes(stored: Stored, array: Array, ranges: Array, word: str) -> Array:
    codes, ranges = _in_blocks(ops.cast(array, word)), ops.cast(ranges[:, :, None], word)
    levels = ops.abs(codes)
    if stored.form == "int8":  # Only a momentum has a spread, and one of 0 changes nothing here.
        under_knee = ops.maximum(_KNEE - levels, 0)
        levels = (
            levels + under_knee - ops._shift(under_knee, ops._shift_right(ranges, _SPREAD_PLACE))
        )
    start = ops._shift_right(ranges & (2**_SPREAD_PLACE - 1), 5)
    size = ops._from_bits(ops._shift(levels + start, ranges & 31))
    value = ops.where(codes > 0, size, ops.where(codes < 0, -size, 0.0))
    return ops.reshape(value, (-1, *ops.shape(array)[1:]))
