"""Every change that the package makes to Keras's and Estimator's own code, each where no hook exists.

None is made to Keras before one of our optimizers or an `AveragedEvaluation` exists, and none acts without them.
"""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import wrapt

from tfa_optreg import hosts
from tfa_optreg.hosts import adapters, callers, holders, private
from tfa_optreg.hosts.facade import Facade
from tfa_optreg.hosts.holders import optimizers_in, ours
from tfa_optreg.hosts.host import LOAD_STATE, KerasHost

ESTIMATOR = "tensorflow_estimator.python.estimator.canned.optimizers"

_SCALER = "mixed_precision.loss_scale_optimizer.LossScaleOptimizer"

_loading = threading.local()
_lock = threading.RLock()


def _once(patch: Callable[..., None]) -> Callable[..., None]:
    """Makes a patch at most once for the same arguments, also where threads race."""
    cached = functools.cache(patch)

    @functools.wraps(patch)
    def locked(*args: Any) -> None:
        with _lock:
            cached(*args)

    return locked


def _wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Replaces a function, in the class that defines it, by `around(original, *arguments)`."""
    owner = next((cls for cls in getattr(owner, "__mro__", ()) if name in vars(cls)), owner)
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(owner, name, wrapper)


def install(host: KerasHost) -> None:
    """Patches the host's library, if that has not been done."""
    _install(hosts.of_library(host.library))


@_once
def _install(host: KerasHost) -> None:
    _watch_attributes(host)
    with contextlib.suppress(private.MissingName):  # A load raises it again.
        _wrap(
            private.module_of(host.library, LOAD_STATE),
            "_load_state",
            functools.partial(_load_state, host),
        )
    for patch in (_patch_h5, _patch_wrappers):
        try:
            patch(host)
        except private.MissingName as problem:
            private.report(problem)


def _watch_attributes(host: KerasHost) -> None:
    """Notices when a model is given one of our optimizers.

    A patch of `compile` would miss `model.compile(Adam())`, where Python finds that method before the optimizer exists.
    """
    model_class = host.library.Model
    original = vars(model_class).get("__setattr__")

    def __setattr__(model: Any, name: str, value: Any) -> None:
        if original is None:
            super(model_class, model).__setattr__(name, value)
        else:
            original(model, name, value)
        if name == "optimizer" or isinstance(value, Facade):
            _introduce(host, model, name, ours(optimizers_in(value)))

    model_class.__setattr__ = __setattr__


def _introduce(host: KerasHost, model: Any, attribute: str, optimizers: list[Facade]) -> None:
    """Tells optimizers which model holds them, and what it is being compiled with."""
    compiling = (
        callers.running("compile", host.library.Model)
        if optimizers and attribute == "optimizer"
        else None
    )
    if compiling is not None and compiling["self"] is model:
        holders.attach_as_compiled(
            host, model, compiling.get("jit_compile") is False and not _is_keras3_loading(host)
        )
        return
    for optimizer in optimizers:
        if optimizer._parts.stepper.model is None:
            optimizer._parts.stepper.attach(model)


def _is_keras3_loading(host: KerasHost) -> bool:
    """Whether Keras 3 is compiling a loaded model. It then passes a `jit_compile=False` that may be its own choice."""
    return (
        hosts.is_keras3(host.library)
        and callers.running("compile_from_config", host.library.Model) is not None
    )


def _load_state(host: KerasHost, original: Any, saveable: Any, *args: Any, **kwargs: Any) -> None:
    """Loads our optimizers last, because the weights' values say whose state is whose."""
    later = getattr(_loading, "later", None)
    if later is not None:
        if not isinstance(saveable, list | tuple | dict) and ours(optimizers_in(saveable)):
            return later.append(functools.partial(original, saveable, *args, **kwargs))
        return original(saveable, *args, **kwargs)
    _loading.later = later = []
    try:
        original(saveable, *args, **kwargs)
        if not later:
            return None
        holders.attach(saveable)
        while later:
            later.pop(0)()
        if isinstance(saveable, host.library.Model):  # A pickled optimizer is loaded here too.
            adapters.revive(host, saveable)
    finally:
        _loading.later = None


def _patch_wrappers(host: KerasHost) -> None:
    if hosts.is_keras3(host.library):
        _wrap(host.base, "load_own_variables", functools.partial(_load_around_ours, host))
    else:
        _wrap(private.find(host.library, _SCALER), "__dir__", _listed_around_ours)


def _load_around_ours(host: KerasHost, original: Any, optimizer: Any, store: Any) -> None:
    """Keras's wrappers load their inner optimizers' state by position too. Ours load their own."""
    inners = ours(optimizers_in(optimizer))
    if not inners:
        return original(optimizer, store)
    if not optimizer.built and (model := inners[0]._parts.stepper.model) is not None:
        optimizer.build(model.trainable_variables)
    own = host.tracked_variables(optimizer)
    values = [store[str(index)] for index in range(min(len(own), len(store.keys())))]
    if [tuple(value.shape) for value in values] == [tuple(variable.shape) for variable in own]:
        for variable, value in zip(own, values, strict=True):
            variable.assign(value)


def _listed_around_ours(original: Any, scaler: Any) -> list[str]:
    """A checkpoint would save our slots a second time, through the legacy LossScaleOptimizer's `get_slot_names`."""
    inner = vars(scaler).get("_optimizer")
    is_hidden = isinstance(inner, Facade) and "get_slot_names" not in dir(inner)
    return [name for name in original(scaler) if not (is_hidden and name == "get_slot_names")]


def _patch_h5(host: KerasHost) -> None:
    saver = "save_optimizer_weights_to_hdf5_group"
    _wrap(
        private.module_of(host.library, f"{host.h5_module}.{saver}"),
        saver,
        functools.partial(_save_h5, host),
    )


def _save_h5(host: KerasHost, original: Any, file: Any, optimizer: Any) -> None:
    """The `.h5` saver writes `variables`, which do not say whose state they are."""
    if not isinstance(optimizer, Facade):
        return original(file, optimizer)
    save_attributes = private.find(host.library, f"{host.h5_module}.save_attributes_to_hdf5_group")
    group, names = file.create_group("optimizer_weights"), []
    for index, array in enumerate(optimizer._parts.loader.arrays()):
        group[str(index)] = array
        names.append(str(index).encode())
    save_attributes(group, "weight_names", names)


@_once
def listen_to_fit(library: Any, listener: Callable[[str, Any, Callable[[], Any]], Any]) -> None:
    """Keras tells an optimizer nothing of `fit`. `listener(event, callbacks, proceed)` runs around the callbacks."""

    def around(event: str, original: Any, callbacks: Any, *args: Any, **kwargs: Any) -> Any:
        return listener(event, callbacks, functools.partial(original, callbacks, *args, **kwargs))

    for event in ("on_train_begin", "on_train_batch_end", "on_epoch_end", "on_train_end"):
        _wrap(library.callbacks.CallbackList, event, functools.partial(around, event))


@_once
def surround(library: Any, method: str, context: Callable[[Any], Any]) -> None:
    """Runs a model's method inside `context(model)`, for what Keras tells no callback of."""

    def around(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        with context(model):
            return original(model, *args, **kwargs)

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
    import tensorflow as tf

    convert = private.find(hosts.keras2_library(), "optimizers.convert_to_legacy_optimizer")
    with private.find(tf, "python.eager.context.eager_mode")():
        return convert(optimizer)
