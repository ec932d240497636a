"""Finds the library that an array comes from, and hides how the libraries differ in the basics."""

import contextlib
import contextvars
import functools
from collections.abc import Hashable, Iterator, Sequence
from importlib import import_module
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

# A tensor or array of TensorFlow, JAX, PyTorch or NumPy. They have no common type.
Array: TypeAlias = Any

# A size is None where only the running step knows it, as for the rows of a lazy step.
Shape: TypeAlias = tuple[Any, ...]

TENSORFLOW = "tensorflow"
TORCH = "torch"
JAX = "jax.numpy"

_LIBRARY_OF_PACKAGE = {"tensorflow": TENSORFLOW, "torch": TORCH, "jax": JAX, "jaxlib": JAX}


def library_of(*values: Array) -> ModuleType:
    """The module with the array functions for these values: NumPy, unless one is a framework's."""
    for value in values:
        sample = value[0] if isinstance(value, list) else value
        cls: type = type(sample)
        library = _library_of_class(cls)
        if library is not None:
            return library
    return np


@functools.cache
def _library_of_class(cls: Any) -> ModuleType | None:
    if hasattr(cls, "array_library"):  # The symbols from which native loops are made.
        return import_module(cls.array_library)
    for base in cls.__mro__:
        package = base.__module__.partition(".")[0]
        if package in _LIBRARY_OF_PACKAGE:
            return import_module(_LIBRARY_OF_PACKAGE[package])
    return None


def call(name: str, *arguments: Array, **other_names: str) -> Array:
    """Calls NumPy's function `name`, or what `other_names` says that their library calls it."""
    library = library_of(*arguments)
    dotted_name = other_names.get(library.__name__, name)
    function: Any = library
    for part in dotted_name.split("."):
        function = getattr(function, part)
    return function(*arguments)


def is_traced_by_jax(x: Array) -> bool:
    return library_of(x).__name__ == JAX and isinstance(x, import_module("jax.core").Tracer)


def device_arguments(like: Array) -> dict[str, object]:
    """The keyword arguments that put a new array on the device of `like`."""
    return {"device": like.device} if library_of(like).__name__ == TORCH else {}


def dtype(x: Array) -> str:
    """The name of the type of the array or variable `x`, such as "float32"."""
    return _name_of(x.dtype)


@functools.lru_cache(maxsize=None, typed=True)
def _name_of(dtype: Hashable) -> str:
    name = str(getattr(dtype, "name", dtype))
    return name.removeprefix("torch.").removesuffix("_ref")


def shape(x: Array) -> Shape:
    """The sizes of the array or variable `x`. In a lazy update the number of rows is None."""
    return tuple(x.shape.as_list() if hasattr(x.shape, "as_list") else x.shape)


def cast(x: Array, to: str) -> Array:
    """`x` in the type named `to`."""
    library = library_of(x)
    if library.__name__ == TENSORFLOW:
        return library.cast(x, to)
    if library.__name__ == TORCH:
        return x.to(getattr(library, to))
    return library.asarray(x, to)


def reshape(x: Array, shape: Sequence[int]) -> Array:
    """`x` with the sizes in `shape`, of which one may be -1."""
    return call("reshape", x, tuple(shape))


# Reductions that leave out padding
#
# XLA needs fixed sizes, so a caller may have to pad an array whose number of rows depends on the
# data. It gives such arrays an unknown number of rows, and computes inside `only_rows`.


_real_rows: contextvars.ContextVar[Array] = contextvars.ContextVar("real_rows", default=None)


@contextlib.contextmanager
def only_rows(is_real: Array) -> Iterator[None]:
    """A scope in which only these rows count, of any array with an unknown number of rows."""
    token = _real_rows.set(is_real)
    try:
        yield
    finally:
        _real_rows.reset(token)


def real_rows() -> Array:
    """A flag for each row, or None where nothing is padded."""
    return _real_rows.get()
