"""Finds the rows of a table that hold wild values, such as 9999 for "unknown"."""

import warnings

import numpy as np

from tfa_optreg.parts.calls import leaves
from tfa_optreg.protocols import Value

_WILD = 1000.0  # Times the usual distance from a column's median.
_FAR = 30.0
_SAMPLED_ROWS = 1000
_MOST_NUMBERS = 10_000_000


def wild_rows(nested: Value) -> np.ndarray:
    """A flag for each row of these arrays. Empty if none is a table of numbers in the memory."""
    flags = [_wild_in(table) for table in map(_as_table, leaves(nested)) if table.size]
    return np.any(flags, axis=0) if flags else np.zeros(0, bool)


def _as_table(array: Value) -> np.ndarray:
    shape: tuple[int, ...] = getattr(array, "shape", ())
    try:
        if len(shape) in (1, 2) and np.prod(shape) <= _MOST_NUMBERS:
            return np.asarray(array, "float32").reshape(shape[0], -1)
    except (TypeError, ValueError, RuntimeError):  # It is ragged, sparse, text, or on a GPU.
        pass
    return np.zeros((0, 0))


def _wild_in(table: np.ndarray) -> np.ndarray:
    sample = table[np.random.RandomState(0).randint(len(table), size=_SAMPLED_ROWS)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # A constant column has no usual distance.
        middle = np.nanmedian(sample, axis=0)
        usual = np.nanmedian(np.where(sample != middle, np.abs(sample - middle), np.nan), axis=0)
        # In a corner of an image, a pixel of the usual brightness is rare.
        usual = np.maximum(usual, np.nanmedian(usual) / _FAR)
        distances = np.abs(table - middle)
    is_wild = distances > _WILD * usual
    is_only_far = (distances > _FAR * usual) & ~is_wild
    has_gap = is_only_far.sum(axis=0) < is_wild.sum(axis=0)  # A long tail, as of ids, has none.
    return np.any(is_wild & has_gap, axis=1)
