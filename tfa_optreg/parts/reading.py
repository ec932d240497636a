"""Reads each variable's `Anatomy` from a model of either Keras. Start at `read_anatomy`."""

import collections
import dataclasses
import itertools
import warnings
import weakref
from collections.abc import Hashable, Iterable, Iterator, Mapping, MutableMapping, Sequence

from tfa_optreg.parts import roles
from tfa_optreg.parts.anatomy import Anatomy, Position, Role, as_learned_input
from tfa_optreg.parts.blocks import LONGEST_RUN, BlockFinder
from tfa_optreg.parts.layers import Branch, ModelHost, tree_of
from tfa_optreg.parts.wiring import Block, Graph, Wiring, traces_around
from tfa_optreg.protocols import Layer, Model, Variable

# The head, and the levels from the stem to it
#
# Levels are first numbered with gaps. A variable's depth is its level's index among those in use.


Keys = frozenset[Hashable]


def _head_of(graph: Graph, root: Branch, roles: Mapping[Hashable, Role]) -> Keys:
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


def _depths_of(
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


# The whole model


# Finding these may trace a model, so they are kept while it has the same variables.
_answers: MutableMapping[Model, dict[Hashable, frozenset[Hashable]]] = weakref.WeakKeyDictionary()
_positions: weakref.WeakKeyDictionary[Model, dict[Hashable, Position]] = weakref.WeakKeyDictionary()


def read_anatomy(host: ModelHost, model: Model) -> dict[Hashable, Anatomy]:
    """By the variables' keys. It keeps neither the model nor a variable alive."""
    found = _without_positions(host, tree_of(host, model))
    if found.keys() != _positions.get(model, found).keys():
        del _positions[model]
    reference = weakref.ref(model)
    return {
        key: dataclasses.replace(each, locate=_Locator(host, reference, key))
        for key, each in found.items()
    }


def holders_by_depth(host: ModelHost, model: Model) -> list[list[Layer | Variable]]:
    """For each level, the largest layers that lie within it, and the variables outside those.

    So a variable that a layer gets later, as a LoRA factor, is in that layer's level.
    """
    depth_of = {key: each.depth for key, each in read_anatomy(host, model).items()}
    by_depth: dict[int, dict[int, Layer | Variable]] = collections.defaultdict(dict)
    for holder, depth in _holders_inside(tree_of(host, model), depth_of):
        if depth is not None:
            by_depth[depth][id(holder)] = holder  # A shared layer is met more than once.
    return [list(by_depth[depth].values()) for depth in sorted(by_depth)]


def _holders_inside(
    branch: Branch, depth_of: Mapping[Hashable, int | None]
) -> Iterator[tuple[Layer | Variable, int | None]]:
    for key, variable in branch.own.items():
        yield variable, depth_of[key]
    for child in branch.children:
        depths = {depth_of[key] for key in child.variables} - {None}
        if len(depths) == 1:
            yield child.layer, depths.pop()
        else:
            yield from _holders_inside(child, depth_of)


def _without_positions(host: ModelHost, root: Branch) -> dict[Hashable, Anatomy]:
    found: dict[Hashable, Anatomy] = {}
    in_doubt: set[Hashable] = set()
    for line in root.descent():
        holder = line[-1]
        classes = tuple(type(branch.layer) for branch in line)
        for key, variable in holder.own.items():
            if key not in found:
                told = roles.read_variable(host.library, holder.layer, variable)
                found[key] = dataclasses.replace(told, layers=classes)
                if roles.is_in_doubt(holder.layer, variable, told):
                    in_doubt.add(key)
    kernels = {key for key, each in found.items() if each.role == "matrix"} - in_doubt
    for key in _learned_inputs(host, root, frozenset(in_doubt), kernels):
        found[key] = as_learned_input(found[key])
    return found


def _learned_inputs(
    host: ModelHost, root: Branch, in_doubt: frozenset[Hashable], kernels: set[Hashable]
) -> frozenset[Hashable]:
    """Those of the variables in doubt that the model's calls show to be no matrices."""
    # A model may be asked before it has ever been called, when it cannot be traced yet.
    question = (in_doubt, root.layer.built)
    answers = _answers.setdefault(root.layer, {})
    if question not in answers:
        traces = traces_around(host, root, in_doubt)
        found = [roles.never_multiplied(trace, kernels) for trace in traces]
        answers[question] = in_doubt.intersection(itertools.chain(*found))
    return answers[question]


def _role_for_position(record: Anatomy) -> Role:
    """Unlike a tied embedding, a learned input cannot take the place of a head."""
    return "other" if record.is_learned_input else record.role


@dataclasses.dataclass(frozen=True)
class _Locator:
    """Gives one variable's position when it is called."""

    host: ModelHost
    model: weakref.ref[Model]
    key: Hashable

    def __call__(self) -> Position:
        model = self.model()
        if model is None:
            raise ValueError("The model no longer exists, so its head and blocks cannot be found.")
        if self.key not in _positions.get(model, ()):
            _positions[model] = _find_positions(self.host, tree_of(self.host, model))
        return _positions[model][self.key]


def _find_positions(host: ModelHost, root: Branch) -> dict[Hashable, Position]:
    records = _without_positions(host, root)
    role_of = {key: _role_for_position(each) for key, each in records.items()}
    matrices = frozenset(key for key, role in role_of.items() if role == "matrix")
    wiring = Wiring(host, root)
    head = _head_of(wiring.graph, root, role_of)
    blocks = BlockFinder(wiring.graph, root, matrices).blocks(head)
    depths = _depths_of(wiring.graph, root, role_of, blocks, head)
    _warn_of_guesses(dict(wiring.untraced), blocks, matrices)
    return {key: Position(key in head, depths.get(key)) for key in root.variables}


def _warn_of_guesses(
    untraced: Mapping[Branch, str], blocks: Sequence[Block], matrices: frozenset[Hashable]
) -> None:
    """The order does not matter inside a block, or among fewer than two matrices."""
    for branch, problem in untraced.items():
        is_in_block = any(block.keys.issuperset(branch.variables) for block in blocks)
        if not is_in_block and len(matrices.intersection(branch.variables)) > 1:
            warnings.warn(
                f"The call of {branch.layer.name!r} cannot be traced, because {problem}. For the "
                "head and the depths, its layers are taken to run in the order in which they were "
                "made. Check tfa.anatomy_of(model), or give the layers themselves.",
                stacklevel=2,
            )
