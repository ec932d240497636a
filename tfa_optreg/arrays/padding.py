"""Lets reductions leave out rows that are only padding.

XLA needs fixed sizes, so a caller may have to pad an array whose number of rows depends on the
data. It gives such arrays an unknown number of rows, and computes inside `only_rows`.
"""

import contextlib
import contextvars
from collections.abc import Iterator

from tfa_optreg.arrays.libraries import Array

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
