"""Gives the anatomy of all of a model's variables."""

import collections
import dataclasses
import itertools
import warnings
import weakref
from collections.abc import Hashable, Iterator, Mapping, MutableMapping, Sequence

from tfa_optreg.anatomy import Anatomy, Position, Role, as_learned_input
from tfa_optreg.hosts.reading import levels, roles
from tfa_optreg.hosts.reading.blocks import BlockFinder
from tfa_optreg.hosts.reading.graph import Block
from tfa_optreg.hosts.reading.tree import Branch, ModelHost, tree_of
from tfa_optreg.hosts.reading.wiring import Wiring, traces_around
from tfa_optreg.protocols import Layer, Model, Variable

# Finding them may trace a model, so they are kept while it has the same variables.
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
    head = levels.head_of(wiring.graph, root, role_of)
    blocks = BlockFinder(wiring.graph, root, matrices).blocks(head)
    depths = levels.depths_of(wiring.graph, root, role_of, blocks, head)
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
