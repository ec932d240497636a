"""Writes the arithmetic of a loop, on several elements at once. Each of those is a lane.

No instruction is marked as fast or is fused with another. So each rounds, overflows and passes NaN
on as TensorFlow's op of the same name does.
"""

import math
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tfa_optreg.backends.tensorflow.native.writing import (
    Word,
    WordOrInt,
    computed,
    declare,
    for_each,
    on_stack,
    word,
    write,
)

LANES = 16

# LLVM's name and the bytes. A bfloat16 is only ever moved, so its bits serve.
TYPES = {
    "float64": ("double", 8),
    "float32": ("float", 4),
    "float16": ("half", 2),
    "bfloat16": ("i16", 2),
    "int64": ("i64", 8),
    "int32": ("i32", 4),
    "int16": ("i16", 2),
    "int8": ("i8", 1),
    "uint8": ("i8", 1),
    "bool": ("i1", 0),
}

# For floats, and for integers.
_INSTRUCTIONS = {
    "add": ("fadd", "add"),
    "subtract": ("fsub", "sub"),
    "multiply": ("fmul", "mul"),
    "divide": ("fdiv", None),
    "remainder": ("frem", None),
    "and": (None, "and"),
    "or": (None, "or"),
    "xor": (None, "xor"),
    "left_shift": (None, "shl"),
    "right_shift": (None, "ashr"),
}
_COMPARISONS = {
    "less": ("fcmp olt", "icmp slt"),
    "less_equal": ("fcmp ole", "icmp sle"),
    "equal": ("fcmp oeq", "icmp eq"),
    "not_equal": ("fcmp une", "icmp ne"),
}
_LLVM_FUNCTIONS = {"abs": "fabs", "round": "rint", "power": "pow"}

# The C library computes these, one lane after another.
LANE_BY_LANE = ("exp", "log", "tanh", "cos", "power", "remainder")


class Value(NamedTuple):
    text: str
    dtype: str
    lanes: int

    @property
    def type(self) -> str:
        return _type_of(self.dtype, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.text}"


def _type_of(dtype: str, lanes: int) -> str:
    name = TYPES[dtype][0]
    return name if lanes == 1 else f"<{lanes} x {name}>"


def bytes_of(dtype: str) -> int:
    return TYPES[dtype][1]


def _is_float(dtype: str) -> bool:
    return dtype.startswith("float")


def for_all(count: Word, body: Callable[[Word, int], None]) -> None:
    """Writes `body(index, lanes)` twice: for full lanes, and for the elements that are left."""
    in_full_lanes = count & -LANES
    with for_each(in_full_lanes, step=LANES) as index:
        body(index, LANES)
    with for_each(count, start=in_full_lanes) as index:
        body(index, 1)


# Making values


def constant(number: float, dtype: str) -> Value:
    if not _is_float(dtype):
        return Value(str(int(number)), dtype, 1)
    as_float64_bits = struct.pack(">d", number).hex()  # LLVM spells every float so.
    return Value(f"0x{as_float64_bits}", dtype, 1)


def neutral(operation: str, dtype: str) -> Value:
    """What a reduction starts from."""
    largest = math.inf if _is_float(dtype) else 2 ** (8 * bytes_of(dtype) - 1) - 1
    return constant({"add": 0, "minimum": largest, "maximum": -largest - 1}[operation], dtype)


def of_word(number: Word) -> Value:
    return Value(str(number), "int64", 1)


def counting_from(first: Word, lanes: int) -> Value:
    start = widened(converted(of_word(first), "int32"), lanes)
    if lanes == 1:
        return start
    offsets = Value(_int32_vector(range(lanes)), "int32", lanes)
    return operate("add", start, offsets)


def widened(x: Value, lanes: int) -> Value:
    """A single value in every lane."""
    if x.lanes == lanes:
        return x
    wide = _type_of(x.dtype, lanes)
    first = Value(computed(f"insertelement {wide} poison, {x}, i32 0"), x.dtype, lanes)
    return _picked(first, [0] * lanes)


def _picked(x: Value, lanes: Sequence[int]) -> Value:
    if len(lanes) == 1:
        return Value(computed(f"extractelement {x}, i32 {lanes[0]}"), x.dtype, 1)
    choice = Value(_int32_vector(lanes), "int32", len(lanes))
    return Value(computed(f"shufflevector {x}, {x}, {choice}"), x.dtype, len(lanes))


def _int32_vector(numbers: Sequence[int]) -> str:
    return "<" + ", ".join(f"i32 {number}" for number in numbers) + ">"


# Memory


class Memory(NamedTuple):
    """An array."""

    pointer: str
    dtype: str

    @classmethod
    def at(cls, address: Word, dtype: str) -> "Memory":
        return cls(address.pointer(), dtype)

    @classmethod
    def on_stack(cls, length: int, dtype: str) -> "Memory":
        return cls(on_stack(f"[{length} x {_type_of(dtype, 1)}]"), dtype)

    def load(self, index: WordOrInt, lanes: int = 1) -> Value:
        text = computed(f"load {_type_of(self.dtype, lanes)}, ptr {self._element(index)}, align 1")
        return Value(text, self.dtype, lanes)

    def store(self, index: WordOrInt, x: Value) -> None:
        write(f"store {x}, ptr {self._element(index)}, align 1")

    def combine(self, index: WordOrInt, operation: str, x: Value) -> None:
        """As `array[index] += x`, for any operation."""
        self.store(index, operate(operation, self.load(index, x.lanes), x))

    def shifted(self, start: Word) -> "Memory":
        """The array that begins at this index, which may be negative."""
        return Memory(self._element(start), self.dtype)

    def prefetch(self, index: Word) -> None:
        """Has the CPU start to bring an element into its cache. It may lie outside the array."""
        declare("llvm.prefetch", "declare void @llvm.prefetch.p0(ptr, i32, i32, i32)")
        write(f"call void @llvm.prefetch.p0(ptr {self._element(index)}, i32 0, i32 3, i32 1)")

    def _element(self, index: WordOrInt) -> str:
        one = _type_of(self.dtype, 1)
        return computed(f"getelementptr {one}, ptr {self.pointer}, i64 {word(index)}")


# Operations


def operate(operation: str, *operands: Value) -> Value:
    """An elementwise operation of `symbols.py`, on operands with equally many lanes."""
    x, y = operands[0], operands[-1]
    variant = 0 if _is_float(x.dtype) else 1
    if operation in _INSTRUCTIONS:
        return x._replace(text=computed(f"{_INSTRUCTIONS[operation][variant]} {x}, {y.text}"))
    if operation in _COMPARISONS:
        return Value(computed(f"{_COMPARISONS[operation][variant]} {x}, {y.text}"), "bool", x.lanes)
    if operation == "where":
        return y._replace(text=computed("select " + ", ".join(map(str, operands))))
    if operation == "maximum":
        return _second_if(operate("less", x, y), x, y)
    if operation == "minimum":
        return _second_if(operate("less", y, x), x, y)
    if operation == "negative":
        negation = f"fneg {x}" if _is_float(x.dtype) else f"sub {x.type} zeroinitializer, {x.text}"
        return x._replace(text=computed(negation))
    if operation == "abs" and not _is_float(x.dtype):
        return operate("maximum", x, operate("negative", x))
    return _call_llvm(_LLVM_FUNCTIONS.get(operation, operation), operands)


def _second_if(condition: Value, x: Value, y: Value) -> Value:
    """It is NaN if either is. A comparison with NaN is false, which already chooses a NaN in x."""
    chosen = operate("where", condition, y, x)
    if not _is_float(x.dtype):
        return chosen
    return operate("where", operate("not_equal", y, y), y, chosen)


def _call_llvm(function: str, operands: Sequence[Value]) -> Value:
    x = operands[0]
    vector = f"v{x.lanes}" if x.lanes > 1 else ""
    name = f"llvm.{function}.{vector}f{8 * bytes_of(x.dtype)}"
    declare(name, f"declare {x.type} @{name}({', '.join([x.type] * len(operands))})")
    return x._replace(text=computed(f"call {x.type} @{name}({', '.join(map(str, operands))})"))


def across_lanes(operation: str, x: Value) -> Value:
    while x.lanes > 1:
        half = x.lanes // 2
        x = operate(operation, _picked(x, range(half)), _picked(x, range(half, x.lanes)))
    return x


def reinterpreted(x: Value, dtype: str) -> Value:
    return Value(computed(f"bitcast {x} to {_type_of(dtype, x.lanes)}"), dtype, x.lanes)


def converted(x: Value, dtype: str) -> Value:
    target = _type_of(dtype, x.lanes)
    text = computed(f"{_conversion(x.dtype, dtype)} {x} to {target}")
    if _is_float(x.dtype) and not _is_float(dtype):
        # Out of range it is then some integer, as in TensorFlow, and not undefined.
        text = computed(f"freeze {target} {text}")
    return Value(text, dtype, x.lanes)


def _conversion(source: str, target: str) -> str:
    is_unsigned = source in ("uint8", "bool")
    growth = bytes_of(target) - bytes_of(source)
    if _is_float(source) and _is_float(target):
        return "fpext" if growth > 0 else "fptrunc"
    if _is_float(source):
        return "fptoui" if target == "uint8" else "fptosi"
    if _is_float(target):
        return "uitofp" if is_unsigned else "sitofp"
    if growth > 0:
        return "zext" if is_unsigned else "sext"
    return "trunc" if growth < 0 else "bitcast"
