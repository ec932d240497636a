"""Which slots are packed into fewer bits, and what the arrays that hold them are called.

An array's name says how to read it, and zeros always read as zeros:

    "v+m"         two bfloat16 slots in the halves of one float32, so that a compiled step writes
                  both in one loop
    "m@bfloat16"  one bfloat16 slot, as the bits of an int16
    "m@int8"      a sign and 127 levels, with "m@range"
    "v@uint8"     255 levels, with "v@range"
"""

import math
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple, cast

from tfa_optreg.rules.base import Slot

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
