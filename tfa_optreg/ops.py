"""The array functions that rules use.

Each one runs on the library that its arguments come from: TensorFlow, JAX, PyTorch or NumPy.
Arithmetic, comparisons and `@` need no function.
"""

import functools
import math
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any
Axis: TypeAlias = int | Sequence[int] | None

_LIBRARY_OF_PACKAGE = {"tensorflow": "tensorflow", "torch": "torch", "jax": "jax.numpy", "jaxlib": "jax.numpy"}


def _library(*values: Array) -> Any:
    for value in values:
        library = _library_of(value[0].__class__ if isinstance(value, list) else value.__class__)
        if library is not None:
            return library
    return np


@functools.cache
def _library_of(kind: Any) -> Any:
    names = (_LIBRARY_OF_PACKAGE.get(cls.__module__.partition(".")[0]) for cls in kind.__mro__)
    return next(map(import_module, filter(None, names)), None)


def _is_traced(x: Array) -> bool:
    return _library(x).__name__ == "jax.numpy" and isinstance(x, import_module("jax.core").Tracer)


def _call(name: str, *arguments: Any, **other_names: str) -> Any:
    """Calls NumPy's function `name`, or what the arguments' library calls it."""
    function = _library(*arguments)
    for part in other_names.get(function.__name__, name).split("."):
        function = getattr(function, part)
    return function(*arguments)


def _alike(x: Array, y: Array) -> tuple[Array, Array]:
    """Gives a Python number the type of the array beside it."""
    if isinstance(x, int | float) == isinstance(y, int | float):
        return x, y
    array, number = (y, x) if isinstance(x, int | float) else (x, y)
    library = _library(array)
    if library.__name__ == "torch":
        number = array.new_full((), number)
    elif library.__name__ == "tensorflow":
        number = library.constant(number, array.dtype)
    return (number, y) if array is y else (x, number)


def dtype(x: Array) -> str:
    """The name of an array's or variable's type, such as "float32"."""
    return str(getattr(x.dtype, "name", x.dtype)).removeprefix("torch.").removesuffix("_ref")


def shape(x: Array) -> tuple[Any, ...]:
    """An array's or variable's sizes as integers. In a lazy update the number of rows is None."""
    return tuple(x.shape.as_list() if hasattr(x.shape, "as_list") else x.shape)


def cast(x: Array, to: str) -> Array:
    """`x` in the type named `to`."""
    library = _library(x)
    if library.__name__ == "tensorflow":
        return library.cast(x, to)
    return x.to(getattr(library, to)) if library.__name__ == "torch" else library.asarray(x, to)


def abs(x: Array) -> Array:
    return _call("abs", x)


def sign(x: Array) -> Array:
    return _call("sign", x)


def sqrt(x: Array) -> Array:
    return _call("sqrt", x)


def square(x: Array) -> Array:
    return _call("square", x)


def exp(x: Array) -> Array:
    return _call("exp", x)


def log(x: Array) -> Array:
    return _call("log", x, tensorflow="math.log")


def tanh(x: Array) -> Array:
    return _call("tanh", x)


def cos(x: Array) -> Array:
    return _call("cos", x)


def floor(x: Array) -> Array:
    return _call("floor", x)


def zeros_like(x: Array) -> Array:
    return _call("zeros_like", x)


def maximum(x: Array, y: Array) -> Array:
    return _call("maximum", *_alike(x, y))


def minimum(x: Array, y: Array) -> Array:
    return _call("minimum", *_alike(x, y))


def clip(x: Array, low: Array, high: Array) -> Array:
    return minimum(maximum(x, low), high)


def where(condition: Array, x: Array, y: Array) -> Array:
    return _call("where", condition, *_alike(x, y))


def equal(x: Array, y: Array) -> Array:
    """Use this for `==`, which compares identities in a TensorFlow 1 graph."""
    return _call("equal", *_alike(x, y), torch="eq")


def round(x: Array) -> Array:
    """To the nearest whole number, and halves to the even one."""
    return _call("round", x)


def isfinite(x: Array) -> Array:
    return _call("isfinite", x, tensorflow="math.is_finite")


def ones_like(x: Array) -> Array:
    return _call("ones_like", x)


def eye(size: int, like: Array) -> Array:
    """An identity matrix of the library, type and device of `like`."""
    library = _library(like)
    return library.eye(size, dtype=like.dtype, **({"device": like.device} if library.__name__ == "torch" else {}))


def _axes(x: Array, axis: Axis) -> tuple[int, ...]:
    rank = len(x.shape)
    return tuple(range(rank)) if axis is None else tuple(a % rank for a in ((axis,) if isinstance(axis, int) else axis))


def _reduce(name: str, x: Array, axis: Axis, keepdims: bool) -> Array:
    library, axes = _library(x), _axes(x, axis)
    if not axes:
        return x
    if library.__name__ == "torch":
        return getattr(library, {"max": "amax", "min": "amin"}.get(name, name))(x, dim=axes, keepdim=keepdims)
    return getattr(library, f"reduce_{name}" if library.__name__ == "tensorflow" else name)(
        x, axis=axes, keepdims=keepdims
    )


def _real_rows(x: Array) -> Array:
    """Under XLA a lazy step pads its rows, and notes on its graph which are real. See `step.sparse`."""
    graph = getattr(x, "graph", None)
    while graph is not None and not hasattr(graph, "tfa_optreg_real_rows"):
        graph = getattr(graph, "outer_graph", None)
    return None if graph is None else graph.tfa_optreg_real_rows


def _without_padding(x: Array, axis: Axis, neutral: float) -> Array:
    if 0 not in _axes(x, axis) or shape(x)[0] is not None or (real := _real_rows(x)) is None:
        return x
    tf = _library(x)
    real = tf.repeat(real, tf.shape(x)[0] // tf.size(real))  # Rows may have been flattened with further axes.
    return where(reshape(real, (-1, *[1] * (len(x.shape) - 1))), x, neutral)


def sum(x: Array, axis: Axis = None, keepdims: bool = False) -> Array:
    """The sum along one axis, several, or all."""
    return _reduce("sum", _without_padding(x, axis, 0.0), axis, keepdims)


def mean(x: Array, axis: Axis = None, keepdims: bool = False) -> Array:
    average = _reduce("mean", _without_padding(x, axis, 0.0), axis, keepdims)
    if 0 in shape(x):  # A lazy step without rows.
        return zeros_like(average)
    if None not in [shape(x)[a] for a in _axes(x, axis)]:
        return average
    if (real := _real_rows(x)) is None:
        return where(_library(x).size(x) > 0, average, 0.0)
    return average / maximum(_reduce("mean", cast(real, dtype(x)), None, False), 1e-30)


def max(x: Array, axis: Axis = None, keepdims: bool = False) -> Array:
    return _reduce("max", _without_padding(x, axis, -math.inf), axis, keepdims)


def min(x: Array, axis: Axis = None, keepdims: bool = False) -> Array:
    return _reduce("min", _without_padding(x, axis, math.inf), axis, keepdims)


def norm(x: Array, axis: Axis = None, keepdims: bool = False) -> Array:
    """The Euclidean norm."""
    return sqrt(sum(square(x), axis, keepdims))


def random_uniform(like: Array, seed: Array) -> Array:
    """Numbers in (0, 1), shaped and typed as `like`. Pass a rule's `tfa.Seed` field, plus 1, 2, ... for more draws."""
    return (cast(_shift(_random_bits(like, seed), -9), dtype(like)) + 0.5) * 2.0**-23


def random_normal(like: Array, seed: Array) -> Array:
    """Numbers with mean 0 and variance 1. See `random_uniform`."""
    radius = sqrt(-2 * log(random_uniform(like, seed)))
    return radius * cos(2 * math.pi * random_uniform(like, _mixed(_as_key(like, seed))))


def _as_key(like: Array, seed: Array) -> Array:
    if not isinstance(seed, int):
        return seed
    library = _library(like)
    return (library.constant if library.__name__ == "tensorflow" else library.asarray)(seed, dtype=library.int32)


# The functions on bits work on 32 of them. An int64 may hold those, and its upper half then counts for nothing.


def _shift(x: Array, by: Array) -> Array:
    """Shifts 32 bits to the left, or to the right by a negative number, filling with zeros."""
    if isinstance(by, int) and by < 0:
        return _shift_right(x, -by) & ((1 << (32 + by)) - 1)
    # By name, because on PyTorch's DTensor `<<` and `>>` return their input.
    return _call("left_shift", x, by, tensorflow="bitwise.left_shift", torch="bitwise_left_shift")


def _shift_right(x: Array, by: Array) -> Array:
    """Fills with the sign bit."""
    return _call("right_shift", x, by, tensorflow="bitwise.right_shift", torch="bitwise_right_shift")


def _bits_of(x: Array, word: str = "int32") -> Array:
    """A float32's bits, in the integer type `word`."""
    return cast(_view(x, "int32"), word)


def _from_bits(bits: Array) -> Array:
    return _view(cast(bits, "int32"), "float32")


def _view(x: Array, to: str) -> Array:
    """The same bits as another type of the same size."""
    library = _library(x)
    if library.__name__ == "tensorflow":
        return library.bitcast(x, to)
    return x.view(getattr(library, to))


def _mixed(x: Array) -> Array:
    """A hash of 32 bits, in which every bit depends on every other."""
    with np.errstate(over="ignore"):
        x = (x ^ _shift(x, -16)) * 0x21F0AAAD
        x = (x ^ _shift(x, -15)) * 0x735A2D97
        return x ^ _shift(x, -15)


def _random_bits(like: Array, seed: Array) -> Array:
    """32 bits for each element, which depend only on its position and the seed."""
    library, sizes = _library(like), shape(like)
    device = {"device": like.device} if library.__name__ == "torch" else {}
    count = library.range if library.__name__ == "tensorflow" else library.arange
    # Axis by axis, because TensorFlow would keep one range over all elements as a constant of the weight's size.
    places, stride = _mixed(_as_key(like, seed)), 0x2C9277B5
    terms: list[Array] = []
    with np.errstate(over="ignore"):
        for axis in reversed(range(len(sizes))):
            size = library.shape(like, places.dtype)[axis] if sizes[axis] is None else sizes[axis]
            terms.append(reshape(count(size, dtype=places.dtype, **device) * stride, (-1, *[1] * len(terms))))
            stride = (stride * size + 2**31) % 2**32 - 2**31 if isinstance(size, int) else stride * size
        for term in reversed(terms):
            places = places + term
        return _mixed(places)


def cond(condition: Array, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """Runs only one of two functions; `where` computes both sides."""
    library = _library(condition)
    if library.__name__ == "tensorflow":
        return library.cond(condition, if_true, if_false)
    # Outside a trace, JAX's own would compile both functions anew on every call.
    if _is_traced(condition):
        return import_module("jax.lax").cond(condition, if_true, if_false)
    return if_true() if condition else if_false()


def reshape(x: Array, shape: Sequence[int]) -> Array:
    return _call("reshape", x, tuple(shape))


def transpose(x: Array, axes: Sequence[int] = (1, 0)) -> Array:
    return _call("transpose", x, tuple(axes), torch="permute")


def tensordot(x: Array, y: Array, x_axes: Sequence[int], y_axes: Sequence[int]) -> Array:
    """A product over the given axes, in full precision also where a GPU or TPU would round its operands."""
    library, axes = _library(x), [list(x_axes), list(y_axes)]
    if library.__name__ == "jax.numpy":
        return library.tensordot(x, y, axes, precision="highest")
    if not _rounds_products(library, x):
        return library.tensordot(x, y, axes)
    x_high, y_high = _leading_bits(x), _leading_bits(y)
    parts = ((x_high, y_high), (x_high, y - y_high), (x - x_high, y))
    high, *lower = (library.tensordot(left, right, axes) for left, right in parts)
    return high + (lower[0] + lower[1])


def _leading_bits(x: Array) -> Array:
    """A bfloat16 near `x`, as float32. By a mask, because XLA on a GPU removes a cast to bfloat16 and back."""
    # The mask cuts towards zero, so about half of what it may cut is added first.
    return _from_bits(_bits_of(x * (1 + 0.7 * 2**-8)) & -(2**16))


def _rounds_products(library: Any, x: Array) -> bool:
    if dtype(x) != "float32" or library.__name__ == "numpy":
        return False
    if library.__name__ == "torch":
        return bool(x.is_cuda) and _allows_tf32(library.backends.cuda.matmul)
    types = {device.device_type for device in library.config.list_logical_devices()}
    return "TPU" in types or ("GPU" in types and library.config.experimental.tensor_float_32_execution_enabled())


def _allows_tf32(matmul: Any) -> bool:
    # Reading the older setting raises once a program has used the newer one.
    return bool(matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32)


def argsort(x: Array) -> Array:
    """The order that sorts a vector upwards."""
    return _call("argsort", x)


def take(x: Array, indices: Array, axis: int) -> Array:
    if _library(x).__name__ == "tensorflow":
        return _library(x).gather(x, indices, axis=axis)
    return x[(slice(None),) * axis + (indices,)]


def diagonal(x: Array) -> Array:
    return _call("diagonal", x, tensorflow="linalg.diag_part")


def eigh(x: Array) -> tuple[Array, Array]:
    """A symmetric matrix's eigenvalues, smallest first, and its eigenvectors as columns."""
    return tuple(_call("linalg.eigh", x))


def qr(x: Array) -> tuple[Array, Array]:
    return tuple(_call("linalg.qr", x))


def svd(x: Array) -> tuple[Array, Array, Array]:
    """`u, s, vt` with `x = (u * s) @ vt`, largest singular value first."""
    library = _library(x)
    if library.__name__ == "tensorflow":
        s, u, v = library.linalg.svd(x)
        return u, s, transpose(v)
    return tuple(library.linalg.svd(x, full_matrices=False))
