"""Keras 3's `get_state_tree` and `set_state_tree`, by which Orbax saves from many processes.

A tree holds each of `optimizer.variables` under its path. Auto's choices go beside them.
"""

import contextvars
import functools
import json
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from tfa_optreg.hosts import holders
from tfa_optreg.hosts.base import ApiOptimizer, KerasHost
from tfa_optreg.hosts.facade import stepper_of
from tfa_optreg.protocols import Model
from tfa_optreg.saving import manifest
from tfa_optreg.saving.loader import resume_plans
from tfa_optreg.step.state import stored
from tfa_optreg.step.stepper import Stepper

# Nested dicts of arrays.
Tree: TypeAlias = dict[str, Any]

_STATE = "optimizer_variables"
_PLANS = "tfa_optreg_plans"

# Keras gives `orbax_targets` no model, but only the tree that it has just got from one.
_is_latest_tree_ours = contextvars.ContextVar("is_latest_tree_ours", default=False)


def get_tree(
    host: KerasHost,
    original: Callable[[Model, str], Tree],
    model: Model,
    value_format: str = "backend_tensor",
) -> Tree:
    tree = original(model, value_format)
    roots = _roots_of(model)
    _is_latest_tree_ours.set(bool(roots))
    if value_format == "backend_tensor":
        for root in roots:
            _remove_padding(tree[_STATE], root)
    plans = list(map(manifest.plans_of, roots))
    if any(plans):
        text = manifest.as_array({"plans": plans})
        holder = host.library.Variable("zeros", text.shape, "uint8", trainable=False, name=_PLANS)
        host.backend.set_value(holder, text)
        tree[_STATE][_PLANS] = text if value_format == "numpy_array" else holder.value
    return tree


def _remove_padding(state: Tree, root: Stepper) -> None:
    """Such a slot goes to NumPy, because without padding each device would hold all of it."""
    slots: list[Any] = [listed.variable for _, listed in root.tree_state()]
    for slot in slots:
        if stored(slot) is not slot:
            *branches, name = slot.path.split("/")
            functools.reduce(dict.__getitem__, branches, state)[name] = root.backend.numpy(slot)


def set_tree(original: Callable[[Model, Tree], None], model: Model, state_tree: Tree) -> None:
    """The original would drop the slots that have not been made yet."""
    roots = _roots_of(model)
    if not roots or _STATE not in state_tree:
        original(model, state_tree)
        return
    text = state_tree[_STATE].get(_PLANS)
    plans = [] if text is None else json.loads(np.asarray(text, "uint8").tobytes())["plans"]
    for root, own_plans in zip(roots, plans, strict=False):
        resume_plans(root, dict(own_plans))
    optimizer: ApiOptimizer = model.optimizer
    if not optimizer.built:
        optimizer.build(model.trainable_variables)
    original(model, state_tree)
    for root in roots:
        for stepper in root.steppers():
            stepper.state.note_phases()


def orbax_targets(
    host: KerasHost, original: Callable[..., Tree], /, *args: Any, **kwargs: Any
) -> Tree:
    """Where Orbax is to put each array.

    Keras would name the devices that saved it, for a slot that is not made yet, and for every array
    if no distribution is set.
    """
    from tfa_optreg.backends.jax import layouts

    if not _is_latest_tree_ours.get():
        return original(*args, **kwargs)
    distributions = host.library.distribution
    on_one_device = distributions.DataParallel(devices=distributions.list_devices()[:1])
    with (distributions.distribution() or on_one_device).scope():
        targets: Tree = layouts.on_present_mesh(original(*args, **kwargs))
    return targets


def _roots_of(model: Model) -> list[Stepper]:
    optimizers = holders.optimizers_in(getattr(model, "optimizer", None))
    return list(map(stepper_of, holders.ours(optimizers)))
