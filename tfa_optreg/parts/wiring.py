"""How values flow through a model.

A Functional model knows its own calls, and a subclass's `call` is traced.
"""

import functools
import itertools
import warnings
from collections.abc import Hashable, Iterable, Iterator, Sequence, Set
from typing import Any, NamedTuple, TypeAlias

from tfa_optreg import ops
from tfa_optreg.parts import calls
from tfa_optreg.parts.calls import Call, Tensor, Trace
from tfa_optreg.parts.layers import ApiLayer, Branch, ModelHost, Network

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


# Following the calls


class _Flow(NamedTuple):
    """What is known of a tensor in a trace.

    Attributes:
        has_data: Whether it depends on the call's inputs.
        keys: If it does not, those of the variables that it is computed from.
    """

    has_data: bool = False
    origin: Origin = None
    keys: frozenset[Hashable] = frozenset()


class Wiring:
    """Follows a forward pass through the layers, and adds each to the graph.

    Attributes:
        untraced: The layers whose `call` could not be traced, each with the reason. The layers in
            them are taken to run in the order of their making.
    """

    def __init__(self, host: ModelHost, root: Branch) -> None:
        self.graph = Graph()
        self.untraced: list[tuple[Branch, str]] = []
        self._host = host
        self._branches = {id(line[-1].layer): line[-1] for line in root.descent()}
        outputs = self._through(root, origins=None, call=None)
        self.graph.outputs = [output for output in outputs if output is not None]

    def _through(
        self, branch: Branch, origins: Sequence[Origin] | None, call: Call | None
    ) -> list[Origin]:
        """The origins of a layer's outputs, from those of its inputs.

        The outermost model is given no list of origins, since its inputs become new nodes.
        """
        if branch.is_single_layer:
            return [self.graph.origin_of(origins or (), list(branch.variables))]
        network = self._host.network_of(branch.layer)
        if network is not None:
            return self._through_network(network, origins)
        if isinstance(branch.layer, self._host.library.Sequential):
            return self._in_order_of_making(branch, origins)
        if _has_no_call(self._host, branch):  # Each part is then a model of its own.
            parts = [self._through(child, origins, call=None) for child in branch.children]
            return list(itertools.chain(*parts))
        trace = _trace_or_problem(self._host, branch, call)
        if isinstance(trace, str):
            self.untraced.append((branch, trace))
            return self._in_order_of_making(branch, origins)
        return self._through_trace(branch, trace, origins)

    def _one_origin_each(self, count: int, origins: Sequence[Origin] | None) -> Sequence[Origin]:
        """One origin for each of some tensors. Where they do not pair off, each has them all."""
        if origins is None:
            return [self.graph.add_input() for _ in range(count)]
        return origins if len(origins) == count else [self.graph.origin_of(origins)] * count

    def _in_order_of_making(self, branch: Branch, origins: Sequence[Origin] | None) -> list[Origin]:
        origin = self.graph.origin_of(self._one_origin_each(1, origins), list(branch.own))
        for child in branch.children:
            origin = self.graph.origin_of(self._through(child, [origin], call=None))
        return [origin]

    # Functional and Sequential models

    def _through_network(self, network: Network, origins: Sequence[Origin] | None) -> list[Origin]:
        origin_by_id: dict[int, Origin] = {}

        def note(tensors: Sequence[Any], found: Sequence[Origin] | None) -> None:
            paired = self._one_origin_each(len(tensors), found)
            for tensor, origin in zip(tensors, paired, strict=True):
                is_discrete = Tensor.of(None, ops.dtype(tensor)).is_discrete
                origin_by_id[id(tensor)] = None if is_discrete else origin

        note(network.inputs, origins)
        for node in network.nodes:
            layer, call = _layer_and_call(node)
            found = [origin_by_id.get(id(tensor)) for tensor in call.tensors()]
            if id(layer) in self._branches:
                found = self._through(self._branches[id(layer)], found, call)
            else:
                found = [self.graph.origin_of(found)]
            outputs = calls.leaves(node.outputs)
            note([tensor for tensor in outputs if hasattr(tensor, "dtype")], found)
        return [origin_by_id.get(id(tensor)) for tensor in network.outputs]

    # Subclasses

    def _through_trace(
        self, branch: Branch, trace: Trace, origins: Sequence[Origin] | None
    ) -> list[Origin]:
        flows: dict[Hashable, _Flow] = {}
        for key, tensor in trace.variables.items():
            flows[tensor.label] = _Flow(keys=frozenset([key]))
        entering = self._one_origin_each(len(trace.inputs), origins)
        for tensor, origin in zip(trace.inputs, entering, strict=True):
            flows[tensor.label] = _Flow(True, None if tensor.is_discrete else origin)

        for operation in trace.operations:
            taken = [flows[tensor.label] for tensor in operation.inputs if tensor.label in flows]
            if taken and operation.outputs:
                flow = self._combined(branch, taken)
                for tensor in operation.outputs:
                    # A quantized kernel is discrete too, and stays a variable until it meets data.
                    carries_no_origin = tensor.is_discrete and flow.has_data
                    flows[tensor.label] = _Flow(True) if carries_no_origin else flow
        return [flows.get(tensor.label, _Flow()).origin for tensor in trace.outputs]

    def _combined(self, branch: Branch, taken: Sequence[_Flow]) -> _Flow:
        """A variable counts as used where it first meets the data."""
        keys = frozenset().union(*(flow.keys for flow in taken))
        if not any(flow.has_data for flow in taken):
            return _Flow(keys=keys)
        origins = [flow.origin for flow in taken]
        # One operation, such as a loop, may use several layers. They then follow one another.
        for of_one_layer in _by_layer(branch, keys):
            origins = [self.graph.origin_of(origins, of_one_layer)]
        return _Flow(True, self.graph.origin_of(origins))


def traces_around(
    host: ModelHost, branch: Branch, keys: Set[Hashable], call: Call | None = None
) -> Iterator[Trace]:
    """Those of the outermost calls that can be traced, and that hold any of these variables."""
    if keys.isdisjoint(branch.variables):
        return
    network = host.network_of(branch.layer)
    is_only_a_holder = isinstance(branch.layer, host.library.Sequential) or network is not None
    if not is_only_a_holder and not _has_no_call(host, branch):
        trace = _trace_or_problem(host, branch, call)
        if not isinstance(trace, str):
            yield trace
            return
    called = [] if network is None else list(map(_layer_and_call, network.nodes))
    call_by_id = {id(layer): its_call for layer, its_call in called}
    for child in branch.children:
        yield from traces_around(host, child, keys, call_by_id.get(id(child.layer)))


def _has_no_call(host: ModelHost, branch: Branch) -> bool:
    """As a GAN."""
    return branch.is_model and host.is_stock(type(branch.layer).call)


def _trace_or_problem(host: ModelHost, branch: Branch, call: Call | None) -> Trace | str:
    layers = host.layers(branch.layer)
    problem = "its inputs are not known"
    likely = [call] if call is not None else calls.as_when_built(branch.layer)
    for attempt in [*map(Call.in_training, likely), *likely]:
        for specs in attempt.specs_to_try():
            try:
                with warnings.catch_warnings(), calls.keeping_tensors(layers):
                    warnings.simplefilter("ignore")  # The model's own calls give them too.
                    trace = host.backend.trace(host.library, branch, attempt, specs)
                return trace
            except Exception as error:  # A user's `call` can raise anything.
                problem = f"it raised {type(error).__name__}"
    return problem


def _by_layer(branch: Branch, keys: frozenset[Hashable]) -> Iterable[list[Hashable]]:
    own = [key for key in branch.own if key in keys]
    if own:
        yield own
    for child in branch.children:
        if not keys.isdisjoint(child.variables):
            yield from _by_layer(child, keys)


def _layer_and_call(node: Any) -> tuple[ApiLayer, Call]:
    """What one node of a Functional model calls, in Keras 3 or in Keras 2."""
    if hasattr(node, "operation"):
        return node.operation, Call(node.arguments.args, node.arguments.kwargs)
    return node.layer, Call(node.call_args, node.call_kwargs)
