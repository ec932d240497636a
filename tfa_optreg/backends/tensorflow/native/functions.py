"""The array library of symbols. `ops` finds its functions here, under NumPy's names.

A function that is missing, such as `tensordot`, is one that no loop can compute.
"""

import functools
import math
from collections.abc import Sequence
from typing import NoReturn

from tfa_optreg.backends.tensorflow.native import symbols
from tfa_optreg.backends.tensorflow.native.symbols import (
    FLOATS,
    SCALAR,
    Argument,
    Inexpressible,
    Node,
    Symbol,
    apply,
    constant,
    derived,
)
from tfa_optreg.backends.tensorflow.native.symbols import where as where

int32 = "int32"
float32 = "float32"


def __getattr__(name: str) -> NoReturn:
    if name.startswith("__"):
        raise AttributeError(name)
    raise Inexpressible(f"it uses {name}")


# Elementwise

abs = functools.partial(apply, "abs")
sqrt = functools.partial(apply, "sqrt")
exp = functools.partial(apply, "exp")
log = functools.partial(apply, "log")
tanh = functools.partial(apply, "tanh")
cos = functools.partial(apply, "cos")
floor = functools.partial(apply, "floor")
round = functools.partial(apply, "round")
maximum = functools.partial(apply, "maximum")
minimum = functools.partial(apply, "minimum")
equal = functools.partial(apply, "equal")


def square(x: Symbol) -> Symbol:
    return x * x


def sign(x: Symbol) -> Symbol:
    """NaN stays NaN."""
    return where(x > 0, 1, where(x < 0, -1, x * x))


def isfinite(x: Symbol) -> Symbol:
    return abs(x) < math.inf


def left_shift(x: Symbol, by: Argument) -> Symbol:
    return apply("left_shift", x, _within_width(by, x.dtype))


def right_shift(x: Symbol, by: Argument) -> Symbol:
    return apply("right_shift", x, _within_width(by, x.dtype))


def _within_width(by: Argument, dtype: str) -> Symbol:
    """TensorFlow limits a shift so. In LLVM a wider one would be undefined."""
    widest = constant(63 if dtype == "int64" else 31, dtype)
    return maximum(minimum(by, widest), 0)


# Types and shapes


def asarray(x: Argument, dtype: str) -> Symbol:
    if not isinstance(x, Symbol):
        return constant(x, dtype)
    if x.dtype == dtype:
        return x
    if dtype == "bool":
        return x != 0
    has_16_bits = not {x.dtype, dtype}.isdisjoint({"float16", "bfloat16"})
    if has_16_bits and float32 not in (x.dtype, dtype):
        return asarray(asarray(x, float32), dtype)
    if x.dtype == "bfloat16":
        return left_shift(asarray(x.view("int16"), int32), 16).view(float32)
    if dtype == "bfloat16":
        return _nearest_bfloat16(x)
    return derived("cast", [x], dtype)


def _nearest_bfloat16(x: Symbol) -> Symbol:
    """Halves go to the even neighbour."""
    bits = x.view(int32)
    is_odd = right_shift(bits, 16) & 1
    rounded = right_shift(bits + 0x7FFF + is_odd, 16)
    quiet_nan = 0x7FC0
    return asarray(where(equal(x, x), rounded, quiet_nan), "int16").view("bfloat16")


def reshape(x: Symbol, shape: Sequence[int]) -> Symbol:
    length = x.node.span.length
    known = math.prod(size for size in shape if size != -1)
    sizes = tuple(length // known if size == -1 else size for size in shape)
    if math.prod(sizes) != length:
        raise Inexpressible(f"it reshapes {x.shape} to {shape}")
    return Symbol(x.node, sizes)


def zeros_like(x: Symbol) -> Symbol:
    return constant(0, x.dtype, like=x)


def ones_like(x: Symbol) -> Symbol:
    return constant(1, x.dtype, like=x)


def flat_indices(like: Symbol) -> Symbol:
    """0, 1, 2, ... as int32, shaped as `like`."""
    return Symbol(Node("index", (), int32, like.node.span), like.sizes)


def size(x: Symbol) -> Symbol:
    """It is a symbol too, so that one loop serves every size."""
    return Symbol(Node("size", (flat_indices(x).node,), "int64", SCALAR), ())


# Reductions


def sum(x: Symbol, axis: Sequence[int], keepdims: bool) -> Symbol:
    """Floats are added as float64, since a long run of float32 additions would drift."""
    wide = asarray(x, "float64") if x.dtype in FLOATS else x
    return asarray(_reduced("add", wide, axis, keepdims), x.dtype)


def mean(x: Symbol, axis: Sequence[int], keepdims: bool) -> Symbol:
    total = sum(x, axis, keepdims)
    count = asarray(size(x), "float64") / asarray(size(total), "float64")
    return total / asarray(count, x.dtype)


def max(x: Symbol, axis: Sequence[int], keepdims: bool) -> Symbol:
    return _reduced("maximum", x, axis, keepdims)


def min(x: Symbol, axis: Sequence[int], keepdims: bool) -> Symbol:
    return _reduced("minimum", x, axis, keepdims)


def _reduced(operation: str, x: Symbol, axes: Sequence[int], keepdims: bool) -> Symbol:
    if x.dtype not in FLOATS + symbols.INTEGERS:
        raise Inexpressible(f"it reduces {x.dtype}")
    rank = len(x.sizes)
    with_ones = tuple(1 if axis in axes else x.sizes[axis] for axis in range(rank))
    without = tuple(x.sizes[axis] for axis in range(rank) if axis not in axes)
    kept_strides = {axis: stride for axis, stride in x.strides().items() if axis + rank not in axes}
    span = symbols.span_with(with_ones, [kept_strides])
    node = x.node
    if span != node.span:  # Otherwise the axes all have size 1.
        node = Node("reduce_" + operation, (node,), x.dtype, span)
    return Symbol(node, with_ones if keepdims else without)
