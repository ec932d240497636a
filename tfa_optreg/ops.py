"""The array functions that rules use.

Each one runs on the library that its arguments come from: TensorFlow, JAX, PyTorch or NumPy.
Arithmetic, comparisons and `@` need no function.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from typing import Any, TypeAlias

Array: TypeAlias = Any

_LIBRARY_OF_PACKAGE = {"tensorflow": "tensorflow", "torch": "torch", "jax": "jax.numpy", "jaxlib": "jax.numpy"}


_real_share: contextvars.ContextVar[Array] = contextvars.ContextVar("real_share", default=None)


@contextlib.contextmanager
def _padded(real_share: Array) -> Iterator[None]:
    """Tells `mean` that only this share of the rows is real, and that the rest are zeros."""
    token = _real_share.set(real_share)
    try:
        yield
    finally:
        _real_share.reset(token)


def _library(*values: Array) -> Any:
    for value in values:
        for cls in type(value[0] if isinstance(value, list) else value).__mro__:
            if name := _LIBRARY_OF_PACKAGE.get(cls.__module__.partition(".")[0]):
                return import_module(name)
    return import_module("numpy")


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
        number = array.new_tensor(number)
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


def sum(x: Array) -> Array:
    """The sum of all elements."""
    return _call("sum", x, tensorflow="reduce_sum")


def mean(x: Array) -> Array:
    """The mean of all elements."""
    average, share = _call("mean", x, tensorflow="reduce_mean"), _real_share.get()
    return average if share is None or not shape(x) else average / share


def norm(x: Array) -> Array:
    """The Euclidean norm of all elements."""
    return sqrt(sum(square(x)))


def cond(condition: Array, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """Runs only one of two functions; `where` computes both sides."""
    library = _library(condition)
    if library.__name__ == "tensorflow":
        return library.cond(condition, if_true, if_false)
    # Outside a trace, JAX's own would compile both functions anew on every call.
    if library.__name__ == "jax.numpy" and isinstance(condition, import_module("jax.core").Tracer):
        return import_module("jax.lax").cond(condition, if_true, if_false)
    return if_true() if condition else if_false()


def reshape(x: Array, shape: Sequence[int]) -> Array:
    return _call("reshape", x, tuple(shape))


def transpose(x: Array, axes: Sequence[int] = (1, 0)) -> Array:
    return _call("transpose", x, tuple(axes), torch="permute")


def tensordot(x: Array, y: Array, x_axes: Sequence[int], y_axes: Sequence[int]) -> Array:
    return _call("tensordot", x, y, [list(x_axes), list(y_axes)])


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
