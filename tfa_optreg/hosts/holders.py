"""Finds our optimizers in models and in Keras's own wrappers, and tells them of the model that holds them."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from tfa_optreg.hosts import adapters
from tfa_optreg.hosts.facade import Facade
from tfa_optreg.hosts.host import KerasHost


def optimizers_in(value: Any, depth: int = 2) -> Iterator[Any]:
    """The optimizers that a model, a container or one of Keras's own wrappers holds."""
    if isinstance(value, Facade):
        yield value
    elif isinstance(value, list | tuple | dict):
        for part in (value.values() if isinstance(value, dict) else value) if depth else ():
            yield from optimizers_in(part, depth - 1)
    elif hasattr(type(value), "apply_gradients"):
        held = [getattr(value, "inner_optimizer", None), getattr(value, "optimizers", None)]
        yield from [
            found for part in held if part is not None for found in optimizers_in(part)
        ] or [value]


def optimizers_of(model: Any) -> list[Any]:
    found = (
        [getattr(model, "optimizer", None), *vars(model).values()]
        if hasattr(model, "__dict__")
        else []
    )
    return list(
        {id(optimizer): optimizer for value in found for optimizer in optimizers_in(value)}.values()
    )


def ours(optimizers: Iterable[Any]) -> list[Facade]:
    return [optimizer for optimizer in optimizers if isinstance(optimizer, Facade)]


def attach(model: Any) -> None:
    """Tells each of a model's optimizers which model it is in."""
    for optimizer in ours(optimizers_of(model)):
        optimizer._parts.stepper.attach(model)


def attach_as_compiled(host: KerasHost, model: Any, refuses_xla: bool) -> None:
    """Tells `model.optimizer` of the model's frozen layers, and of an explicit `jit_compile=False`."""
    optimizers = ours(optimizers_in(model.optimizer))
    has_own_step = not type(model).train_step.__module__.startswith(f"{host.library.__name__}.")
    outermost = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    names: set[str] = set()
    for optimizer in optimizers:
        stepper, loader = optimizer._parts.stepper, optimizer._parts.loader
        loader.trains_model = optimizer is outermost and not has_own_step
        stepper.attach(model, retire=True)
        stepper.refuse_xla(refuses_xla)
        if stepper.runtime.is_stateless and stepper.state.items and loader.trains_model:
            optimizer.build(
                model.trainable_variables
            )  # Later, inside the step, no state can be made.
        _make_unique(optimizer, names)
    adapters.revive(host, model)


def _make_unique(optimizer: Facade, taken: set[str]) -> None:
    """Keras's state trees hold variables by path, so two optimizers of one model need two names."""
    stepper = optimizer._parts.stepper
    for held in ours(
        [optimizer, *(inner.optimizer for node in stepper.tree() for inner in node.inners)]
    ):
        node = held._parts.stepper
        if node.name in taken and node.platform.lists_rate():
            node.rename(
                next(name for n in itertools.count(1) if (name := f"{node.name}_{n}") not in taken)
            )
            held.name = node.name
        taken.add(node.name)
