"""How unevenly a run's examples count, because some classes are rare or have large weights."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tfa_optreg.parts.calls import leaves
from tfa_optreg.parts.losses import is_classification
from tfa_optreg.protocols import Model, Value

_SAMPLED_NUMBERS = 1_000_000
_LOPSIDED = 0.25  # Of two classes, the rarer then has under 7% of the examples.


class Balance(NamedTuple):
    """The default is that of even data.

    Attributes:
        share: What a batch is worth, as a share of one with even classes and weights.
        heaviest: The largest weight, or 1.
    """

    share: float = 1.0
    heaviest: float = 1.0


def balance_of(
    model: Model, targets: Value, class_weight: Mapping[int, float] | None, sample_weight: Value
) -> Balance:
    """The arguments are those of `fit`. Only arrays are read."""
    of_classes = _share_of_classes(_sample_of(targets)) if is_classification(model) else 1.0
    share = of_classes if 0 < of_classes < _LOPSIDED else 1.0
    weights = np.array(list(class_weight.values())) if class_weight else _sample_of(sample_weight)
    weights = weights[np.isfinite(weights) & (weights > 0)]
    if not weights.size:
        return Balance(share)
    # Kish's effective sample size. A class is taken to be as rare as its weight is large.
    frequencies = 1 / weights if class_weight else None
    mean, mean_square = (np.average(weights**power, weights=frequencies) for power in (1, 2))
    return Balance(min(share, float(mean**2 / mean_square)), max(float(weights.max()), 1.0))


def _sample_of(nested: Value) -> np.ndarray:
    """Rows from all over one array, which may be sorted. Empty for anything else."""
    array, *others = list(leaves(nested)) or [None]
    if others or not getattr(array, "shape", None):
        return np.zeros(0)
    try:
        stride = int(np.prod(array.shape)) // _SAMPLED_NUMBERS + 1
        return np.asarray(array[::stride], "float64")
    except (TypeError, ValueError, RuntimeError):  # It is ragged, sparse, text, or on a GPU.
        return np.zeros(0)


def _share_of_classes(labels: np.ndarray) -> float:
    """The chance that two examples differ in their class, over that among even classes."""
    is_one_hot = labels.ndim == 2 and labels.shape[1] > 1 and bool((labels.sum(1) == 1).all())
    classes = labels.argmax(1) if is_one_hot else labels
    if classes.size != len(labels):  # With many labels for each example, few batches lack any.
        return 1.0
    _, counts = np.unique(classes[np.isfinite(classes)], return_counts=True)
    if len(counts) < 2:
        return 1.0
    return float((1 - np.sum((counts / counts.sum()) ** 2)) / (1 - 1 / len(counts)))
