"""Finds a saved variable among the present ones. Automatic names shift and paths repeat, so values count first."""

import collections
import enum
import math
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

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
    parts = [[numbered(part) for part in reversed(path.split("/"))] for path in paths]
    ranks = {
        index: rank for rank, index in enumerate(sorted(range(len(paths)), key=parts.__getitem__))
    }
    stems = ["/".join(text for text, _ in reversed(part[:2])) for part in parts]
    return [
        Name(stem, ranks[index], shapes[index] if shapes else ())
        for index, stem in enumerate(stems)
    ]


def numbered(part: str) -> tuple[str, int]:
    """A name without the number at its end, and that number."""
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


Pairs: TypeAlias = dict[int, int]  # From a present variable's index to a saved one's.
Names: TypeAlias = Mapping[int, Name]


class Order(enum.Enum):
    """What tells apart variables that have one stem and shape."""

    NAMES = (
        enum.auto()
    )  # The numbers in their names, which follow the order in which layers were made.
    PLACES = enum.auto()  # Their places in the list, which follow a model's structure.
    NOTHING = enum.auto()


def grouped(items: Iterable[tuple[int, Hashable]]) -> dict[Hashable, list[int]]:
    """The indices of each key, in the order given."""
    groups = collections.defaultdict(list)
    for index, key in items:
        groups[key].append(index)
    return groups


def pair_groups(
    saved: Mapping[Hashable, list[int]], present: Mapping[Hashable, list[int]]
) -> Pairs:
    """Pairs off in order, wherever both sides have equally many of one key."""
    pairs: Pairs = {}
    for key, indices in present.items():
        if len(indices) == len(saved.get(key, ())):
            pairs |= zip(indices, saved[key], strict=True)
    return pairs


def _alike(side: Names, order: Order) -> dict[Hashable, list[int]]:
    indices = (
        sorted(side) if order is Order.PLACES else sorted(side, key=lambda index: side[index].rank)
    )
    return grouped((index, (side[index].stem, side[index].shape)) for index in indices)


def pair_by_name(saved: Names, present: Names, order: Order = Order.NAMES) -> Pairs:
    """Pairs wherever both sides have equally many of one stem and shape, and the order can be trusted."""
    theirs, ours = _alike(saved, order), _alike(present, order)
    if order is Order.NOTHING:
        ours = {key: indices for key, indices in ours.items() if len(indices) == 1}
    pairs = pair_groups(theirs, ours)
    if order is Order.PLACES and any(
        name.is_idle for name in saved.values()
    ):  # Freezing moves a variable's place.
        return dict(pairs.items() & pair_by_name(saved, present).items())
    return pairs


def trusted_order(saved: Names, present: Names, certain: Pairs, in_model: bool) -> Order:
    """An order that none of the certain pairs speaks against. In a model, places count for more than names."""
    places_agree = _is_rising([certain[index] for index in sorted(certain)])
    groups = _alike({index: present[index] for index in certain}, Order.NAMES).values()
    names_agree = all(
        _is_rising([saved[certain[index]].rank for index in group]) for group in groups
    )
    if places_agree and (in_model or not names_agree):
        return Order.PLACES
    return Order.NAMES if names_agree else Order.NOTHING


def _is_rising(numbers: list[int]) -> bool:
    return numbers == sorted(numbers)


def pair_by_value(
    saved: Names,
    prints: np.ndarray,
    present: Names,
    samples: Mapping[int, Any],
    known: Pairs,
    in_model: bool,
) -> Pairs:
    """The `known` pairs, and more by fingerprints. `samples` has the other present variables', in their types."""
    pairs, ties = dict(known), []
    for dtype in {sample.dtype for sample in samples.values()}:
        free = saved.keys() - set(pairs.values())
        theirs = grouped(
            (i, (saved[i].shape, prints[i].astype(dtype).tobytes())) for i in sorted(free)
        )
        ours = grouped(
            (i, (present[i].shape, samples[i].tobytes()))
            for i in samples
            if samples[i].dtype == dtype
        )
        for key, indices in ours.items():
            found, sample = theirs.get(key, []), samples[indices[0]]
            if len(found) > len(indices):
                found = [i for i in found if not saved[i].is_idle]
            # Many variables are all zeros or all ones.
            if len(found) == len(indices) == 1 and (sample != sample[0]).any():
                pairs[indices[0]] = found[0]
            elif found:
                ties.append((found, indices))
    order = trusted_order(saved, present, pairs, in_model)
    pairs |= _pair_by_layer(saved, present, pairs, ties)
    for found, indices in ties:
        taken = set(pairs.values())
        rest = (
            {i: saved[i] for i in found if i not in taken},
            {i: present[i] for i in indices if i not in pairs},
        )
        pairs |= pair_by_name(*rest, order)
    return pairs


def _layers(side: Names) -> dict[int, Hashable]:
    """A key for each variable's layer. The third of four "dense/bias" shares one with the third of four kernels."""
    by_stem = grouped(
        (index, side[index].stem) for index in sorted(side, key=lambda index: side[index].rank)
    )
    return {
        index: (str(stem).rpartition("/")[0], place, len(indices))
        for stem, indices in by_stem.items()
        if "/" in str(stem)
        for place, index in enumerate(indices)
    }


def _pair_by_layer(
    saved: Names, present: Names, certain: Pairs, ties: list[tuple[list[int], list[int]]]
) -> Pairs:
    """Tells equal variables apart by their layers' others, as two biases of zeros by their kernels."""
    theirs, ours = _layers(saved), _layers(present)
    same_layer = {ours[i]: theirs[j] for i, j in certain.items() if i in ours and j in theirs}
    pairs: Pairs = {}
    for found, indices in ties:
        candidates = {(theirs[j], saved[j].stem): j for j in found if j in theirs}
        for index in indices:
            wanted = (same_layer.get(ours.get(index)), present[index].stem)
            if wanted in candidates:
                pairs[index] = candidates.pop(wanted)
    return pairs
