"""The Newton-Schulz iteration, which brings a matrix's singular values near 1.

`_after_step` is its definition. Two shortcuts spare multiplications: several steps on the Gram
matrix x x' alone, and computing only one corner of a symmetric product. They need exact products,
because they amplify the rounding of a GPU or a TPU.
"""

import functools
from collections.abc import Sequence
from typing import TypeAlias

from tfa_optreg import ops
from tfa_optreg.ops import Array, products

# The a, b and c of one step.
Coefficients: TypeAlias = tuple[float, float, float]

# From this ratio of columns to rows, steps on the Gram matrix take fewer multiplications.
_OBLONG = 1.5

# Each step on the Gram matrix multiplies its rounding errors by about twelve.
_MOST_STEPS_ON_ONE_GRAM = 3

# A smaller product is faster in one piece.
_FEWEST_ROWS_TO_HALVE = 512


def iterated(x: Array, steps: Sequence[Coefficients]) -> Array:
    """The matrix `x`, or each in a stack, after these steps. Its norm must be at most 1."""
    rows, columns = ops.shape(x)[-2:]
    if rows > columns:  # The transpose has the smaller Gram matrix.
        return ops.matrix_transpose(iterated(ops.matrix_transpose(x), steps))
    if not products.is_exact_on_cpu(x):
        return functools.reduce(_after_step, steps, x)
    stays_on_gram = columns >= _OBLONG * rows
    for group in _in_groups(steps, _MOST_STEPS_ON_ONE_GRAM if stays_on_gram else 1):
        x = _after_steps_on_gram(x, group)
    return x


def _after_step(x: Array, coefficients: Coefficients) -> Array:
    a, b, c = coefficients
    gram = x @ ops.matrix_transpose(x)
    polynomial = b * gram + c * gram @ gram if c else b * gram
    return a * x + polynomial @ x


def _in_groups(steps: Sequence[Coefficients], size: int) -> list[Sequence[Coefficients]]:
    """Any shorter group comes first, when the smallest singular values are least exact."""
    first_size = len(steps) % size or size
    later = [steps[start : start + size] for start in range(first_size, len(steps), size)]
    return [steps[:first_size], *later]


def _after_steps_on_gram(x: Array, steps: Sequence[Coefficients]) -> Array:
    """A step multiplies x by a polynomial z of x x', and so turns x x' into z (x x') z.

    So several steps need x itself only before the first and after the last.

    Zhang et al., 2026, https://github.com/Dao-AILab/gram-newton-schulz
    """
    first, *later = steps
    gram = _symmetric_product(x, x)
    z = _polynomial(gram, first)
    all_steps = z
    for coefficients in later:
        gram = _symmetric_product(_symmetric_product(z, gram), z)
        z = _polynomial(gram, coefficients)
        all_steps = _symmetric_product(z, all_steps)
    return all_steps @ x


def _polynomial(gram: Array, coefficients: Coefficients) -> Array:
    a, b, c = coefficients
    linear = a * ops.eye(ops.shape(gram)[-1], like=gram) + b * gram
    return linear + c * _symmetric_product(gram, gram) if c else linear


def _symmetric_product(x: Array, y: Array) -> Array:
    """x y', where that is known to be symmetric. One corner is then the other's transpose."""
    rows = ops.shape(x)[-2]
    if rows < _FEWEST_ROWS_TO_HALVE:
        return x @ ops.matrix_transpose(y)
    x_top, x_bottom = x[..., : rows // 2, :], x[..., rows // 2 :, :]
    y_top, y_bottom = y[..., : rows // 2, :], y[..., rows // 2 :, :]
    corner = x_top @ ops.matrix_transpose(y_bottom)
    top = [_symmetric_product(x_top, y_top), corner]
    bottom = [ops.matrix_transpose(corner), _symmetric_product(x_bottom, y_bottom)]
    return ops.concatenate([ops.concatenate(top, -1), ops.concatenate(bottom, -1)], -2)
