"""Finds a model's head, and numbers its levels from the stem to that head.

Levels are first numbered with gaps. A variable's depth is its level's index among those in use.
"""

import dataclasses
from collections.abc import Hashable, Iterable, Mapping, Sequence

from tfa_optreg.anatomy import Role
from tfa_optreg.hosts.reading.blocks import LONGEST_RUN
from tfa_optreg.hosts.reading.graph import Block, Graph
from tfa_optreg.hosts.reading.tree import Branch

Keys = frozenset[Hashable]


def head_of(graph: Graph, root: Branch, roles: Mapping[Hashable, Role]) -> Keys:
    """The last matrices before each output, with what their layers use from there on."""
    layer_of = root.holders()
    head: set[Hashable] = set()
    for output in graph.outputs:
        for last in _last_products(graph, output, roles):
            matrices = [key for key in graph.nodes[last].keys if roles[key] == "matrix"]
            layers = {layer_of[key] for key in matrices}
            later = [node for node in graph.upstream[output] if last in graph.upstream[node]]
            used = [key for node in later for key in graph.nodes[node].keys]
            head.update(key for key in used if layer_of[key] in layers)
    return frozenset(key for key in head if roles[key] != "embedding")


def _last_products(graph: Graph, output: int, roles: Mapping[Hashable, Role]) -> list[int]:
    """The uses of a matrix or a tied embedding that no other follows on the way to an output."""
    products = [
        node
        for node in graph.upstream[output]
        if any(roles[key] in ("matrix", "embedding") for key in graph.nodes[node].keys)
    ]
    followed = frozenset().union(*(graph.upstream[node] - {node} for node in products))
    return [node for node in products if node not in followed]


@dataclasses.dataclass(eq=False)
class _Unit:
    """Variables that share their level: a block, or a layer that is in none.

    Attributes:
        feeders: The units that it depends on, of those that are first used before it.
    """

    keys: Keys
    is_block: bool = False
    feeders: set["_Unit"] = dataclasses.field(default_factory=set)


def depths_of(
    graph: Graph, root: Branch, roles: Mapping[Hashable, Role], blocks: Sequence[Block], head: Keys
) -> dict[Hashable, int]:
    """The depth of each variable that an output depends on."""
    units = _in_order_of_use(graph, _units(root, blocks))
    head_level = len(units)  # Higher than any other.
    levels: dict[_Unit, int] = {}
    for unit in units:
        unit_roles = {roles[key] for key in unit.keys}
        # An untied embedding's layer also holds the last matrix, but as a layer it comes first.
        is_head = not (unit.is_block or unit.keys.isdisjoint(head) or "embedding" in unit_roles)
        fed_by = [levels[feeder] for feeder in unit.feeders]
        levels[unit] = head_level if is_head else _level_of(unit, unit_roles, fed_by, head_level)

    levels = _with_one_stem(levels)
    by_key = {key: levels[unit] for unit in units for key in unit.keys}
    in_blocks = frozenset().union(*(block.keys for block in blocks))
    by_key |= dict.fromkeys(head - in_blocks, head_level)
    depth_of_level = {level: depth for depth, level in enumerate(sorted(set(by_key.values())))}
    return {key: depth_of_level[level] for key, level in by_key.items()}


def _level_of(unit: _Unit, roles: set[Role], fed_by: Sequence[int], head_level: int) -> int:
    """A matrix begins a new level. A table or a norm joins the last one that feeds it."""
    is_table = "embedding" in roles and not unit.is_block
    if is_table:
        return max([*fed_by, 0])
    if "matrix" not in roles:
        return max(fed_by, default=-1)
    # An output from the middle of a model does not end the count for what follows it.
    below_head = [level for level in fed_by if level < head_level]
    return max(below_head, default=-1) + 1


def _with_one_stem(levels: Mapping[_Unit, int]) -> dict[_Unit, int]:
    """In a model that is made of blocks, all before the first is one level."""
    of_blocks = [level for unit, level in levels.items() if unit.is_block]
    # A U-Net has one block, at its bottom, and a long run before the blocks is a plain stack.
    has_stem = len(of_blocks) > 1 and min(of_blocks) <= LONGEST_RUN
    stem_level = max(min(of_blocks) - 1, 0) if has_stem else 0
    return {unit: max(level, stem_level) for unit, level in levels.items()}


def _units(root: Branch, blocks: Sequence[Block]) -> dict[Hashable, _Unit]:
    """Each variable's unit, by its key."""
    unit_of = {key: _Unit(frozenset([key])) for key in root.variables}

    def join(keys: Iterable[Hashable], is_block: bool) -> None:
        parts = {unit_of[key] for key in keys}
        joined = _Unit(frozenset().union(*(part.keys for part in parts)), is_block)
        unit_of.update(dict.fromkeys(joined.keys, joined))

    for *_, branch in root.descent():
        if branch.is_single_layer:
            join(branch.variables, is_block=False)
    for block in blocks:
        join(block.keys, is_block=True)
    return unit_of


def _in_order_of_use(graph: Graph, unit_of: Mapping[Hashable, _Unit]) -> list[_Unit]:
    """The units that an output depends on, with their feeders filled in."""
    first_use: dict[_Unit, int] = {}
    behind: dict[int, set[_Unit]] = {}
    for index in graph.needed:
        parents, keys = graph.nodes[index]
        arriving: set[_Unit] = set().union(*(behind[parent] for parent in parents))
        used = {unit_of[key] for key in keys}
        for unit in used:
            first_use.setdefault(unit, index)
            unit.feeders.update(each for each in arriving if first_use[each] < first_use[unit])
        behind[index] = arriving | used
    return list(first_use)
