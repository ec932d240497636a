"""Work on the 32 bits of a float32 or an int32, and random bits.

The integer type that holds the bits is called the word. It is int32, or an int64 whose upper half
counts for nothing.
"""

import numpy as np

from tfa_optreg.ops import libraries
from tfa_optreg.ops.libraries import TENSORFLOW, Array, cast, library_of

_POSITION_MULTIPLIER = 0x2C9277B5


def shift_left(x: Array, by: Array) -> Array:
    # Called by name, because on PyTorch's DTensor `<<` and `>>` return their input.
    return libraries.call(
        "left_shift", x, by, tensorflow="bitwise.left_shift", torch="bitwise_left_shift"
    )


def shift_right(x: Array, by: Array) -> Array:
    """Fills the top with the sign bit."""
    return libraries.call(
        "right_shift", x, by, tensorflow="bitwise.right_shift", torch="bitwise_right_shift"
    )


def shift_right_unsigned(x: Array, by: int) -> Array:
    """Fills the top with zeros."""
    remaining_bits = (1 << (32 - by)) - 1
    return shift_right(x, by) & remaining_bits


def of_float(x: Array, word: str = "int32") -> Array:
    """The bits of a float32."""
    return cast(_reinterpreted(x, "int32"), word)


def to_float(bits: Array) -> Array:
    """The float32 with these bits."""
    return _reinterpreted(cast(bits, "int32"), "float32")


def _reinterpreted(x: Array, to: str) -> Array:
    library = library_of(x)
    if library.__name__ == TENSORFLOW:
        return library.bitcast(x, to)
    return x.view(getattr(library, to))


def hashed(x: Array) -> Array:
    """32 bits, each of which depends on every bit of `x`."""
    with np.errstate(over="ignore"):
        x = (x ^ shift_right_unsigned(x, 16)) * 0x21F0AAAD
        x = (x ^ shift_right_unsigned(x, 15)) * 0x735A2D97
        return x ^ shift_right_unsigned(x, 15)


def as_key(seed: Array, like: Array) -> Array:
    """A seed as an integer array of the library of `like`."""
    if not isinstance(seed, int):
        return seed
    library = library_of(like)
    convert = library.constant if library.__name__ == TENSORFLOW else library.asarray
    return convert(seed, dtype=library.int32)


def random(like: Array, seed: Array) -> Array:
    """32 bits for each element of `like`, which depend only on its position and the seed."""
    counters = hashed(as_key(seed, like))
    with np.errstate(over="ignore"):
        for offsets in _offsets_along_axes(like, counters.dtype):
            counters = counters + offsets
        return hashed(counters)


def _offsets_along_axes(like: Array, word: object) -> list[Array]:
    """One array for each axis. Broadcast and summed, they give each element a number of its own.

    A single range over all elements would stay in TensorFlow's graph as a weight-sized constant.
    """
    library = library_of(like)
    if hasattr(like, "array_library"):  # A native loop has each element's number at hand.
        return [library.flat_indices(like) * _POSITION_MULTIPLIER]
    count_to = library.range if library.__name__ == TENSORFLOW else library.arange
    sizes = libraries.shape(like)
    stride = _POSITION_MULTIPLIER
    offsets: list[Array] = []
    for axis in reversed(range(len(sizes))):
        is_known = sizes[axis] is not None
        size = sizes[axis] if is_known else library.shape(like, word)[axis]
        positions = count_to(size, dtype=word, **libraries.device_arguments(like))
        later_axes = [1] * len(offsets)
        offsets.append(libraries.reshape(positions * stride, (-1, *later_axes)))
        stride = _wrapped_to_int32(stride * size) if is_known else stride * size
    return offsets[::-1]


def _wrapped_to_int32(number: int) -> int:
    return (number + 2**31) % 2**32 - 2**31
