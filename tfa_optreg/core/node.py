"""What saving, loading and wrappers need from any optimizer, ours or a stock one."""

import enum
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tfa_optreg.core.runtime import Runtime


class Role(enum.Enum):
    """What a piece of state is. The values are part of the saved format."""

    COUNT = "count"
    RATE = "rate"
    SLOT = "slot"  # A variable's, or shared.
    TALLY = "tally"  # A variable's own count or random stream, which a load can do without.
    CHANGE = "change"  # See `Adjustable`.
    HYPER = (
        "hyper"  # An argument that a legacy optimizer keeps in a variable, outside its `weights`.
    )
    ADDED = "added"  # A subclass's.


class Entry(NamedTuple):
    role: Role
    name: str
    variable: Any
    owner: Any = None


class Node:
    """One optimizer in a tree of wrappers."""

    kind: str  # State fits only an optimizer of the same kind.
    name: str
    runtime: Runtime
    inners: Sequence["Inner"] = ()
    has_own_count = True
    counts_every_call = False  # True only where that is certain.

    @property
    def iterations(self) -> Any:
        raise NotImplementedError

    def build(self, variables: Sequence[Any]) -> None:
        """Makes the state of any variable that has none yet."""
        raise NotImplementedError

    def entries(self) -> list[Entry]:
        """This optimizer's state, without that of its inner ones."""
        raise NotImplementedError

    def reset(self, entries: Sequence[Entry]) -> None:
        """Gives these of its entries the values that they start from."""
        raise NotImplementedError

    def decay_of(self, variable: Any) -> Any:
        """A stock optimizer's weight decay for one variable."""

    def rounding_stream(self, variable: Any) -> Any:
        """The state that seeds a variable's random rounding, or None if it is not rounded at random."""

    def has_averages(self) -> bool:
        raise NotImplementedError

    def assign_averages(self, variables: Sequence[Any]) -> Any:
        """Puts the weights to evaluate with into the variables."""
        raise NotImplementedError

    def finalize(self, variables: Sequence[Any]) -> None:
        """Ends training, as Keras's `finalize_variable_values` does."""
        raise NotImplementedError

    def tree(self) -> Iterator["Node"]:
        yield self
        for inner in self.inners:
            yield from inner.node.tree()

    def all_entries(self) -> list[tuple[int, Entry]]:
        """The whole tree's state in its saved order, each entry with its optimizer's place in the tree."""
        sections = {Role.COUNT: 0, Role.RATE: 0, Role.SLOT: 1, Role.HYPER: 3}
        entries = [
            (place, entry) for place, node in enumerate(self.tree()) for entry in node.entries()
        ]
        return sorted(entries, key=lambda pair: sections.get(pair[1].role, 2))


class Inner(NamedTuple):
    """An optimizer inside another. Steps go through `apply`, its public method, which a subclass may override."""

    optimizer: Any
    node: Node
    apply: Any
