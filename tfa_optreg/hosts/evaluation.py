"""Switching a model between the weights that it trains at and those that it is evaluated with."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import wrapt

from tfa_optreg import hosts, ops
from tfa_optreg.hosts.base import Hosted
from tfa_optreg.hosts.serialization import as_numpy
from tfa_optreg.step import tasks


def _ours(optimizer: Any) -> Iterator[Hosted]:
    """Our optimizers in a tree of wrappers, outermost first."""
    optimizer = hosts.unwrap(optimizer)
    if isinstance(optimizer, Hosted):
        yield optimizer
        for inner in optimizer._ledger.inners:
            yield from _ours(inner)


def has_averages(optimizer: Any) -> bool:
    optimizer = hosts.unwrap(optimizer)
    if isinstance(optimizer, Hosted) and (
        optimizer._has("for_evaluation") or any(map(has_averages, optimizer._ledger.inners))
    ):
        return True
    return bool(getattr(optimizer, "use_ema", False))


def require_averages(optimizer: Any) -> None:
    if not has_averages(optimizer):
        raise TypeError(
            f"{type(hosts.unwrap(optimizer)).__name__} keeps no averaged weights. "
            "Use MovingAverage, SWA, a schedule-free optimizer or use_ema=True."
        )


def assign_averages(optimizer: Any, variables: list[Any]) -> None:
    """Puts the outermost averages into the variables."""
    optimizer = hosts.unwrap(optimizer)
    if isinstance(optimizer, Hosted):
        optimizer._assign_averages(variables)
    elif getattr(optimizer, "use_ema", False) and as_numpy(optimizer.iterations):
        optimizer.finalize_variable_values(variables)


@contextlib.contextmanager
def averaged_weights(model: Any, optimizer: Any = None) -> Iterator[None]:
    """Holds the averaged weights in a model, and afterwards the trained ones again, bit for bit.

    Args:
        model: A Keras model, or a list of variables.
        optimizer: An averaging wrapper, a schedule-free optimizer or one with `use_ema`. Defaults to the model's.
    """
    optimizer = getattr(model, "optimizer", None) if optimizer is None else optimizer
    require_averages(optimizer)
    if hosts.in_v1_graph():
        raise RuntimeError("averaged_weights needs eager execution. In a v1 graph, run assign_average_vars.")
    weights = list(getattr(model, "trainable_variables", model))
    slots = [slot for ours in _ours(optimizer) if ours._has("for_training") for slot in ours._slot_variables()]
    kept = [(variable, as_numpy(variable)) for variable in weights + [slot for slot in slots if not ops.shape(slot)]]
    try:
        assign_averages(optimizer, weights)
        yield
    finally:
        for variable, value in kept:
            variable.assign(value)


def switch(optimizer: Any, task: tasks.Task) -> None:
    """Moves the weights of every schedule-free optimizer in a tree to their training or evaluation point."""
    for ours in _ours(optimizer):
        if ours._has("for_training") and ours._ledger.items and not hosts.in_v1_graph():
            ours._run(task, ours._items_of(None))


def follow_fit(host: str) -> None:
    """Lets `fit` start at the training weights and end at the evaluation weights.

    Keras tells an optimizer nothing before a fit's first gradient, so this listens where callbacks do.
    Models with other optimizers are not affected.
    """
    _listen(hosts.load(host).library.callbacks.CallbackList)


@functools.cache
def _listen(callback_list: type) -> None:
    def begin(original: Any, callbacks: Any, args: Any, kwargs: Any) -> None:
        original(*args, **kwargs)  # First, as a callback may restore a backup.
        optimizer: Any = getattr(callbacks.model, "optimizer", None)
        tree = list(_ours(optimizer))
        if any(ours._ledger.waiting for ours in tree) and any(ours._has("for_training") for ours in tree):
            optimizer.build(callbacks.model.trainable_variables)
        switch(optimizer, tasks.to_training)

    def end(original: Any, callbacks: Any, args: Any, kwargs: Any) -> None:
        switch(getattr(callbacks.model, "optimizer", None), tasks.to_evaluation)
        original(*args, **kwargs)

    wrapt.wrap_function_wrapper(callback_list, "on_train_begin", begin)
    wrapt.wrap_function_wrapper(callback_list, "on_train_end", end)
