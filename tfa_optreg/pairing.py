"""Pairs off the things in a present list with those in a saved one, by their indices."""

import collections
from collections.abc import Hashable, Iterable, Mapping
from typing import TypeAlias

# From an index among the present things to one among the saved.
Pairs: TypeAlias = dict[int, int]

# The indices of things that look alike, by what they have in common.
Lookalikes: TypeAlias = Mapping[Hashable, list[int]]


def lookalikes(looks: Iterable[tuple[int, Hashable]]) -> Lookalikes:
    """Groups indices by their looks. Each group keeps the order in which they come."""
    groups = collections.defaultdict(list)
    for index, look in looks:
        groups[look].append(index)
    return dict(groups)


def pair_in_order(saved: Lookalikes, present: Lookalikes) -> Pairs:
    """Pairs first with first and so on, wherever both sides have equally many of one look."""
    pairs: Pairs = {}
    for look, indices in present.items():
        if len(indices) == len(saved.get(look, ())):
            pairs.update(zip(indices, saved[look], strict=True))
    return pairs
