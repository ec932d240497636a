"""The array functions that rules use.

Each one runs on the library that its arguments come from: TensorFlow, JAX, PyTorch or NumPy.
Arithmetic, comparisons and `@` need no function.
"""

import math
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import TypeAlias, TypeVar

from tfa_optreg.ops import bits as _bits
from tfa_optreg.ops import libraries as _libraries
from tfa_optreg.ops import libraries as _padding
from tfa_optreg.ops.libraries import Array as Array
from tfa_optreg.ops.libraries import call as _call
from tfa_optreg.ops.libraries import cast as cast
from tfa_optreg.ops.libraries import dtype as dtype
from tfa_optreg.ops.libraries import library_of as _library_of
from tfa_optreg.ops.libraries import reshape as reshape
from tfa_optreg.ops.libraries import shape as shape
from tfa_optreg.ops.products import tensordot as tensordot

Axis: TypeAlias = int | Sequence[int] | None

_Result = TypeVar("_Result")

# Elementwise


def abs(x: Array) -> Array:
    """The absolute value of each element of `x`."""
    return _call("abs", x)


def sign(x: Array) -> Array:
    """-1, 0 or 1 for each element of `x`. NaN stays NaN."""
    signs = _call("sign", x)
    if _library_of(x).__name__ == _libraries.TORCH:  # Its sign of NaN is 0.
        return where(x.isnan(), x, signs)
    return signs


def sqrt(x: Array) -> Array:
    """The square root of each element of `x`."""
    return _call("sqrt", x)


def square(x: Array) -> Array:
    """The square of each element of `x`."""
    return _call("square", x)


def exp(x: Array) -> Array:
    """e to the power of each element of `x`."""
    return _call("exp", x)


def log(x: Array) -> Array:
    """The natural logarithm of each element of `x`."""
    return _call("log", x, tensorflow="math.log")


def tanh(x: Array) -> Array:
    """The hyperbolic tangent of each element of `x`."""
    return _call("tanh", x)


def cos(x: Array) -> Array:
    """The cosine of each element of `x`."""
    return _call("cos", x)


def floor(x: Array) -> Array:
    """`x` rounded down."""
    return _call("floor", x)


def round(x: Array) -> Array:
    """`x` rounded to the nearest whole number, and halves to the even one."""
    return _call("round", x)


def isfinite(x: Array) -> Array:
    """Whether each element of `x` is neither NaN nor infinite."""
    return _call("isfinite", x, tensorflow="math.is_finite")


def maximum(x: Array, y: Array) -> Array:
    """The larger of `x` and `y`, element by element. One of them may be a number."""
    return _call("maximum", *_as_arrays(x, y))


def minimum(x: Array, y: Array) -> Array:
    """The smaller of `x` and `y`, element by element. One of them may be a number."""
    return _call("minimum", *_as_arrays(x, y))


def clip(x: Array, low: Array, high: Array) -> Array:
    """`x`, but no less than `low` and no more than `high`."""
    are_numbers = isinstance(low, int | float) and isinstance(high, int | float)
    if are_numbers and _library_of(x).__name__ == _libraries.TORCH:
        return x.clamp(low, high)  # One pass over memory.
    return minimum(maximum(x, low), high)


def where(condition: Array, x: Array, y: Array) -> Array:
    """`x` where `condition` holds, and `y` elsewhere."""
    return _call("where", condition, *_as_arrays(x, y))


def equal(x: Array, y: Array) -> Array:
    """Whether `x` equals `y`. In a TensorFlow 1 graph, `==` would compare identities."""
    return _call("equal", *_as_arrays(x, y), torch="eq")


def _as_arrays(x: Array, y: Array) -> tuple[Array, Array]:
    """Gives a Python number the type of the array beside it."""
    x_is_number = isinstance(x, int | float)
    y_is_number = isinstance(y, int | float)
    if x_is_number == y_is_number:
        return x, y
    return (_number_like(x, y), y) if x_is_number else (x, _number_like(y, x))


def _number_like(number: float, like: Array) -> Array:
    library = _library_of(like)
    if library.__name__ == _libraries.TORCH:
        return like.new_full((), number)
    if library.__name__ == _libraries.TENSORFLOW:
        return library.constant(number, like.dtype)
    return number


# New arrays


def zeros_like(x: Array) -> Array:
    """Zeros, shaped and typed as `x`."""
    return _call("zeros_like", x)


def ones_like(x: Array) -> Array:
    """Ones, shaped and typed as `x`."""
    return _call("ones_like", x)


def eye(size: int, like: Array) -> Array:
    """An identity matrix with `size` rows, of the library, type and device of `like`."""
    return _library_of(like).eye(size, dtype=like.dtype, **_libraries.device_arguments(like))


def random_uniform(like: Array, seed: Array) -> Array:
    """Numbers in (0, 1), shaped and typed as `like`.

    `seed` is a rule's `tfa.Seed` field, plus 1, 2, ... for more draws.
    """
    top_23_bits = _bits.shift_right_unsigned(_bits.random(like, seed), 9)
    return (cast(top_23_bits, dtype(like)) + 0.5) * 2.0**-23


def random_normal(like: Array, seed: Array) -> Array:
    """Numbers with mean 0 and variance 1. `like` and `seed` are as for `random_uniform`."""
    radius = sqrt(-2 * log(random_uniform(like, seed)))
    second_seed = _bits.hashed(_bits.as_key(seed, like))
    angle = 2 * math.pi * random_uniform(like, second_seed)
    return radius * cos(angle)


# Reductions


def sum(x: Array, axis: Axis = None, keepdims: bool = False) -> Array:
    """The sum of `x` along `axis`: one, several, or all. `keepdims` leaves those with size 1."""
    return _reduce("sum", _without_padding(x, axis, 0.0), axis, keepdims)


def mean(x: Array, axis: Axis = None, keepdims: bool = False) -> Array:
    """The mean of `x`, or 0 if it is empty. `axis` and `keepdims` are as for `sum`."""
    average = _reduce("mean", _without_padding(x, axis, 0.0), axis, keepdims)
    if 0 in shape(x):
        return zeros_like(average)
    reduced_sizes = [shape(x)[index] for index in _axes(x, axis)]
    if None not in reduced_sizes:
        return average
    is_real = _padding.real_rows()
    if is_real is None:
        return where(_library_of(x).size(x) > 0, average, 0.0)
    share_of_real_rows = _reduce("mean", cast(is_real, dtype(x)), None, False)
    return average / maximum(share_of_real_rows, 1e-30)


def max(x: Array, axis: Axis = None, keepdims: bool = False) -> Array:
    """The largest element of `x`. `axis` and `keepdims` are as for `sum`."""
    return _reduce("max", _without_padding(x, axis, -math.inf), axis, keepdims)


def min(x: Array, axis: Axis = None, keepdims: bool = False) -> Array:
    """The smallest element of `x`. `axis` and `keepdims` are as for `sum`."""
    return _reduce("min", _without_padding(x, axis, math.inf), axis, keepdims)


def norm(x: Array, axis: Axis = None, keepdims: bool = False) -> Array:
    """The Euclidean norm of `x`. `axis` and `keepdims` are as for `sum`."""
    return sqrt(sum(square(x), axis, keepdims))


def _axes(x: Array, axis: Axis) -> tuple[int, ...]:
    rank = len(x.shape)
    if axis is None:
        return tuple(range(rank))
    given = [axis] if isinstance(axis, int) else axis
    return tuple(index % rank for index in given)


def _reduce(name: str, x: Array, axis: Axis, keepdims: bool) -> Array:
    library = _library_of(x)
    axes = _axes(x, axis)
    if not axes:
        return x
    if library.__name__ == _libraries.TORCH:
        torch_name = {"max": "amax", "min": "amin"}.get(name, name)
        return getattr(library, torch_name)(x, dim=axes, keepdim=keepdims)
    if library.__name__ == _libraries.TENSORFLOW:
        name = f"reduce_{name}"
    return getattr(library, name)(x, axis=axes, keepdims=keepdims)


def _without_padding(x: Array, axis: Axis, neutral: float) -> Array:
    """`x` with `neutral` in each row that is only padding, if a reduction would take those in."""
    is_real = _padding.real_rows()
    if is_real is None or 0 not in _axes(x, axis) or shape(x)[0] is not None:
        return x
    tf = _library_of(x)
    # A rule may have flattened the rows together with further axes.
    is_real = tf.repeat(is_real, tf.shape(x)[0] // tf.size(is_real))
    further_axes = [1] * (len(x.shape) - 1)
    return where(reshape(is_real, (-1, *further_axes)), x, neutral)


# Control flow


def cond(
    condition: Array, if_true: Callable[[], _Result], if_false: Callable[[], _Result]
) -> _Result:
    """Calls only `if_true` or only `if_false`, by `condition`. `where` computes both sides."""
    library = _library_of(condition)
    if library.__name__ == _libraries.TENSORFLOW:
        return library.cond(condition, if_true, if_false)
    # Outside a trace, JAX's own would compile both functions anew on every call.
    if _libraries.is_traced_by_jax(condition):
        return import_module("jax.lax").cond(condition, if_true, if_false)
    return if_true() if condition else if_false()


# Indices and linear algebra


def transpose(x: Array, axes: Sequence[int] = (1, 0)) -> Array:
    """`x` with its axes in the order of `axes`."""
    return _call("transpose", x, tuple(axes), torch="permute")


def matrix_transpose(x: Array) -> Array:
    """`x` with its last two axes swapped, which transposes a matrix or each in a stack."""
    *stacked, rows, columns = range(len(x.shape))
    return transpose(x, (*stacked, columns, rows))


def concatenate(arrays: Sequence[Array], axis: int) -> Array:
    """The `arrays` joined along `axis`."""
    return _call("concatenate", list(arrays), axis, tensorflow="concat")


def argsort(x: Array) -> Array:
    """The order that sorts the vector `x` upwards."""
    return _call("argsort", x)


def take(x: Array, indices: Array, axis: int) -> Array:
    """The slices of `x` at `indices` along `axis`."""
    library = _library_of(x)
    if library.__name__ == _libraries.TENSORFLOW:
        return library.gather(x, indices, axis=axis)
    earlier_axes = (slice(None),) * axis
    return x[(*earlier_axes, indices)]


def diagonal(x: Array) -> Array:
    """The diagonal of the matrix `x`."""
    return _call("diagonal", x, tensorflow="linalg.diag_part")


def eigh(x: Array) -> tuple[Array, Array]:
    """The symmetric matrix `x`'s eigenvalues, smallest first, and its eigenvectors as columns."""
    return tuple(_call("linalg.eigh", x))


def qr(x: Array) -> tuple[Array, Array]:
    """`q, r` with `x = q @ r`, where q is orthogonal and r is upper triangular."""
    return tuple(_call("linalg.qr", x))


def svd(x: Array) -> tuple[Array, Array, Array]:
    """`u, s, vt` with `x = (u * s) @ vt`, largest singular value first. `x` may be a stack."""
    library = _library_of(x)
    if library.__name__ == _libraries.TENSORFLOW:
        s, u, v = library.linalg.svd(x)
        return u, s, matrix_transpose(v)
    return tuple(library.linalg.svd(x, full_matrices=False))
