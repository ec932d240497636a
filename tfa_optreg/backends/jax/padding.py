"""Slots that the devices cannot divide evenly. JAX stores only equal parts, so those are padded.

A compiled step takes and gives the `StoredVariable`. All other code sees the `UnpaddedVariable`.
"""

from collections.abc import Sequence
from typing import Any

import jax
import keras
import numpy as np

from tfa_optreg import ops
from tfa_optreg.ops import Array
from tfa_optreg.step.state import PaddedSlot


def padded(x: Array, shape: Sequence[int]) -> Array:
    widths = [(0, wanted - size) for size, wanted in zip(x.shape, shape, strict=True)]
    return (np if isinstance(x, np.ndarray) else jax.numpy).pad(x, widths)


def cropped(x: Array, shape: Sequence[int]) -> Array:
    return x[tuple(map(slice, shape))]


class StoredVariable(keras.Variable):
    """What `optimizer.variables` lists. As NumPy's, its values are the same on any devices."""

    own_shape: tuple[int, ...]

    def assign(self, value: Array) -> Array:
        if np.shape(value) == self.own_shape:
            value = padded(keras.ops.convert_to_tensor(value, self.dtype), self.shape)
        return super().assign(value)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(cropped(self.value, self.own_shape), dtype)


class UnpaddedVariable(PaddedSlot, keras.Variable):
    """Keras derives a variable's arithmetic from `value` and `assign`."""

    stored: StoredVariable

    def __init__(self, stored: StoredVariable, shape: tuple[int, ...]) -> None:
        super().__init__("zeros", (), ops.dtype(stored), trainable=False, name=stored.name)
        self._shape, self._ndim = shape, len(shape)
        self.stored = stored
        stored.own_shape = shape

    @property
    def value(self) -> Array:
        return cropped(self.stored.value, self.shape)

    def assign(self, value: Array) -> Array:
        return cropped(self.stored.assign(value), self.shape)
