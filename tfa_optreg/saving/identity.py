"""Finds saved variables among present ones.

Automatic names shift and paths repeat, so a variable's values count first, and its name second.
"""

import enum
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from tfa_optreg import ops
from tfa_optreg.parts.paths import (
    Lookalikes,
    Pairs,
    lookalikes,
    numbered_parts,
    pair_in_order,
    path_of,
    stem_of,
)
from tfa_optreg.protocols import Variable


class Description(NamedTuple):
    """What stays of a variable when automatic names shift. A manifest holds it as a list.

    Attributes:
        stem: See `paths.stem_of`.
        name_order: Its position when all variables are sorted by the numbers in their names.
        is_idle: Whether it had state but was not being trained: frozen, or in another model.
    """

    stem: str
    name_order: int
    shape: tuple[int, ...] = ()
    is_idle: bool = False


# Of some or all variables of one side, the saved or the present, by their indices.
Descriptions: TypeAlias = Mapping[int, Description]


def describe(paths: Sequence[str], shapes: Sequence[tuple[int, ...]]) -> list[Description]:
    indices = range(len(paths))
    by_name = sorted(indices, key=lambda index: numbered_parts(paths[index])[::-1])
    name_order = {index: position for position, index in enumerate(by_name)}
    return [Description(stem_of(paths[i]), name_order[i], shapes[i]) for i in indices]


def describe_variables(variables: Sequence[Variable]) -> list[Description]:
    return describe(list(map(path_of, variables)), list(map(ops.shape, variables)))


# By names


class Order(enum.Enum):
    """What can be trusted to tell apart variables that have one stem and shape."""

    NAMES = enum.auto()  # The numbers in their names, which follow the making of the layers.
    INDICES = enum.auto()  # Their positions in the list, which follow a model's structure.
    NOTHING = enum.auto()


def trusted_order(
    saved: Descriptions, present: Descriptions, certain: Pairs, in_model: bool
) -> Order:
    """An order that no certain pair speaks against. In a model, structure counts before names."""
    indices_agree = _is_rising([certain[index] for index in sorted(certain)])
    paired = {index: present[index] for index in certain}
    names_agree = all(
        _is_rising([saved[certain[index]].name_order for index in group])
        for group in _same_stem_and_shape(paired, Order.NAMES).values()
    )
    if indices_agree and (in_model or not names_agree):
        return Order.INDICES
    return Order.NAMES if names_agree else Order.NOTHING


def pair_by_name(saved: Descriptions, present: Descriptions, order: Order) -> Pairs:
    """Pairs wherever both sides have equally many of one stem and shape, and the order allows."""
    present_groups = _same_stem_and_shape(present, order)
    if order is Order.NOTHING:
        present_groups = {look: group for look, group in present_groups.items() if len(group) == 1}
    pairs = pair_in_order(_same_stem_and_shape(saved, order), present_groups)
    if order is Order.INDICES and any(description.is_idle for description in saved.values()):
        # Freezing moves a variable in the list, so the names must agree too.
        by_names = pair_by_name(saved, present, Order.NAMES)
        return dict(pairs.items() & by_names.items())
    return pairs


def _same_stem_and_shape(side: Descriptions, order: Order) -> Lookalikes:
    indices = sorted(side) if order is Order.INDICES else _in_name_order(side)
    return lookalikes((index, (side[index].stem, side[index].shape)) for index in indices)


def _in_name_order(side: Descriptions) -> list[int]:
    return sorted(side, key=lambda index: side[index].name_order)


def _is_rising(numbers: list[int]) -> bool:
    return numbers == sorted(numbers)


# By values


class _Tie(NamedTuple):
    """Variables on both sides that all have one fingerprint."""

    saved: list[int]
    present: list[int]


def pair_by_value(
    saved: Descriptions,
    saved_prints: np.ndarray,
    present: Descriptions,
    present_prints: Mapping[int, np.ndarray],
    known: Pairs,
    in_model: bool,
) -> Pairs:
    """The `known` pairs, and more by fingerprints.

    `present_prints` has those of the other present variables, each in its variable's own type.
    """
    pairs = dict(known)
    ties: list[_Tie] = []
    for dtype in {own.dtype for own in present_prints.values()}:
        of_dtype = {index: own for index, own in present_prints.items() if own.dtype == dtype}
        # A weight that is loaded into a narrower type is rounded, so the saved side is too.
        free = sorted(saved.keys() - set(pairs.values()))
        rounded = {index: saved_prints[index].astype(dtype) for index in free}
        for tie in _equal_prints(saved, rounded, present, of_dtype):
            own = of_dtype[tie.present[0]]
            is_distinctive = (own != own[0]).any()  # Many variables are all zeros or all ones.
            if len(tie.saved) == len(tie.present) == 1 and is_distinctive:
                pairs[tie.present[0]] = tie.saved[0]
            else:
                ties.append(tie)

    order = trusted_order(saved, present, pairs, in_model)
    pairs |= _pair_by_layer(saved, present, pairs, ties)
    for tie in ties:
        taken = set(pairs.values())
        rest_of_saved = {index: saved[index] for index in tie.saved if index not in taken}
        rest_of_present = {index: present[index] for index in tie.present if index not in pairs}
        pairs |= pair_by_name(rest_of_saved, rest_of_present, order)
    return pairs


def _equal_prints(
    saved: Descriptions,
    saved_prints: Mapping[int, np.ndarray],
    present: Descriptions,
    present_prints: Mapping[int, np.ndarray],
) -> list[_Tie]:
    saved_groups = _same_shape_and_print(saved, saved_prints)
    ties = []
    for look, present_group in _same_shape_and_print(present, present_prints).items():
        saved_group = saved_groups.get(look, [])
        if len(saved_group) > len(present_group):
            saved_group = [index for index in saved_group if not saved[index].is_idle]
        if saved_group:
            ties.append(_Tie(saved_group, present_group))
    return ties


def _same_shape_and_print(side: Descriptions, prints: Mapping[int, np.ndarray]) -> Lookalikes:
    return lookalikes((index, (side[index].shape, own.tobytes())) for index, own in prints.items())


def _pair_by_layer(
    saved: Descriptions, present: Descriptions, certain: Pairs, ties: Sequence[_Tie]
) -> Pairs:
    """Tells equal variables apart by others of their layers, as zero biases by their kernels."""
    saved_layers = _layers(saved)
    present_layers = _layers(present)
    saved_layer_of = {
        present_layers[ours]: saved_layers[theirs]
        for ours, theirs in certain.items()
        if ours in present_layers and theirs in saved_layers
    }
    pairs: Pairs = {}
    for tie in ties:
        in_a_layer = [index for index in tie.saved if index in saved_layers]
        candidates = {(saved_layers[index], saved[index].stem): index for index in in_a_layer}
        for index in tie.present:
            wanted = (saved_layer_of.get(present_layers.get(index)), present[index].stem)
            if wanted in candidates:
                pairs[index] = candidates.pop(wanted)
    return pairs


def _layers(side: Descriptions) -> dict[int, Hashable]:
    """A key for each variable's layer, if its path names one.

    The third of four "dense/bias" gets the same key as the third of four "dense/kernel".
    """
    by_stem = lookalikes((index, side[index].stem) for index in _in_name_order(side))
    layers: dict[int, Hashable] = {}
    for stem, indices in by_stem.items():
        layer_name, has_layer, _ = str(stem).rpartition("/")
        if has_layer:
            for position, index in enumerate(indices):
                layers[index] = (layer_name, position, len(indices))
    return layers
