"""Every change that the package makes to Keras's and Estimator's own code, each where no hook exists.

A patch does nothing for a model that holds none of our optimizers.
"""

import functools
import inspect
import itertools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import wrapt

from tfa_optreg import hosts
from tfa_optreg.hosts.facade import Facade
from tfa_optreg.hosts.host import KerasHost

ESTIMATOR = "tensorflow_estimator.python.estimator.canned.optimizers"

_loading = threading.local()


def optimizers_in(value: Any, depth: int = 2) -> Iterator[Any]:
    """The optimizers that a model, a container or one of Keras's own wrappers holds."""
    if isinstance(value, Facade):
        yield value
    elif isinstance(value, list | tuple | dict):
        for part in (value.values() if isinstance(value, dict) else value) if depth else ():
            yield from optimizers_in(part, depth - 1)
    elif hasattr(type(value), "apply_gradients"):
        held = [getattr(value, "inner_optimizer", None), *getattr(value, "_inner_optimizers", ())]
        yield from [found for part in held if part is not None for found in optimizers_in(part)] or [value]


def optimizers_of(model: Any) -> list[Any]:
    found = [getattr(model, "optimizer", None), *vars(model).values()] if hasattr(model, "__dict__") else []
    return list({id(optimizer): optimizer for value in found for optimizer in optimizers_in(value)}.values())


def ours(optimizers: Any) -> list[Facade]:
    return [optimizer for optimizer in optimizers if isinstance(optimizer, Facade)]


def _wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Replaces a function, in the class that defines it, by `around(original, *arguments)`."""
    owner = next((cls for cls in getattr(owner, "__mro__", ()) if name in vars(cls)), owner)
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(owner, name, wrapper)


@functools.cache
def install(host: KerasHost) -> None:
    """Once for each library."""
    model = host.library.Model
    _wrap(model, "compile", functools.partial(_compile, host))
    if hosts.is_keras3(host.library):
        _wrap(model, "compile_from_config", _compile_from_config)
    else:
        _wrap(host.private("mixed_precision.loss_scale_optimizer").LossScaleOptimizer, "__dir__", _listed_around_ours)
    _wrap(host.private("saving.saving_lib"), "_load_state", _load_state)
    _wrap(host.base, "load_own_variables", _load_around_ours)
    h5 = host.private(host.h5_module)
    _wrap(h5, "save_optimizer_weights_to_hdf5_group", functools.partial(_save_h5, h5))


def attach(model: Any) -> None:
    """Tells each of a model's optimizers which model it is in."""
    for optimizer in ours(optimizers_of(model)):
        optimizer._parts.stepper.attach(model)


def _compile(host: KerasHost, original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """An optimizer is not told of `run_eagerly`, of `jit_compile`, or that layers have been frozen."""
    result = original(model, *args, **kwargs)
    optimizers = ours(optimizers_in(getattr(model, "optimizer", None)))
    if not optimizers:
        return result
    refuses_xla = inspect.signature(original).bind(model, *args, **kwargs).arguments.get("jit_compile") is False
    has_own_step = not type(model).train_step.__module__.startswith(f"{host.library.__name__}.")
    names: set[str] = set()
    for optimizer in optimizers:
        stepper = optimizer._parts.stepper
        optimizer._parts.loader.trains_model = (
            len(optimizers) == 1 and not has_own_step and _holds_only(model, optimizer)
        )
        stepper.attach(model, retire=True)
        stepper.refuse_xla(refuses_xla and not getattr(_loading, "config", False))
        if stepper.runtime.is_stateless and stepper.state.items and optimizer._parts.loader.trains_model:
            optimizer.build(model.trainable_variables)  # Later, inside the step, no state can be made.
        _make_unique(optimizer, names)
    return result


def _holds_only(model: Any, optimizer: Facade) -> bool:
    return getattr(model.optimizer, "inner_optimizer", model.optimizer) is optimizer


def _make_unique(optimizer: Facade, taken: set[str]) -> None:
    """Keras's state trees hold variables by path, so two optimizers of one model need two names."""
    stepper = optimizer._parts.stepper
    for held in ours([optimizer, *(inner.optimizer for node in stepper.tree() for inner in node.inners)]):
        node = held._parts.stepper
        if node.name in taken and node.platform.lists_rate():
            node.rename(next(name for n in itertools.count(1) if (name := f"{node.name}_{n}") not in taken))
            held.name = node.name
        taken.add(node.name)


def _compile_from_config(original: Any, *args: Any, **kwargs: Any) -> Any:
    """A saved model has `jit_compile=False` where the user left the choice to Keras. Our own config knows better."""
    earlier, _loading.config = getattr(_loading, "config", False), True
    try:
        return original(*args, **kwargs)
    finally:
        _loading.config = earlier


def _load_state(original: Any, saveable: Any, *args: Any, **kwargs: Any) -> None:
    """Loads our optimizers last, because the weights' values say whose state is whose."""
    later = getattr(_loading, "later", None)
    if later is not None:
        if not isinstance(saveable, list | tuple | dict) and ours(optimizers_in(saveable)):
            return later.append(functools.partial(original, saveable, *args, **kwargs))
        return original(saveable, *args, **kwargs)
    _loading.later = later = []
    try:
        original(saveable, *args, **kwargs)
        if later:
            attach(saveable)
        while later:
            later.pop(0)()
    finally:
        _loading.later = None


def _load_around_ours(original: Any, optimizer: Any, store: Any) -> None:
    """Keras's wrappers load their inner optimizers' state by position too. Ours load their own."""
    if not ours(optimizers_in(optimizer)) or not hasattr(optimizer, "_trainable_variables_indices"):
        return original(optimizer, store)
    if not optimizer.built and (model := next(iter(ours(optimizers_in(optimizer))))._parts.stepper.model) is not None:
        optimizer.build(model.trainable_variables)
    own = list(optimizer._variables)
    values = [store[str(index)] for index in range(min(len(own), len(store.keys())))]
    if [tuple(value.shape) for value in values] == [tuple(variable.shape) for variable in own]:
        for variable, value in zip(own, values, strict=True):
            variable.assign(value)


def _listed_around_ours(original: Any, scaler: Any) -> list[str]:
    """A checkpoint would save our slots a second time, through the legacy LossScaleOptimizer's `get_slot_names`."""
    inner = vars(scaler).get("_optimizer")
    is_hidden = isinstance(inner, Facade) and not inner._has_native_slots()
    return [name for name in original(scaler) if not (is_hidden and name == "get_slot_names")]


def _save_h5(module: Any, original: Any, file: Any, optimizer: Any) -> None:
    """The `.h5` saver writes `variables`, which do not say whose state they are."""
    if not isinstance(optimizer, Facade):
        return original(file, optimizer)
    group, names = file.create_group("optimizer_weights"), []
    for index, array in enumerate(optimizer._parts.loader.arrays()):
        group[str(index)] = array
        names.append(str(index).encode())
    module.save_attributes_to_hdf5_group(group, "weight_names", names)


@functools.cache
def listen_to_fit(library: Any, listener: Callable[[str, Any, Callable[[], Any]], Any]) -> None:
    """Keras tells an optimizer nothing of `fit`. `listener(event, callbacks, proceed)` runs around the callbacks."""

    def around(event: str, original: Any, callbacks: Any, *args: Any, **kwargs: Any) -> Any:
        return listener(event, callbacks, functools.partial(original, callbacks, *args, **kwargs))

    for event in ("on_train_begin", "on_epoch_end", "on_train_end"):
        _wrap(library.callbacks.CallbackList, event, functools.partial(around, event))


@functools.cache
def guard_evaluation(library: Any, guard: Callable[[Any], Any]) -> None:
    """Keras tells callbacks nothing of an exception. `guard(model)` is a context around the methods they run in."""

    def around(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        with guard(model):
            return original(model, *args, **kwargs)

    for method in ("evaluate", "predict"):
        _wrap(library.Model, method, around)


def estimator_tables(module: Any) -> dict[str, dict[str, Any]]:
    """Where canned Estimators look names up, by host."""
    return {"v1": module._OPTIMIZER_CLS_NAMES, "legacy": module._OPTIMIZER_CLS_NAMES_V2}


def convert_for_estimators(module: Any, as_legacy: Callable[[Any], Any]) -> None:
    """Canned Estimators need a legacy optimizer, and would refuse one that was made in eager code."""

    def resolve(original: Any, _: Any, args: Any, kwargs: Any) -> Any:
        optimizer, *rest = args or (kwargs.pop("opt"),)
        return original(as_legacy(optimizer), *rest, **kwargs)

    wrapt.wrap_function_wrapper(module, "get_optimizer_instance_v2", resolve)


def stock_legacy_twin(optimizer: Any) -> Any:
    """The legacy equal of one of Keras 2's own optimizers, whose rate can be read only in eager mode."""
    with sys.modules["tensorflow.python.eager.context"].eager_mode():
        return hosts.keras("legacy").private("optimizers").convert_to_legacy_optimizer(optimizer)
