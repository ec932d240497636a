"""Compares runs of layers by their kinds, for flat models whose blocks are not all residual.

In MobileNetV2 and EfficientNet, a block that changes the size has no connection around it. It is
known by having the same layers as the blocks that do.
"""

import collections
import itertools
from collections.abc import Hashable, Sequence
from typing import TypeAlias

from tfa_optreg import ops
from tfa_optreg.hosts.reading.graph import Block, Graph
from tfa_optreg.hosts.reading.tree import Branch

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
