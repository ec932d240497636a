"""Finds a saved variable among the present ones. Automatic names shift and paths repeat, so values count first."""

import collections
import math
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfa_optreg import ops
from tfa_optreg.ops import Array

SAMPLES = 16


class Name(NamedTuple):
    """What stays of a path when automatic names shift: its end without numbers, and its place in their order."""

    stem: str
    rank: int
    shape: tuple[int, ...] = ()
    is_idle: bool = False  # Whether it was frozen, or in another model.


def names(paths: Sequence[str], shapes: Sequence[tuple[int, ...]] | None = None) -> list[Name]:
    parts = [[_numbered(part) for part in reversed(path.split("/"))] for path in paths]
    ranks = {index: rank for rank, index in enumerate(sorted(range(len(paths)), key=parts.__getitem__))}
    stems = ["/".join(text for text, _ in reversed(part[:2])) for part in parts]
    return [Name(stem, ranks[index], shapes[index] if shapes else ()) for index, stem in enumerate(stems)]


def _numbered(part: str) -> tuple[str, int]:
    found = re.fullmatch(r"(.*)_(\d+)", part)
    return (found[1], int(found[2])) if found else (part, 0)


def fingerprint(weight: Array) -> Array:
    """A few of a weight's values, spread over all of its axes."""
    size = math.prod(ops.shape(weight))
    places = [int(size * (index * 0.6180339887 % 1)) for index in range(SAMPLES)]
    return (
        ops.cast(ops.take(ops.reshape(weight, (-1,)), np.array(places), 0), "float32")
        if size
        else np.zeros(SAMPLES, "f")
    )


def _grouped(items: Iterable[tuple[int, Hashable]]) -> dict[Hashable, list[int]]:
    groups = collections.defaultdict(list)
    for index, key in items:
        groups[key].append(index)
    return groups


def pair_by_name(saved: Mapping[int, Name], present: Mapping[int, Name]) -> dict[int, int]:
    """From present to saved, wherever both sides have equally many of one stem and shape."""
    sides = [
        _grouped(
            (index, (name.stem, name.shape)) for index, name in sorted(side.items(), key=lambda item: item[1].rank)
        )
        for side in (saved, present)
    ]
    pairs: dict[int, int] = {}
    for key, indices in sides[1].items():
        if len(indices) == len(sides[0].get(key, ())):
            pairs |= zip(indices, sides[0][key], strict=True)
    return pairs


def pair_by_value(
    saved: Mapping[int, Name], prints: np.ndarray, present: Mapping[int, Name], samples: Mapping[int, Any]
) -> dict[int, int]:
    """From present to saved, by fingerprints. `samples` holds each present variable's, in the variable's type."""
    pairs: dict[int, int] = {}
    for dtype in {sample.dtype for sample in samples.values()}:
        taken = set(pairs.values())
        theirs = _grouped((i, (saved[i].shape, prints[i].astype(dtype).tobytes())) for i in saved if i not in taken)
        ours = _grouped((i, (present[i].shape, samples[i].tobytes())) for i in present if samples[i].dtype == dtype)
        for key, indices in ours.items():
            found, sample = theirs.get(key, []), samples[indices[0]]
            if len(found) > len(indices):
                found = [i for i in found if not saved[i].is_idle]
            # Many variables are all zeros or all ones.
            if len(found) == len(indices) == 1 and (sample != sample[0]).any():
                pairs[indices[0]] = found[0]
            else:
                pairs |= pair_by_name({i: saved[i] for i in found}, {i: present[i] for i in indices})
    return pairs
