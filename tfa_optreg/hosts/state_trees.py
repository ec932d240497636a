"""Keras 3's `get_state_tree` and `set_state_tree`, by which Orbax saves from many processes.

A tree holds each of `optimizer.variables` under its path. Auto's choices go beside them.
"""

import json
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from tfa_optreg.hosts import holders
from tfa_optreg.hosts.base import ApiOptimizer, KerasHost
from tfa_optreg.hosts.facade import stepper_of, without_padding
from tfa_optreg.protocols import Model
from tfa_optreg.saving import manifest
from tfa_optreg.saving.loader import resume_plans
from tfa_optreg.step.stepper import Stepper

# Nested dicts of arrays.
Tree: TypeAlias = dict[str, Any]

_STATE = "optimizer_variables"
_PLANS = "tfa_optreg_plans"


def get(
    host: KerasHost,
    original: Callable[[Model, str], Tree],
    model: Model,
    value_format: str = "backend_tensor",
) -> Tree:
    with without_padding():
        tree = original(model, value_format)
    roots = _roots_of(model)
    plans = list(map(manifest.plans_of, roots))
    if any(plans):
        text = manifest.as_array({"plans": plans})
        holder = host.library.Variable("zeros", text.shape, "uint8", trainable=False, name=_PLANS)
        host.backend.set_value(holder, text)
        tree[_STATE][_PLANS] = text if value_format == "numpy_array" else holder.value
    return tree


def restore(original: Callable[[Model, Tree], None], model: Model, state_tree: Tree) -> None:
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
    with without_padding():
        original(model, state_tree)
    for root in roots:
        for stepper in root.steppers():
            stepper.state.note_phases()


def orbax_targets(original: Callable[..., Tree | None], /, *args: Any, **kwargs: Any) -> Any:
    """Where Orbax is to put each array. A slot that is not made yet would go to its old devices."""
    from tfa_optreg.backends.jax import layouts

    targets = original(*args, **kwargs)
    if targets is None or _STATE not in targets:
        return targets
    return targets | {_STATE: layouts.on_present_mesh(targets[_STATE])}


def _roots_of(model: Model) -> list[Stepper]:
    optimizers = holders.optimizers_in(getattr(model, "optimizer", None))
    return list(map(stepper_of, holders.ours(optimizers)))
