"""`Symbol`: an array without values, which records what is computed from it.

A loop counts through a variable's elements in the order in which they lie in memory. A symbol can
be computed in that loop only if its own elements follow that order too. Its `Span` says how.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from types import EllipsisType
from typing import NamedTuple, NoReturn, TypeAlias

import numpy as np
import tensorflow as tf

from tfa_optreg.ops.libraries import Shape

# Stands for a lazy step's number of rows. It is a prime, so it shows in any size that includes it.
UNKNOWN_ROWS = 2**31 - 1

FLOATS = ("float32", "float64")
INTEGERS = ("int32", "int64")

Sizes: TypeAlias = tuple[int, ...]
Number: TypeAlias = bool | int | float | np.generic
Argument: TypeAlias = "Symbol | Number"


class Inexpressible(Exception):
    """The task does something that no loop can, so another engine must run it."""


class Span(NamedTuple):
    """An array has `length` elements, and each belongs to `stride` successive ones of the variable.

    For a (3, 4) variable, the weight has Span(12, 1), its rows' sums have Span(3, 4), and its
    columns' sums have Span(4, 1).
    """

    length: int
    stride: int


SCALAR = Span(1, 1)


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """One operation. `detail` is a constant's value or an input's index."""

    operation: str
    operands: tuple["Node", ...]
    dtype: str
    span: Span
    detail: float = 0


def _binary(operation: str) -> Callable[["Symbol", Argument], "Symbol"]:
    return lambda x, y: apply(operation, x, y)


def _reflected(operation: str) -> Callable[["Symbol", Argument], "Symbol"]:
    return lambda y, x: apply(operation, x, y)


class Symbol:
    """A node, seen with a shape. Reshaping gives another symbol of the same node."""

    array_library = (
        "tfa_optreg.backends.tensorflow.native.functions"  # For `arrays.libraries.library_of`.
    )
    __array_ufunc__ = None  # So that NumPy's numbers leave `number * symbol` to the symbol.

    def __init__(self, node: Node, sizes: Sizes) -> None:
        self.node = node
        self.sizes = sizes

    @property
    def dtype(self) -> str:
        return self.node.dtype

    @property
    def shape(self) -> Shape:
        return tuple(None if size % UNKNOWN_ROWS == 0 else size for size in self.sizes)

    # A rule that asks what it was given must take the same branch as it does for a tensor.

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return tf.Tensor  # `isinstance` accepts this as well as the true class.

    def __getattr__(self, name: str) -> NoReturn:
        if hasattr(tf.Tensor, name) or name in ("device", "graph", "op"):
            raise Inexpressible(f"it uses a tensor's {name}")
        raise AttributeError(name)

    def strides(self) -> dict[int, int]:
        """The `strides_of` this symbol."""
        return strides_of(self.sizes, self.node.span.stride)

    __add__, __radd__ = _binary("add"), _reflected("add")
    __sub__, __rsub__ = _binary("subtract"), _reflected("subtract")
    __mul__, __rmul__ = _binary("multiply"), _reflected("multiply")
    __truediv__, __rtruediv__ = _binary("divide"), _reflected("divide")
    __and__, __rand__ = _binary("and"), _reflected("and")
    __or__, __ror__ = _binary("or"), _reflected("or")
    __xor__, __rxor__ = _binary("xor"), _reflected("xor")
    __lt__, __gt__ = _binary("less"), _reflected("less")
    __le__, __ge__ = _binary("less_equal"), _reflected("less_equal")
    __eq__, __ne__ = _binary("equal"), _binary("not_equal")  # type: ignore[assignment]
    __rpow__ = _reflected("power")

    def __pow__(self, exponent: Argument) -> "Symbol":
        is_square = not isinstance(exponent, Symbol) and exponent == 2
        return self * self if is_square else apply("power", self, exponent)

    def __mod__(self, divisor: Argument) -> "Symbol":
        """It has the divisor's sign, as in Python."""
        remainder = apply("remainder", self, divisor)
        is_negative = _as_symbol(divisor, self.dtype) < 0
        has_other_sign = (remainder != 0) & ((remainder < 0) ^ is_negative)
        return where(has_other_sign, remainder + divisor, remainder)

    def __floordiv__(self, divisor: Argument) -> "Symbol":
        return apply("floor", self / divisor)

    def __neg__(self) -> "Symbol":
        return apply("negative", self)

    def __abs__(self) -> "Symbol":
        return apply("abs", self)

    def __invert__(self) -> "Symbol":
        return self ^ (True if self.dtype == "bool" else -1)

    def __bool__(self) -> NoReturn:
        raise Inexpressible("it branches on an array")

    def __iter__(self) -> NoReturn:
        raise Inexpressible("it iterates over an array")

    def __getitem__(self, index: tuple[slice | int | EllipsisType | None, ...]) -> "Symbol":
        """Only adds axes of size 1 or takes them away."""
        without_memory = np.broadcast_to(False, self.sizes)
        parts = index if isinstance(index, tuple) else (index,)
        keeps_order = all(map(_is_plain_index, parts))
        if not keeps_order or without_memory[index].size != without_memory.size:
            raise Inexpressible("it takes a part of an array")
        return Symbol(self.node, without_memory[index].shape)

    def view(self, dtype: str) -> "Symbol":
        """The same bits in another type."""
        return derived("bitcast", [self], dtype)


def _is_plain_index(part: object) -> bool:
    if isinstance(part, slice):
        return part == slice(None)
    return part is None or isinstance(part, int | EllipsisType)


_NUMBERS = FLOATS + INTEGERS
_COMPARISONS = ("less", "less_equal", "equal", "not_equal")

# The types that each elementwise operation takes. Integers are not divided, which could trap.
_TYPES_FOR = {
    **dict.fromkeys(("add", "subtract", "multiply", "negative", "abs"), _NUMBERS),
    **dict.fromkeys(("maximum", "minimum", *_COMPARISONS), _NUMBERS),
    **dict.fromkeys(("divide", "remainder", "power", "sqrt", "floor", "round"), FLOATS),
    **dict.fromkeys(("exp", "log", "tanh", "cos"), FLOATS),
    **dict.fromkeys(("and", "or", "xor"), (*INTEGERS, "bool")),
    **dict.fromkeys(("left_shift", "right_shift"), INTEGERS),
}


def apply(operation: str, *arguments: Argument) -> Symbol:
    """An elementwise operation on arguments of one type."""
    symbols = _in_one_type(arguments)
    dtype = symbols[0].dtype
    if dtype not in _TYPES_FOR[operation]:
        raise Inexpressible(f"it uses {operation} on {dtype}")
    return derived(operation, symbols, "bool" if operation in _COMPARISONS else dtype)


def where(condition: Argument, x: Argument, y: Argument) -> Symbol:
    flags = _as_symbol(condition, "bool")
    choices = _in_one_type([x, y])
    return derived("where", [flags, *choices], choices[0].dtype)


def constant(number: Number, dtype: str, like: Symbol | None = None) -> Symbol:
    """A scalar, or an array shaped as `like`."""
    if dtype == "bfloat16":
        raise Inexpressible("it has a constant in bfloat16, of which a loop knows only the bits")
    value = np.asarray(number).astype(dtype, casting="same_kind").item()
    if dtype not in FLOATS and value != number:
        raise Inexpressible(f"{number} does not fit in {dtype}")
    if like is None:
        return Symbol(Node("constant", (), dtype, SCALAR, value), ())
    return Symbol(Node("constant", (), dtype, like.node.span, value), like.sizes)


def _in_one_type(arguments: Sequence[Argument]) -> list[Symbol]:
    """A number takes the type of the array beside it. Without one it gets TensorFlow's default."""
    default = "int32" if isinstance(arguments[0], int) else "float32"
    dtype = next((each.dtype for each in arguments if isinstance(each, Symbol)), default)
    return [_as_symbol(argument, dtype) for argument in arguments]


def _as_symbol(argument: Argument, dtype: str) -> Symbol:
    if isinstance(argument, Number):
        return constant(argument, dtype)
    if not isinstance(argument, Symbol):
        raise Inexpressible("it uses an array that it was not given")
    if argument.dtype != dtype:
        raise Inexpressible(f"it mixes {dtype} and {argument.dtype}")
    return argument


def derived(operation: str, operands: Sequence[Symbol], dtype: str) -> Symbol:
    """The result of an elementwise operation, for which the operands broadcast."""
    sizes = np.broadcast_shapes(*(operand.sizes for operand in operands))
    span = span_with(sizes, [operand.strides() for operand in operands])
    nodes = tuple(operand.node for operand in operands)
    return Symbol(Node(operation, nodes, dtype, span), sizes)


def strides_of(sizes: Sizes, last_stride: int) -> dict[int, int]:
    """How many of the variable's elements a step along each axis passes.

    Axes count backwards from -1, as broadcasting aligns them. Those of size 1 are left out.
    """
    strides = {}
    stride = last_stride
    for axis in range(-1, -len(sizes) - 1, -1):
        if sizes[axis] > 1:
            strides[axis] = stride
        stride *= sizes[axis]
    return strides


def span_with(sizes: Sizes, required: Sequence[dict[int, int]]) -> Span:
    """The span of an array whose axes must have each of these sets of strides."""
    last_stride = min((min(strides.values()) for strides in required if strides), default=1)
    own = strides_of(sizes, last_stride)
    if not all(strides.items() <= own.items() for strides in required):
        raise Inexpressible("it combines elements out of their order in memory")
    return Span(math.prod(sizes), last_stride)
