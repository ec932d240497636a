"""Finds optimizers in models and in Keras's own wrappers, and tells ours of their model."""

import contextlib
import itertools
from collections.abc import Iterable, Sequence

from tfa_optreg import hosts
from tfa_optreg.hosts import lora
from tfa_optreg.hosts.base import ApiOptimizer, KerasHost
from tfa_optreg.hosts.facade import Ours, is_ours, loaded_stepper_of, loader_of, stepper_of
from tfa_optreg.hosts.stock import StockNode
from tfa_optreg.protocols import Model, Scope, Variable
from tfa_optreg.step import surroundings
from tfa_optreg.step.node import Inner, Node
from tfa_optreg.step.stepper import RuleStepper, Stepper, rule_steppers

# Finding optimizers


def optimizers_in(value: object, depth: int = 2) -> list[ApiOptimizer]:
    """An optimizer itself, those in one of Keras's own wrappers, or those in nested containers."""
    if is_ours(value):
        return [value]
    if isinstance(value, list | tuple | dict):
        parts = value.values() if isinstance(value, dict) else value
        return [each for part in parts for each in optimizers_in(part, depth - 1)] if depth else []
    if not hasattr(type(value), "apply_gradients"):
        return []
    in_loss_scale = optimizers_in(getattr(value, "inner_optimizer", None))
    in_groups = optimizers_in(getattr(value, "optimizers", None))
    return in_loss_scale + in_groups or [value]


def without_loss_scale(optimizer: ApiOptimizer) -> ApiOptimizer:
    """The optimizer inside a LossScaleOptimizer, or any other itself."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def optimizers_of(model: object) -> list[ApiOptimizer]:
    """All that a model holds, each once. A GAN has several, in attributes of its own."""
    if not hasattr(model, "__dict__"):
        return []
    attributes = [getattr(model, "optimizer", None), *vars(model).values()]
    found = [optimizer for value in attributes for optimizer in optimizers_in(value)]
    return list({id(optimizer): optimizer for optimizer in found}.values())


def ours(optimizers: Iterable[object]) -> list[Ours]:
    return [optimizer for optimizer in optimizers if is_ours(optimizer)]


def steppers_of(model: object) -> list[Stepper]:
    """The stepper of each of our optimizers that a model holds."""
    return [stepper_of(optimizer) for optimizer in ours(optimizers_of(model))]


def rule_steppers_of(model: object) -> list[RuleStepper]:
    """Those that run a rule, inside wrappers and groups too."""
    return [stepper for root in steppers_of(model) for stepper in rule_steppers(root)]


def inner_optimizers(optimizer: Ours) -> list[ApiOptimizer]:
    """All inside one of ours, at any depth."""
    return [inner.optimizer for node in stepper_of(optimizer).tree() for inner in node.inners]


def trainers_in(optimizer: ApiOptimizer) -> list[Inner]:
    """The optimizers that have the rates: this one, or the innermost ones inside it."""
    node = stepper_of(optimizer) if is_ours(optimizer) else node_of(optimizer)
    inner = [each for holder in node.tree() for each in holder.inners]
    return [each for each in [Inner(optimizer, node), *inner] if not each.node.inners]


def node_of(optimizer: ApiOptimizer, variables: Sequence[Variable] = ()) -> Node:
    """An optimizer with any loaded state in place. It is taken to train `variables`."""
    if not is_ours(optimizer):
        return StockNode(optimizer, hosts.keras(hosts.name_of_class(type(optimizer)) or ""))
    return loaded_stepper_of(optimizer, variables)


# Telling them of their model


def strategy_scope(model: Model) -> Scope:
    """The scope in which to make an optimizer, or anything else that will train with a model."""
    strategy = getattr(model, "distribute_strategy", None)
    return strategy.scope() if strategy else contextlib.nullcontext()


def attach(model: Model) -> None:
    for stepper in steppers_of(model):
        surroundings.attach_model(stepper, model)


def attach_as_compiled(host: KerasHost, model: Model, refuses_xla: bool) -> None:
    """Tells `model.optimizer` of the frozen layers, and of an explicit `jit_compile=False`."""
    has_own_train_step = not host.is_stock(type(model).train_step)
    outermost = without_loss_scale(model.optimizer)
    taken_names: set[str] = set()
    optimizers: list[ApiOptimizer] = ours(optimizers_in(model.optimizer))
    for optimizer in optimizers:
        stepper = stepper_of(optimizer)
        trains_whole_model = optimizer is outermost and not has_own_train_step
        loader_of(optimizer).note_model(is_all_it_trains=trains_whole_model)
        surroundings.attach_model(stepper, model, may_have_changed=True)
        surroundings.retire_frozen(stepper, model)
        surroundings.follow_jit_compile(stepper, refuses_xla)
        was_built = not stepper.state.is_empty()
        if trains_whole_model and was_built and stepper.backend.has_stateless_steps:
            optimizer.build(model.trainable_variables)  # Inside a step, no state could be made.
        _make_names_unique(optimizer, taken_names)
    lora.revive(host, model)


def _make_names_unique(outermost: Ours, taken: set[str]) -> None:
    """Keras's state trees hold variables by path, so two optimizers of a model need two names."""
    optimizers: list[ApiOptimizer] = ours([outermost, *inner_optimizers(outermost)])
    for optimizer in optimizers:
        stepper = stepper_of(optimizer)
        if stepper.name in taken and stepper.host.is_new_style:
            numbered = (f"{stepper.name}_{number}" for number in itertools.count(1))
            stepper.rename(next(name for name in numbered if name not in taken))
            optimizer.name = stepper.name
        taken.add(stepper.name)
