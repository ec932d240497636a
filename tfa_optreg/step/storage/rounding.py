"""Rounding at random, up or down, so that the mean is right and small changes add up."""

from tfa_optreg import ops
from tfa_optreg.arrays import bits
from tfa_optreg.ops import Array

# The bits of a float32 that a bfloat16 keeps.
TOP_HALF = -(2**16)

# The bits of a float32 that a normal float16 keeps.
_FLOAT16_BITS = -(2**13)


class Noise:
    """What to add to the 16 bits that rounding drops.

    Args:
        random_key: Seeds the noise. With None, rounding goes to the nearest value.
    """

    def __init__(self, random_key: Array) -> None:
        self._random_key = random_key
        self._spare: Array = None

    def draw(self, like: Array) -> Array:
        """16 bits for each element. One hash has 32, and so serves two calls."""
        if self._random_key is None:
            return 2**15
        if self._spare is not None:
            noise, self._spare = self._spare, None
            return noise
        random = bits.random(like, self._random_key)
        self._random_key = self._random_key + 1
        self._spare = bits.shift_right_unsigned(random, 16)
        return random & 0xFFFF


def rounded_weight(weight: Array, dtype: str, random_key: Array) -> Array:
    """A float32 weight as float16 or bfloat16."""
    # Another key than the slots are rounded by.
    noise = Noise(random_key ^ 0x5BD1E995).draw(weight)
    weight_bits = bits.of_float(weight, ops.dtype(random_key))
    if dtype == "bfloat16":
        rounded = bits.to_float((weight_bits + noise) & TOP_HALF)
    else:
        noise_in_13_bits = bits.shift_right_unsigned(noise, 3)
        normal = bits.to_float((weight_bits + noise_in_13_bits) & _FLOAT16_BITS)
        # Below 2^-14, float16's values are the multiples of 2^-24.
        noise_below_one = ops.cast(noise, "float32") * 2.0**-16
        subnormal = ops.floor(weight * 2.0**24 + noise_below_one) * 2.0**-24
        rounded = ops.where(ops.abs(weight) < 2.0**-14, subnormal, normal)
    return ops.cast(ops.where(ops.isfinite(weight), rounded, weight), dtype)
