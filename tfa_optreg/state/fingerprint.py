"""A few values by which to know a weight again."""

import functools
import math

import numpy as np

from tfa_optreg import ops
from tfa_optreg.ops import Array

FINGERPRINT_SIZE = 16
_GOLDEN_RATIO = 0.6180339887  # Its multiples spread evenly, whatever the length of a row.


def fingerprint(weight: Array) -> Array:
    """A few of a weight's values, spread over all of its axes, as float32."""
    size = math.prod(ops.shape(weight))
    if not size:
        return np.zeros(FINGERPRINT_SIZE, "float32")
    flat = ops.reshape(weight, (-1,))
    return ops.cast(ops.take(flat, _positions(size), 0), "float32")


@functools.cache
def _positions(size: int) -> np.ndarray:
    return np.array([int(size * (index * _GOLDEN_RATIO % 1)) for index in range(FINGERPRINT_SIZE)])
