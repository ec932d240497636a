"""A variable's path, such as "block_2/dense_1/kernel", and what of it is the same in every run.

Keras numbers the layers that no one has named, in the order in which a process makes them. So the
numbers in a path shift when a model is built again.
"""

import collections
import re
from collections.abc import Hashable, Iterable, Mapping
from typing import TypeAlias

from tfa_optreg.protocols import Variable


def path_of(variable: Variable) -> str:
    """Keras 3's path, or TensorFlow's name without ":0"."""
    return str(getattr(variable, "path", None) or variable.name.removesuffix(":0"))


def path_of_whole(variable: Variable) -> str:
    """For a shard, such as "dense/bias/part_0", that of its variable. Otherwise `path_of`."""
    return re.sub(r"/part_\d+$", "", path_of(variable))


def split_number(part: str) -> tuple[str, int]:
    """("dense", 3) for "dense_3", and ("dense", 0) for "dense"."""
    found = re.fullmatch(r"(.*)_(\d+)", part)
    return (found[1], int(found[2])) if found else (part, 0)


def numbered_parts(path: str) -> list[tuple[str, int]]:
    return [split_number(part) for part in path.split("/")]


def stem_of(path: str) -> str:
    """The layer's and the variable's names without their numbers, such as "dense/kernel"."""
    return "/".join(name for name, _ in numbered_parts(path)[-2:])


# Pairing off the things in a present list with those in a saved one, by their indices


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
