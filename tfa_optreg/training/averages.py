"""Averaged weights: those of MovingAverage, SWA, `use_ema` and the schedule-free rules."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

from tfa_optreg import hosts, ops
from tfa_optreg.hosts import holders
from tfa_optreg.protocols import Model, Optimizer, Variable, is_variable
from tfa_optreg.steppers import averages, outside_changes
from tfa_optreg.steppers.base import Stepper
from tfa_optreg.steppers.node import Node

ModelOrVariables = Model | Iterable[Variable]


@contextlib.contextmanager
def averaged_weights(model: ModelOrVariables, optimizer: Optimizer | None = None) -> Iterator[None]:
    """A context in which a model has its averaged weights. The trained ones come back exactly.

    Args:
        model: A Keras model, or a list of variables.
        optimizer: An averaging wrapper, a schedule-free optimizer, or one with `use_ema`. Defaults
            to all that the model holds.
    """
    roots = roots_with_averages(model, optimizer)
    if hosts.in_v1_graph():
        raise RuntimeError(
            "averaged_weights needs eager execution. In a v1 graph, run assign_average_vars."
        )
    weights = _trainable_weights(model)
    with _put_back_afterwards(roots, weights):
        assign_averages(roots, weights)
        yield


@contextlib.contextmanager
def at_evaluation_point(model: Model) -> Iterator[None]:
    """A scope in which a model's schedule-free optimizers show their evaluation weights."""
    roots = [root for root in holders.steppers_of(model) if averages.schedule_free(root)]
    if not roots or not roots[0].runtime.is_eager():
        yield
        return
    roots[0].host.sync(model)
    moving = [root for root in roots if not averages.is_at_evaluation_point(root)]
    weights = [weight for root in moving for weight in root.state.unretired_variables()]
    with _put_back_afterwards(moving, weights):
        for root in moving:
            averages.to_evaluation_point(root)
        yield


@contextlib.contextmanager
def _put_back_afterwards(roots: Sequence[Node], weights: list[Variable]) -> Iterator[None]:
    steppers = [root for root in roots if isinstance(root, Stepper)]
    for root in steppers:
        outside_changes.notice(root)  # Now, since it may reset the flags that are about to be kept.
    changing = weights + [flag for root in steppers for flag in _mode_flags(root)]
    values = [roots[0].runtime.numpy(variable) for variable in changing]
    try:
        yield
    finally:
        for variable, value in zip(changing, values, strict=True):
            variable.assign(value)


def roots_with_averages(model: ModelOrVariables, optimizer: Optimizer | None = None) -> list[Node]:
    """The given optimizer, or else the outermost that the model holds. Raises if none averages."""
    roots = outermost_nodes(model, optimizer)
    if not any(root.has_averages() for root in roots):
        subject = " or ".join(root.kind for root in roots) or "This model"
        raise TypeError(
            f"{subject} keeps no averaged weights. "
            "Use MovingAverage, SWA, a schedule-free optimizer or use_ema=True."
        )
    return roots


def assign_averages(roots: Sequence[Node], variables: Sequence[Variable]) -> None:
    """Puts the outermost averages into the variables."""
    for root in roots:
        if root.has_averages():
            root.assign_averages(variables)


def outermost_nodes(model: ModelOrVariables, given: Optimizer | None = None) -> list[Node]:
    """Those of the given optimizer or else of the model, with any loaded state in place."""
    optimizers = holders.optimizers_of(model) if given is None else holders.optimizers_in(given)
    trains_all = len(optimizers) == 1 and getattr(model, "built", True)
    trained = _trainable_weights(model) if trains_all else []
    nodes = [holders.node_of(optimizer, trained) for optimizer in optimizers]
    everywhere = [part for node in nodes for part in node.tree()]
    inner_ids = {id(inner.optimizer) for part in everywhere for inner in part.inners}
    pairs = zip(nodes, optimizers, strict=True)
    return [node for node, optimizer in pairs if id(optimizer) not in inner_ids]


def _trainable_weights(model: ModelOrVariables) -> list[Variable]:
    weights: Iterable[Variable] = getattr(model, "trainable_variables", model)  # type: ignore[arg-type]
    return [weight for weight in weights if is_variable(weight)]


def _mode_flags(root: Stepper) -> list[Variable]:
    """The scalar slots in which schedule-free rules note at which point each weight is."""
    state = [each for stepper in averages.schedule_free(root) for each in stepper.state_variables()]
    owned = [listed.variable for listed in state if listed.owner is not None]
    return [variable for variable in owned if not ops.shape(variable)]
