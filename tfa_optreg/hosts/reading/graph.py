"""`Graph`: how values flow through a model, with only the nodes that tell its structure."""

import functools
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

# The index of the node that a value comes from. None for a constant, an integer or a mask, whose
# paths would look like residual connections.
Origin: TypeAlias = int | None


class GraphNode(NamedTuple):
    """An input, a use of one layer's variables or, without those, a meeting of several values."""

    parents: frozenset[int]
    keys: tuple[Hashable, ...]


class Block(NamedTuple):
    """Some variables that may be one level.

    Attributes:
        kind: Equal for blocks that are repetitions of each other.
        keys: Those of its variables.
        matrix_nodes: The graph's nodes at which it uses a matrix.
    """

    kind: Hashable
    keys: frozenset[Hashable]
    matrix_nodes: frozenset[int]


class Graph:
    """Its nodes are in the order of a forward pass. Add them all before asking about them.

    Attributes:
        outputs: The nodes that give the model's outputs.
    """

    def __init__(self) -> None:
        self.nodes: list[GraphNode] = []
        self.outputs: list[int] = []

    def add_input(self) -> int:
        self.nodes.append(GraphNode(frozenset(), ()))
        return len(self.nodes) - 1

    def origin_of(self, origins: Iterable[Origin], keys: Sequence[Hashable] = ()) -> Origin:
        """The origin of what is computed from these values, and from variables with these keys.

        That is a new node, unless a single value only passes through.
        """
        parents = frozenset(origin for origin in origins if origin is not None)
        if not keys and len(parents) < 2:
            return next(iter(parents), None)
        self.nodes.append(GraphNode(parents, tuple(keys)))
        return len(self.nodes) - 1

    @functools.cached_property
    def upstream(self) -> list[frozenset[int]]:
        """For each node, all that its value depends on, and itself."""
        found: list[frozenset[int]] = []
        for index, node in enumerate(self.nodes):
            found.append(frozenset([index]).union(*(found[parent] for parent in node.parents)))
        return found

    @functools.cached_property
    def needed(self) -> list[int]:
        """The nodes that an output depends on, in order."""
        return sorted(frozenset().union(*(self.upstream[output] for output in self.outputs)))

    @functools.cached_property
    def consumers(self) -> dict[int, set[int]]:
        """For each needed node, the needed ones that take its value."""
        found: dict[int, set[int]] = {index: set() for index in self.needed}
        for index in self.needed:
            for parent in self.nodes[index].parents:
                found[parent].add(index)
        return found
