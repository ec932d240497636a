"""A model's layers as a tree, with the variables that each holds."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

from tfa_optreg.protocols import Variable, is_variable

if TYPE_CHECKING:
    from tfa_optreg.backends.base import Backend

# A layer of either Keras, with the attributes that only some classes have.
ApiLayer: TypeAlias = Any


class Network(NamedTuple):
    """A Functional model's tensors, and Keras's node for each call, from the inputs onward."""

    inputs: Sequence[Any]
    nodes: Sequence[Any]
    outputs: Sequence[Any]


class ModelHost(Protocol):
    """The part of a `KerasHost` that reading a model needs."""

    library: ModuleType
    backend: Backend

    def is_stock(self, class_or_function: Callable[..., object]) -> bool: ...

    def layers(self, model: ApiLayer) -> list[ApiLayer]: ...

    def inner_layers(self, layer: ApiLayer) -> list[ApiLayer]: ...

    def network_of(self, layer: ApiLayer) -> Network | None: ...


@dataclasses.dataclass(eq=False)
class Branch:
    """A layer and all inside it.

    Attributes:
        own: The variables that no layer inside it holds, by their keys.
        children: The layers directly inside it that have variables, in the order of their making.
        variables: Its own and theirs.
        is_stock: Whether Keras itself defines its class.
        is_model: Whether it is a model.
    """

    layer: ApiLayer
    own: dict[Hashable, Variable]
    children: list[Branch]
    variables: dict[Hashable, Variable]
    is_stock: bool
    is_model: bool

    @property
    def is_single_layer(self) -> bool:
        """True also for Keras's attention, recurrent and wrapper layers, which hold others."""
        if not self.children:
            return True
        holds_layers = all(child.is_single_layer and not child.is_model for child in self.children)
        return self.is_stock and not self.is_model and holds_layers

    def holders(self) -> dict[Hashable, Branch]:
        """For each variable in here, the innermost branch that has it."""
        return {key: line[-1] for line in self.descent() for key in line[-1].own}

    def descent(self, outer: tuple[Branch, ...] = ()) -> Iterator[tuple[Branch, ...]]:
        """For this branch and each inside it, the branches from here down to that one."""
        line = (*outer, self)
        yield line
        for child in self.children:
            yield from child.descent(line)


def tree_of(host: ModelHost, model: ApiLayer) -> Branch:
    """A layer that is shared has one branch, under each of its holders."""
    branches: dict[int, Branch] = {}
    entered: set[int] = set()

    def branch_of(layer: ApiLayer) -> Branch:
        entered.add(id(layer))
        children = []
        for child in host.inner_layers(layer):
            if id(child) not in entered:
                branches[id(child)] = branch_of(child)
            # A layer that refers back to one around it finds no branch yet.
            if id(child) in branches and branches[id(child)].variables:
                children.append(branches[id(child)])
        return _branch(host, layer, children)

    return branch_of(model)


def _branch(host: ModelHost, layer: ApiLayer, children: list[Branch]) -> Branch:
    inner = {key: variable for child in children for key, variable in child.variables.items()}
    # Keras 2 refuses to list the weights of a model that is not built.
    weights = filter(is_variable, layer.weights) if layer.built else ()
    by_key = {host.backend.key(weight): weight for weight in weights}
    own = {key: weight for key, weight in by_key.items() if key not in inner}
    is_model = isinstance(layer, host.library.Model)
    return Branch(layer, own, children, own | inner, host.is_stock(type(layer)), is_model)
