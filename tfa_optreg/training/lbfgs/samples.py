"""The arrays that `fit_lbfgs` is given, and taking rows from them."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tfa_optreg.arrays.libraries import library_of
from tfa_optreg.ops import Array

# An array or None, or lists, tuples and dicts of them, as Keras takes inputs and losses.
Nested: TypeAlias = Any


def leaves(nested: Nested) -> list[Array]:
    """All that is in it, but for None."""
    if isinstance(nested, Mapping):
        return leaves([nested[key] for key in sorted(nested)])
    if isinstance(nested, list | tuple):
        return [leaf for part in nested for leaf in leaves(part)]
    return [] if nested is None else [nested]


def mapped(function: Callable[[Array], Array], nested: Nested) -> Nested:
    if isinstance(nested, Mapping):
        return {key: mapped(function, part) for key, part in nested.items()}
    if isinstance(nested, list | tuple):
        parts = [mapped(function, part) for part in nested]
        is_named_tuple = hasattr(nested, "_fields")
        return type(nested)(*parts) if is_named_tuple else type(nested)(parts)
    return None if nested is None else function(nested)


def with_own_containers(nested: Nested) -> Nested:
    """The same arrays in other lists and dicts, since a model may take entries out of those."""
    return mapped(lambda array: array, nested)


class Samples(NamedTuple):
    """Each array has one row for each sample."""

    x: Nested
    y: Nested
    sample_weight: Nested

    @property
    def size(self) -> int:
        return len(leaves(self.x)[0])

    def rows(self, chosen: slice | np.ndarray) -> "Samples":
        return mapped(lambda array: array[chosen], self)

    def in_batches(self, batch_size: int) -> list["Samples"]:
        starts = range(0, self.size, batch_size)
        return [self.rows(slice(start, start + batch_size)) for start in starts]


def clean_samples(given: Samples, to_numpy: Callable[[Array], np.ndarray]) -> Samples:
    """The same as NumPy arrays. Raises unless all have one and the same number of rows."""
    for name, nested in zip(given._fields, given, strict=True):
        for leaf in leaves(nested):
            if not hasattr(leaf, "__array__") or not getattr(leaf, "shape", ()):
                raise TypeError(
                    f"{name} must be a dense array with a row for each sample, or a list or dict "
                    f"of such arrays. Received a {type(leaf).__name__} in {name}"
                )
    samples = mapped(lambda leaf: _as_numpy(leaf, to_numpy), given)
    sizes = mapped(len, samples)
    if not any(leaves(sizes.x)) or len(set(leaves(sizes))) != 1:
        raise ValueError(
            "All arrays must have the same number of rows, and at least one. "
            f"Received these numbers: x={sizes.x}, y={sizes.y}, sample_weight={sizes.sample_weight}"
        )
    return samples


def _as_numpy(array: Array, to_numpy: Callable[[Array], np.ndarray]) -> np.ndarray:
    return np.asarray(array) if library_of(array) is np else to_numpy(array)
