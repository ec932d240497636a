"""The names under which TensorFlow finds an optimizer's variables, where it saves each by itself.

It does so in a v1 graph and in a SavedModel. The names are those of format 1's checkpoints.
"""

from collections.abc import Container

from tfa_optreg.paths import path_of
from tfa_optreg.protocols import Optimizer, Variable
from tfa_optreg.state.listing import Purpose
from tfa_optreg.steppers.base import Stepper
from tfa_optreg.steppers.node import Node

# The child of a keras3 or keras2 optimizer that lists its count and slots, oldest first.
LIST_BY_AGE = "_variables"

Children = dict[str, Variable | Optimizer]


def inner_names(node: Node) -> list[str]:
    """The name of each inner optimizer. Those of wrappers are Addons'."""
    if node.kind == "MultiOptimizer":
        return [f"optimizer_{index}" for index in range(len(node.inners))]
    name = "lh_base_optimizer" if node.kind == "Lookahead" else "awg_optimizer"
    return [name] * len(node.inners)


def argument_name(argument: str) -> str:
    """Checkpoints spell Yogi's `beta1` as `beta_1`."""
    return {"beta1": "beta_1", "beta2": "beta_2"}.get(argument, argument)


def shard_slot_name(shard: Variable, slot_name: str) -> str:
    return f"{path_of(shard)}/{slot_name}"


def of_new_style(stepper: Stepper) -> Children:
    """Those of a keras3 or keras2 optimizer, apart from `LIST_BY_AGE`."""
    names = {Purpose.COUNT: "_iterations", Purpose.RATE: "_rate_variable"}
    children: Children = {}
    for index, listed in enumerate(stepper.state_variables()):
        if listed.purpose is not Purpose.SLOT:
            children[names.get(listed.purpose, f"_extra_{index}")] = listed.variable
    return children | _inner_optimizers(stepper)


def list_by_age(stepper: Stepper) -> list[Variable]:
    state = stepper.state_variables()
    slot_ids = {id(listed.variable) for listed in state if listed.purpose is Purpose.SLOT}
    slots = [slot for slot, _ in stepper.state.slots_by_age() if id(slot) in slot_ids]
    return [stepper.iterations, *slots]


def of_old_style(
    stepper: Stepper, of_shards: Container[int], unloadable: Container[int]
) -> Children:
    """Those of a legacy or v1 optimizer. Its slots are mostly no children, but found by name.

    Args:
        stepper: The optimizer's.
        of_shards: The ids of the slots of shards, which a checkpoint knows only as a whole.
        unloadable: The ids of those that could not be loaded again as slots.
    """
    children: Children = {}
    for index, listed in enumerate(stepper.state_variables()):
        if listed.purpose is Purpose.COUNT:
            name = stepper.host.count_name
        elif listed.purpose in (Purpose.CHANGE, Purpose.TALLY, Purpose.ADDED):
            name = f"_extra_{index}"
        elif listed.owner is None:
            name = argument_name(listed.name)
        elif id(listed.variable) in of_shards:
            name = shard_slot_name(listed.owner, listed.name)
        elif id(listed.variable) in unloadable:
            name = f"_extra_{index}"
        else:
            continue
        children[name] = listed.variable
    return children | _inner_optimizers(stepper)


def _inner_optimizers(stepper: Stepper) -> Children:
    optimizers = [inner.optimizer for inner in stepper.inners]
    return dict(zip(inner_names(stepper), optimizers, strict=True))
