"""Follows a model's calls. A Functional model knows its own, and a subclass's `call` is traced."""

import importlib
import itertools
import warnings
from collections.abc import Hashable, Iterable, Iterator, Sequence, Set
from typing import Any, NamedTuple

from tfa_optreg import ops
from tfa_optreg.hosts.reading import calls
from tfa_optreg.hosts.reading.calls import Call
from tfa_optreg.hosts.reading.graph import Graph, Origin
from tfa_optreg.hosts.reading.traces.base import Tensor, Trace
from tfa_optreg.hosts.reading.tree import ApiLayer, Branch, ModelHost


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
        network = _network_of(branch.layer)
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

    def _through_network(self, network: Any, origins: Sequence[Origin] | None) -> list[Origin]:
        origin_by_id: dict[int, Origin] = {}

        def note(tensors: Sequence[Any], found: Sequence[Origin] | None) -> None:
            paired = self._one_origin_each(len(tensors), found)
            for tensor, origin in zip(tensors, paired, strict=True):
                is_discrete = Tensor.of(None, ops.dtype(tensor)).is_discrete
                origin_by_id[id(tensor)] = None if is_discrete else origin

        note(network.inputs, origins)
        for _, nodes in sorted(network._nodes_by_depth.items(), reverse=True):
            for node in nodes:
                if not node.is_input:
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
    network = _network_of(branch.layer)
    is_only_a_holder = isinstance(branch.layer, host.library.Sequential) or network is not None
    if not is_only_a_holder and not _has_no_call(host, branch):
        trace = _trace_or_problem(host, branch, call)
        if not isinstance(trace, str):
            yield trace
            return
    nodes = itertools.chain(*network._nodes_by_depth.values()) if network is not None else ()
    called = [_layer_and_call(node) for node in nodes if not node.is_input]
    call_by_id = {id(layer): its_call for layer, its_call in called}
    for child in branch.children:
        yield from traces_around(host, child, keys, call_by_id.get(id(child.layer)))


def _network_of(layer: ApiLayer) -> Any:
    """The Functional model that a layer is or, as a Sequential of Keras 3, has inside."""
    network = getattr(layer, "_functional", None) or layer
    return network if getattr(network, "_nodes_by_depth", None) else None


def _has_no_call(host: ModelHost, branch: Branch) -> bool:
    """As a GAN."""
    return branch.is_model and host.is_stock(type(branch.layer).call)


def _trace_or_problem(host: ModelHost, branch: Branch, call: Call | None) -> Trace | str:
    backend = host.library.backend.backend()
    problem = "its inputs are not known"
    likely = [call] if call is not None else calls.as_when_built(branch.layer)
    for attempt in [*map(Call.in_training, likely), *likely]:
        for specs in attempt.specs_to_try():
            try:
                with warnings.catch_warnings(), calls.keeping_tensors(branch.layer):
                    warnings.simplefilter("ignore")  # The model's own calls give them too.
                    tracer = importlib.import_module(f"{__package__}.traces.{backend}")
                    trace: Trace = tracer.trace(host.library, branch, attempt, specs)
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
