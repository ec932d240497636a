"""Slots in fewer bits, and weights that are rounded at random. A rule sees neither.

A stored array's name says how to read it, and zeros always read as zeros:

    "v+m"         two bfloat16 slots in the halves of one float32, so that a compiled step writes both in one loop
    "m@bfloat16"  one bfloat16 slot, as the bits of an int16
    "m@int8"      a sign and 127 sizes, with "m@range"
    "v@uint8"     255 sizes, with "v@range"

A size is the top bits of a float32, counted from the least in its block. So neighbouring sizes differ by a share of
their value, and a block that gets one huge value becomes coarser but loses nothing. A range packs where a block's
sizes start and how many bits they drop.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tfa_optreg import ops
from tfa_optreg.ops import Array
from tfa_optreg.rules.base import Slot, State

SMALLEST_VARIABLE = 1024  # Smaller ones would save little, and are often norms and biases, which are delicate.
_SHORTEST_ROW = 8  # Below this, a range for each row would cost what 8 bits save.
_BLOCK = 64

_TOP_HALF = -(2**16)
_LARGEST = 0x7D000000  # The bits of 1e37, which can be rounded up without overflow.
_SMALLEST, _INFINITE = 0x00800000, 0x7F800000
_MOMENTUM_SHIFT = 20  # Leaves 8 sizes between powers of two, and a range of 2^15.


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


def plan(slots: Sequence[Slot], shape: tuple[int, ...], state_dtype: str | None) -> tuple[Stored, ...]:
    """How to store those of a variable's slots that can do with fewer bits."""
    if state_dtype in (None, "float32") or math.prod(shape) < SMALLEST_VARIABLE:
        return ()
    # A slot with a shape of its own is a preconditioner or the like, even where that shape is the weight's.
    whole = [s for s in slots if s.shape is None and s.shape_for(shape) == shape and s.initial != "weight"]
    has_blocks = state_dtype == "int8" and math.prod(shape[1:]) >= _SHORTEST_ROW
    in_8 = [slot for slot in whole if has_blocks and slot.precision == "int8"]
    # A square goes in the top half, so that the float32 is seldom subnormal.
    in_16 = sorted((s for s in whole if s not in in_8 and s.precision != "float32"), key=lambda s: s.kind == "momentum")
    pairs = [tuple(slot.name for slot in in_16[start : start + 2]) for start in range(0, len(in_16), 2)]
    return (
        *(Stored("uint8" if s.kind == "square" else "int8", (s.name,), s.kind == "momentum") for s in in_8),
        *(Stored("pair" if len(names) == 2 else "bfloat16", names) for names in pairs),
    )


def plan_of(names: Iterable[str]) -> tuple[Stored, ...]:
    """Enough of a plan to read arrays with these names."""
    found = [(name, *name.rpartition("@")[::2]) for name in names]
    return (
        *(Stored("pair", tuple(name.split("+"))) for name, _, _ in found if name.count("+") == 1),
        *(Stored(form, (slot,)) for _, slot, form in found if slot and form in ("bfloat16", "int8", "uint8")),
    )


def initial_numbers(stored: Stored, slots: Sequence[Slot]) -> dict[str, float]:
    """What fills each stored array at the start."""
    values = {slot.name: np.full((1, _BLOCK), slot.initial, "float32") for slot in slots if slot.name in stored.names}
    return {name: array.flat[0].item() for name, array in encode((stored,), values, None).items()}


def decode(plan: Sequence[Stored], arrays: State) -> State:
    """The slots as float32. Arrays that are in no plan pass through."""
    slots = dict(arrays)
    for stored in plan:
        array = slots.pop(stored.name)
        if stored.form == "pair":
            bits = ops._view(array, "int32")
            halves = (bits & _TOP_HALF, ops._shift(bits, 16))
            slots |= {name: ops._view(half, "float32") for name, half in zip(stored.names, halves, strict=True)}
        elif stored.form == "bfloat16":
            slots[stored.names[0]] = ops._view(ops._shift(ops.cast(array, "int32"), 16), "float32")
        else:
            slots[stored.names[0]] = _from_codes(array, slots.pop(stored.range_name))
    return slots


def encode(plan: Sequence[Stored], slots: State, key: Array, unchanged: State | None = None) -> State:
    """The stored arrays for the slots given, rounded at random by `key`, or to the nearest without one."""
    arrays, noises = dict(slots), _Noises(key)
    for stored in plan:
        if not slots.keys() & stored.names:
            continue
        values = [ops.cast(arrays.pop(n) if n in slots else (unchanged or {})[n], "float32") for n in stored.names]
        if stored.form in ("int8", "uint8"):
            arrays[stored.name], arrays[stored.range_name] = _to_codes(stored, values[0], noises.next(values[0]))
            continue
        top, *bottom = (_rounded_bits(value, noises.next(value)) for value in values)
        if bottom:
            arrays[stored.name] = ops._view((top & _TOP_HALF) | ops._shift(bottom[0], -16), "float32")
        else:
            arrays[stored.name] = ops.cast(ops._shift_right(top, 16), "int16")
    return arrays


def rounded_weight(weight: Array, dtype: str, key: Array) -> Array:
    """A float32 weight as float16 or bfloat16, rounded up or down so that its mean is right."""
    noise, bits = _Noises(key ^ 0x5BD1E995).next(weight), ops._view(weight, "int32")
    if dtype == "bfloat16":
        rounded = ops._view((bits + noise) & _TOP_HALF, "float32")
    else:
        normal = ops._view((bits + ops._shift(noise, -3)) & -(2**13), "float32")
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


def _rounded_bits(value: Array, noise: Array) -> Array:
    # An infinity beside another slot's bits would read as NaN.
    return ops._view(ops.clip(value, -1e37, 1e37), "int32") + noise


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


def _to_codes(stored: Stored, value: Array, noise: Array) -> tuple[Array, Array]:
    levels, bits = 255 if stored.form == "uint8" else 127, _in_blocks(ops._view(value, "int32"))
    size = bits & 0x7FFFFFFF
    counts = (size >= _SMALLEST) & (size < _INFINITE)  # The rest is stored as 0, and does not widen the range.
    size = ops.minimum(size, _LARGEST)
    highest = _highest(ops.where(counts, size, 0))
    if stored.is_momentum:
        shift = ops.zeros_like(highest) + _MOMENTUM_SHIFT
        start = ops.maximum(ops._shift_right(highest, shift) + 1 - levels, 0)
    else:
        lowest = ops.minimum(-_highest(-ops.where(counts, size, _LARGEST)), highest)
        # The exponent of the least gap between sizes that lets them span the block.
        gap = ops._view(ops.cast(highest - lowest, "float32") * (1 / (levels - 3)), "int32")
        shift = ops.maximum(ops._shift(gap, -23) - 126, 16)
        start = ops.maximum(ops._shift_right(lowest, shift) - 1, 0)
    noise = ops._shift(ops.zeros_like(shift) + noise if isinstance(noise, int) else _in_blocks(noise), shift - 16)
    codes = ops.where(counts, ops.maximum(ops._shift_right(size + noise, shift) - start, 0), 0)
    codes = codes if stored.form == "uint8" else ops.where(bits < 0, -codes, codes)
    ranges = ops.cast(start * 32 + shift, "float32")
    return ops.reshape(ops.cast(codes, stored.form), (-1, *ops.shape(value)[1:])), ranges[:, :, 0]


def _from_codes(array: Array, ranges: Array) -> Array:
    codes, ranges = _in_blocks(ops.cast(array, "int32")), ops.cast(ranges, "int32")[:, :, None]
    size = ops._view(ops._shift(ops.abs(codes) + ops._shift(ranges, -5), ranges & 31), "float32")
    value = ops.where(codes > 0, size, ops.where(codes < 0, -size, 0.0))
    return ops.reshape(value, (-1, *ops.shape(array)[1:]))
