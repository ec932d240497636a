"""Averaged weights: those of MovingAverage, SWA, `use_ema` and the schedule-free rules."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from tfa_optreg import hosts, ops
from tfa_optreg.core.node import Node
from tfa_optreg.core.stepper import Stepper
from tfa_optreg.hosts import holders
from tfa_optreg.hosts.facade import node_of


def _weights_of(model: Any) -> list[Any]:
    return [
        weight
        for weight in getattr(model, "trainable_variables", model)
        if hasattr(weight, "assign")
    ]


def nodes_of(model: Any, optimizer: Any = None) -> list[Node]:
    """The given optimizer, or else every one that the model holds, without Keras's own wrappers."""
    optimizers = (
        holders.optimizers_of(model)
        if optimizer is None
        else list(holders.optimizers_in(optimizer))
    )
    trained = _weights_of(model) if len(optimizers) == 1 and getattr(model, "built", True) else []
    nodes = [node_of(held, trained) for held in optimizers]
    inside = {
        id(inner.optimizer) for node in nodes for part in node.tree() for inner in part.inners
    }
    return [node for node, held in zip(nodes, optimizers, strict=True) if id(held) not in inside]


def require_averages(model: Any, optimizer: Any = None) -> list[Node]:
    nodes = nodes_of(model, optimizer)
    if not any(node.has_averages() for node in nodes):
        raise TypeError(
            f"{' or '.join(node.kind for node in nodes) or 'This model'} keeps no averaged weights. "
            "Use MovingAverage, SWA, a schedule-free optimizer or use_ema=True."
        )
    return nodes


def assign_averages(nodes: Sequence[Node], variables: list[Any]) -> None:
    """Puts the outermost averages into the variables."""
    for node in nodes:
        if node.has_averages():
            node.assign_averages(variables)


@contextlib.contextmanager
def averaged_weights(model: Any, optimizer: Any = None) -> Iterator[None]:
    """Holds the averaged weights in a model, and afterwards the trained ones again, bit for bit.

    Args:
        model: A Keras model, or a list of variables.
        optimizer: An averaging wrapper, a schedule-free optimizer or one with `use_ema`. Defaults to all that the
            model holds.
    """
    nodes = require_averages(model, optimizer)
    if hosts.in_v1_graph():
        raise RuntimeError(
            "averaged_weights needs eager execution. In a v1 graph, run assign_average_vars."
        )
    weights = _weights_of(model)
    switching = [
        part
        for node in nodes
        for part in node.tree()
        if isinstance(part, Stepper) and part.has("for_training")
    ]
    flags = [
        e.variable
        for part in switching
        for e in part.entries()
        if e.owner is not None and not ops.shape(e.variable)
    ]
    kept = [(variable, nodes[0].runtime.numpy(variable)) for variable in weights + flags]
    try:
        assign_averages(nodes, weights)
        yield
    finally:
        for variable, value in kept:
            variable.assign(value)
