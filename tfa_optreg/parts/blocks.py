"""Finds a model's blocks, which are of four kinds.

repeated    a layer of layers with another like it before or after: keras-hub's TransformerDecoder
residual    what a connection goes around: a block of ResNet50, whose layers are all in one list
lone        a layer that holds only residual blocks: the one decoder layer of a one-layer model
lookalike   the layers of a residual block, without its connection
"""

import collections
import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, TypeAlias

from tfa_optreg import ops
from tfa_optreg.parts.layers import Branch
from tfa_optreg.parts.wiring import Block, Graph

# The most matrices in a row that a residual block or a stem has. EfficientNet's and Inception's
# blocks have 5. A connection around more is a long one, as in a U-Net.
LONGEST_RUN = 6


class BlockFinder:
    """Tells blocks from the stages that hold several, and from the parts of one.

    Args:
        graph: The model's.
        root: Its layers.
        matrix_keys: Those of its variables whose role is "matrix".
    """

    def __init__(self, graph: Graph, root: Branch, matrix_keys: frozenset[Hashable]) -> None:
        self._graph = graph
        self._root = root
        self._matrix_keys = matrix_keys
        self._uses: dict[Hashable, list[int]] = collections.defaultdict(list)
        for index in graph.needed:
            for key in matrix_keys.intersection(graph.nodes[index].keys):
                self._uses[key].append(index)
        self._matrix_nodes = frozenset(itertools.chain(*self._uses.values()))
        self._as_blocks = {line[-1]: self._as_block(line[-1]) for line in root.descent()}

    def blocks(self, head_keys: frozenset[Hashable]) -> list[Block]:
        """They may overlap, and those that do are one level."""
        repeated = self._outermost_blocks_in(self._root, self._repeated_branches())
        residual = self._residual_blocks(repeated)
        # In a wide and deep model, the connection goes around all layers, the head among them.
        before_head = [block for block in residual if block.keys.isdisjoint(head_keys)]
        if not before_head and not repeated:
            return []
        in_layers = repeated + self._lone_blocks(repeated, residual)
        sequences = Sequences(self._graph, self._root, self._matrix_keys)
        residual = sequences.without_parts(residual)
        return in_layers + residual + sequences.lookalikes(residual, in_layers)

    # Layers of layers

    def _as_block(self, branch: Branch) -> Block:
        keys = frozenset(branch.variables)
        # Two Sequential models have nothing in common by their class alone.
        kind: Any = self._shapes(keys) if branch.is_stock else type(branch.layer)
        matrix_nodes = frozenset(index for key in keys for index in self._uses.get(key, ()))
        return Block(kind, keys, matrix_nodes)

    def _repeated_branches(self) -> set[Branch]:
        """Those of several matrices that have one of their kind before or after them."""
        by_kind = collections.defaultdict(list)
        for branch, block in self._as_blocks.items():
            is_keras_layer = branch.is_stock and not branch.is_model
            has_several_matrices = len(block.keys & self._matrix_keys) > 1
            if has_several_matrices and block.matrix_nodes and not is_keras_layer:
                by_kind[block.kind].append(branch)
        repeated = set()
        for branches in by_kind.values():
            for one, other in itertools.combinations(branches, 2):
                if self._are_in_series(self._as_blocks[one], self._as_blocks[other]):
                    repeated |= {one, other}
        return repeated

    def _outermost_blocks_in(self, branch: Branch, repeated: set[Branch]) -> list[Block]:
        inner = [
            block
            for child in branch.children
            for block in self._outermost_blocks_in(child, repeated)
        ]
        if branch not in repeated or self._is_stage(branch, inner):
            return inner
        return [self._as_blocks[branch]]

    def _is_stage(self, branch: Branch, inner: Sequence[Block]) -> bool:
        """A stage has little but repetitions. A decoder's two attention layers do not make one."""
        repetitions = self._repetitions(inner)
        in_repetitions = frozenset().union(*(block.keys for block in repetitions))
        other_matrices = self._matrix_keys.intersection(branch.variables) - in_repetitions
        return bool(repetitions) and (len(other_matrices) <= 1 or branch.is_stock)

    def _lone_blocks(self, repeated: Sequence[Block], residual: Sequence[Block]) -> list[Block]:
        """Layers that are made of different residual blocks, as a single transformer layer is."""
        found = []
        for branch, block in self._as_blocks.items():
            parts = [part for part in residual if part.keys <= block.keys]
            in_parts = frozenset().union(*(part.matrix_nodes for part in parts))
            is_all_residual = block.matrix_nodes == in_parts
            holds_repeated = any(each.keys <= block.keys for each in repeated)
            is_one_block = is_all_residual and not holds_repeated and not self._repetitions(parts)
            may_be_block = bool(parts) and is_one_block and not branch.is_model
            if may_be_block and self._is_short(block.matrix_nodes):
                found.append(block)
        return found

    # Residual connections

    def _residual_blocks(self, repeated: Sequence[Block]) -> list[Block]:
        found: list[Block] = []
        for meeting in self._graph.needed:  # An inner connection ends before an outer one.
            block = self._between_fork_and(meeting)
            if block is not None:
                inner = [each for each in (*repeated, *found) if each.keys <= block.keys]
                if not self._repetitions(inner):
                    found.append(block)
        return found

    def _between_fork_and(self, meeting: int) -> Block | None:
        """What lies on the paths that meet at a node, since they parted. None if it is no block."""
        graph = self._graph
        parents, keys = graph.nodes[meeting]
        if keys or not parents:
            return None
        common = frozenset.intersection(*(graph.upstream[parent] for parent in parents))
        if not common:
            return None
        fork = max(common)
        since_fork = graph.upstream[meeting] - graph.upstream[fork] - {meeting}
        inside = {index for index in since_fork if fork in graph.upstream[index]}
        matrix_nodes = self._matrix_nodes & inside
        has_one_exit = all(graph.consumers[index] - inside <= {meeting} for index in inside)
        if not matrix_nodes or not has_one_exit or not self._is_short(matrix_nodes):
            return None
        inner_keys = frozenset(key for index in inside for key in graph.nodes[index].keys)
        if fork not in parents and self._are_in_one_layer(inner_keys):
            return None  # As a query and a key are.
        return Block(self._shapes(inner_keys), inner_keys, matrix_nodes)

    def _are_in_one_layer(self, keys: frozenset[Hashable]) -> bool:
        holders = [branch for branch, block in self._as_blocks.items() if keys <= block.keys]
        return any(branch.is_single_layer for branch in holders)

    def _is_short(self, matrix_nodes: frozenset[int]) -> bool:
        run_up_to: dict[int, int] = {}
        for index in sorted(matrix_nodes):
            earlier = [
                run for node, run in run_up_to.items() if node in self._graph.upstream[index]
            ]
            run_up_to[index] = 1 + max(earlier, default=0)
            if run_up_to[index] > LONGEST_RUN:
                return False
        return True

    # Comparing blocks

    def _shapes(self, keys: Iterable[Hashable]) -> Hashable:
        matrices = [self._root.variables[key] for key in keys if key in self._matrix_keys]
        return tuple(sorted(map(ops.shape, matrices)))

    def _repetitions(self, blocks: Sequence[Block]) -> list[Block]:
        """Those that have one of their kind before or after them."""
        found = []
        for one, other in itertools.combinations(blocks, 2):
            if one.kind == other.kind and self._are_in_series(one, other):
                found += [one, other]
        return found

    def _are_in_series(self, one: Block, other: Block) -> bool:
        if not one.matrix_nodes.isdisjoint(other.matrix_nodes):
            return False
        upstream = self._graph.upstream
        one_is_first = not one.matrix_nodes.isdisjoint(upstream[max(other.matrix_nodes)])
        other_is_first = not other.matrix_nodes.isdisjoint(upstream[max(one.matrix_nodes)])
        return one_is_first or other_is_first


# Lookalikes
#
# In MobileNetV2 and EfficientNet, a block that changes the size has no connection around it. It is
# known by having the same layers as the blocks that do.


# For each matrix in turn, its layer's class and the size of its window.
_Kinds: TypeAlias = tuple[Hashable, ...]


class Sequences:
    """Compares blocks by the kinds of their layers, whatever their widths.

    Args:
        graph: The model's.
        root: Its layers.
        matrix_keys: Those of its variables whose role is "matrix".
    """

    def __init__(self, graph: Graph, root: Branch, matrix_keys: frozenset[Hashable]) -> None:
        self._graph = graph
        holders = root.holders()
        self._kind_at: dict[int, Hashable] = {}
        for index in graph.needed:
            for key in graph.nodes[index].keys:
                if key in matrix_keys:
                    window = ops.shape(root.variables[key])[:-2]
                    cls: type = type(holders[key].layer)
                    self._kind_at[index] = (cls, window)

    def without_parts(self, residual: Sequence[Block]) -> list[Block]:
        """Leaves out a kind that several others have inside, as a squeeze-and-excitation gate."""
        times_inside = collections.Counter(
            self._kinds(part.matrix_nodes)
            for part in residual
            if any(part.matrix_nodes < whole.matrix_nodes for whole in residual)
        )
        return [block for block in residual if times_inside[self._kinds(block.matrix_nodes)] < 2]

    def lookalikes(self, residual: Sequence[Block], others: Sequence[Block]) -> list[Block]:
        """The runs outside all these blocks that have the layers of a residual one."""
        wanted = {self._kinds(block.matrix_nodes) for block in residual}
        distinctive = [kinds for kinds in wanted if len(set(kinds)) > 1]  # Not any two Dense.
        taken = {index for block in (*residual, *others) for index in block.matrix_nodes}
        nodes = list(self._kind_at)
        found = []
        for start in range(len(nodes)):
            for kinds in sorted(distinctive, key=len, reverse=True):
                run = nodes[start : start + len(kinds)]
                if taken.isdisjoint(run) and self._kinds(run) == kinds and self._is_chain(run):
                    found.append(self._as_block(run, kinds))
                    taken.update(run)
        return found

    def _kinds(self, nodes: frozenset[int] | Sequence[int]) -> _Kinds:
        return tuple(self._kind_at[index] for index in sorted(nodes))

    def _is_chain(self, run: Sequence[int]) -> bool:
        upstream = self._graph.upstream
        return all(earlier in upstream[later] for earlier, later in itertools.pairwise(run))

    def _as_block(self, run: Sequence[int], kinds: _Kinds) -> Block:
        upstream = self._graph.upstream
        between = [index for index in upstream[run[-1]] if run[0] in upstream[index]]
        keys = frozenset(key for index in between for key in self._graph.nodes[index].keys)
        return Block(kinds, keys, frozenset(run))
