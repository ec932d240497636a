"""Every change that the package makes to Keras's own code, each where Keras has no hook.

None is made before one of our optimizers or an `AveragedEvaluation` exists. For a model without
those, each patch only calls the original.
"""

import contextlib
import functools
import importlib
import itertools
import json
import threading
import weakref
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, Protocol

from tfa_optreg import hosts
from tfa_optreg.hosts import callers, holders, hooks, lora, private, problems
from tfa_optreg.hosts.holders import optimizers_in, ours
from tfa_optreg.hosts.internals import Ours, is_ours, loader_of, stepper_of
from tfa_optreg.hosts.keras_host import ApiOptimizer, FileSection, KerasHost
from tfa_optreg.hosts.new_style import NewStyleHost
from tfa_optreg.ops import Array
from tfa_optreg.protocols import Model, Variable
from tfa_optreg.settings.treatments import suits_xla
from tfa_optreg.step.backends.base import Scope
from tfa_optreg.steppers import models

Original = Callable[..., Any]

_lock = threading.RLock()

# While a thread loads a file, `postponed` lists the loads of our optimizers that are still to come.
_loading = threading.local()

_listeners: list[Callable[[Model], None]] = []
_replacements: weakref.WeakSet[Original] = weakref.WeakSet()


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
    """Makes the patches that any of our optimizers needs, if that has not been done."""
    _install(hosts.of_library(host.library))


@_once
def _install(host: NewStyleHost) -> None:
    _watch_attributes(host)
    with contextlib.suppress(problems.MissingName):  # A load will raise it again.
        module = private.module_of(host.library, private.LOAD_STATE)
        _wrap(module, "_load_state", functools.partial(_load_ours_last, host))
    if hosts.is_keras3(host.library):
        _patch_automatic_xla(host)
    for patch in (_patch_h5, _patch_wrappers):
        try:
            patch(host)
        except problems.MissingName as problem:
            problems.report(problem)


# Learning the model


def _watch_attributes(host: KerasHost) -> None:
    """Notices when a model is given one of our optimizers.

    A patch of `compile` would miss `model.compile(Adam())`, where Python finds that method before
    the first optimizer exists.
    """
    model_class = host.library.Model
    original = vars(model_class).get("__setattr__")

    def __setattr__(model: Model, name: str, value: object) -> None:
        if original is None:
            super(model_class, model).__setattr__(name, value)
        else:
            original(model, name, value)
        if name == "optimizer" or is_ours(value):
            _introduce(host, model, name, ours(optimizers_in(value)))
            for listener in _listeners:
                listener(model)

    model_class.__setattr__ = __setattr__


def _introduce(host: KerasHost, model: Model, attribute: str, optimizers: list[Ours]) -> None:
    """Tells optimizers which model holds them, and what it is being compiled with."""
    if not optimizers:
        return
    call = callers.running("compile", host.library.Model) if attribute == "optimizer" else None
    if call is not None and call["self"] is model:
        refuses_xla = call.get("jit_compile") is False and not _is_keras3_loading(host)
        holders.attach_as_compiled(host, model, refuses_xla)
        return
    for stepper in map(stepper_of, optimizers):
        if stepper.surroundings.model() is None:
            models.attach(stepper, model)


def _is_keras3_loading(host: KerasHost) -> bool:
    """Keras 3 compiles a loaded model with a `jit_compile=False` that may be its own choice."""
    if not hosts.is_keras3(host.library):
        return False
    return callers.running("compile_from_config", host.library.Model) is not None


def _patch_automatic_xla(host: KerasHost) -> None:
    """Beside a GPU, `jit_compile="auto"` would put decompositions into XLA, where they are slow."""

    def around(original: Original, model: Model) -> bool:
        is_chosen = original(model)
        steppers = holders.rule_steppers_of(model) if is_chosen else []
        return is_chosen and all(suits_xla(stepper.settings) for stepper in steppers)

    is_on_tensorflow = host.library.backend.backend() == "tensorflow"
    if is_on_tensorflow and hasattr(host.library.Model, "_resolve_auto_jit_compile"):
        _wrap(host.library.Model, "_resolve_auto_jit_compile", around)


# `.keras` and `.weights.h5` files


def _load_ours_last(
    host: KerasHost, original: Original, saveable: Any, *args: Any, **kwargs: Any
) -> None:
    """The weights' values say whose state is whose, so they must be loaded first.

    The original calls itself for each object inside the one that it is given.
    """
    load = functools.partial(original, saveable, *args, **kwargs)
    postponed = getattr(_loading, "postponed", None)
    if postponed is None:
        _load_outermost(host, saveable, load)
    elif not isinstance(saveable, list | tuple | dict) and ours(optimizers_in(saveable)):
        postponed.append(load)
    else:
        load()


def _load_outermost(host: KerasHost, saveable: Any, load: Callable[[], None]) -> None:
    postponed: list[Callable[[], None]] = []
    _loading.postponed = postponed
    try:
        load()
        if not postponed:
            return
        holders.attach(saveable)
        while postponed:  # One of Keras's wrappers adds those inside it.
            postponed.pop(0)()
        if isinstance(saveable, host.library.Model):  # It may also be a pickled optimizer.
            lora.revive(host, saveable)
    finally:
        _loading.postponed = None


# Keras's own wrappers around our optimizers


def _patch_wrappers(host: NewStyleHost) -> None:
    if hosts.is_keras3(host.library):
        _wrap(host.base, "load_own_variables", functools.partial(_load_wrapper_alone, host))
    else:
        _wrap(private.find(host.library, private.LEGACY_LOSS_SCALER), "__dir__", _hide_our_slots)


def _load_wrapper_alone(
    host: NewStyleHost, original: Original, wrapper: ApiOptimizer, section: FileSection
) -> None:
    """A wrapper would load its inner optimizers' state too, by position. Ours load their own."""
    inners = ours(optimizers_in(wrapper))
    if not inners:
        original(wrapper, section)
        return
    model = stepper_of(inners[0]).surroundings.model()
    if model is not None and not wrapper.built:
        wrapper.build(model.trainable_variables)
    own = host.tracked_variables(wrapper)
    available = min(len(own), len(list(section.keys())))
    values = [section[str(index)] for index in range(available)]
    if [tuple(value.shape) for value in values] == [tuple(variable.shape) for variable in own]:
        for variable, value in zip(own, values, strict=True):
            variable.assign(value)


def _hide_our_slots(original: Original, loss_scaler: ApiOptimizer) -> list[str]:
    """A checkpoint would save them a second time, through the wrapper's `get_slot_names`."""
    names = list(original(loss_scaler))
    inner = vars(loss_scaler).get("_optimizer")
    if is_ours(inner) and "get_slot_names" not in dir(inner):
        return [name for name in names if name != "get_slot_names"]
    return names


# `.h5` files


def _patch_h5(host: NewStyleHost) -> None:
    saver = "save_optimizer_weights_to_hdf5_group"
    module = private.module_of(host.library, f"{host.h5_module}.{saver}")
    _wrap(module, saver, functools.partial(_save_h5, host))
    _wrap(host.base, "set_weights", functools.partial(_set_loss_scaler_weights, host))


def _save_h5(host: NewStyleHost, original: Original, file: Any, optimizer: ApiOptimizer) -> None:
    """The original writes `variables`, which do not say whose state they are."""
    inner = holders.without_loss_scale(optimizer)
    if not is_ours(inner):
        original(file, optimizer)
        return
    save_attributes = private.find(host.library, f"{host.h5_module}.save_attributes_to_hdf5_group")
    of_loss_scaler = [] if inner is optimizer else _own_state(host, optimizer)
    arrays = itertools.chain(map(host.runtime.numpy, of_loss_scaler), loader_of(inner).arrays())
    group = file.create_group("optimizer_weights")
    names = []
    for index, array in enumerate(arrays):
        group[str(index)] = array
        names.append(str(index).encode())
    save_attributes(group, "weight_names", names)
    if inner is not optimizer and not hosts.is_keras3(host.library):
        _name_inner_in_full(host, file, inner)


def _name_inner_in_full(host: KerasHost, file: Any, inner: Ours) -> None:
    """Keras 2 writes a loss scaler's inner class by its bare name, and reads that as its own."""
    if "training_config" in file.attrs:
        training = json.loads(file.attrs["training_config"])
        saved = training["optimizer_config"]["config"]["inner_optimizer"]
        saved["class_name"] = host.library.utils.get_registered_name(type(inner))
        file.attrs["training_config"] = json.dumps(training).encode()


def _set_loss_scaler_weights(
    host: NewStyleHost, original: Original, optimizer: ApiOptimizer, weights: Sequence[Array]
) -> None:
    """Keras 3's would drop the inner optimizer's state, and Keras 2's would load it by position."""
    inner = getattr(optimizer, "inner_optimizer", None)
    if not is_ours(inner):
        original(optimizer, weights)
        return
    own = _own_state(host, optimizer)
    optimizer.inner_optimizer.set_weights(weights[len(own) :])
    for variable, value in zip(own, weights, strict=False):
        variable.assign(value)
    if own:  # Keras 3's loader has built it on an empty list, which JAX's step would go by.
        trained = stepper_of(inner).state.unretired_variables()
        object.__setattr__(optimizer, "_trainable_variables", trained)  # Not as its state.


def _own_state(host: NewStyleHost, loss_scaler: ApiOptimizer) -> list[Variable]:
    """What a loss scaler lists before its inner optimizer's state. In Keras 2 that is nothing."""
    return host.tracked_variables(loss_scaler) if hosts.is_keras3(host.library) else []


# What Keras tells no optimizer of


class CallbackList(Protocol):
    """Keras's holder of the callbacks of one `fit`."""

    model: Model
    callbacks: list[Any]
    params: dict[str, Any] | None


@_once
def surround_callbacks(
    library: ModuleType, event: str, scope: Callable[[CallbackList], Scope]
) -> None:
    """Runs the callbacks of every `fit`, for an event such as "on_train_end", inside a scope."""
    _surround(library.callbacks.CallbackList, event, scope)


@_once
def surround_epoch_begin(library: ModuleType, scope: Callable[[CallbackList, int], Scope]) -> None:
    """As `surround_callbacks`, for a scope that needs the epoch's index."""

    def around(original: Original, callbacks: CallbackList, epoch: int, logs: Any = None) -> Any:
        with scope(callbacks, epoch):
            return original(callbacks, epoch, logs)

    _wrap(library.callbacks.CallbackList, "on_epoch_begin", around)


@_once
def surround_model(library: ModuleType, method: str, scope: Callable[[Model], Scope]) -> None:
    """Runs a method of every model inside a scope."""
    _surround(library.Model, method, scope)


@_once
def surround_setting_weights(library: ModuleType, scope: Callable[[Model], Scope]) -> None:
    """Runs every layer's `set_weights`, and every model's `load_weights`, inside a scope."""
    _surround(library.layers.Layer, "set_weights", scope)
    _surround(library.Model, "load_weights", scope)


@_once
def surround_restoring(scope: Callable[[object], Scope]) -> None:
    """Makes every `tf.train.Checkpoint` restore inside a scope."""
    _surround(importlib.import_module("tensorflow").train.Checkpoint, "read", scope)


@_once
def surround_checkpoint(library: ModuleType, scope: Callable[[object], Scope]) -> None:
    """Makes every ModelCheckpoint save inside `scope(callback)`."""
    try:
        hooks.require_model_saving_hook(library)
    except problems.MissingName as problem:
        problems.report(problem)
    else:
        _surround(library.callbacks.ModelCheckpoint, "_save_model", scope)


@_once
def replace_train_step(library: ModuleType, around: Callable[..., Any]) -> None:
    """Has every model call `around(original, model, ...)` for Keras's own `train_step`."""
    _wrap(library.Model, "train_step", around)


@_once
def replace_call(library: ModuleType, around: Callable[..., Any]) -> None:
    """Has every model, but no other layer, call `around(original, model, ...)` for `__call__`."""
    model_class = library.Model

    @functools.wraps(model_class.__call__)
    def inherited(model: Model, *args: Any, **kwargs: Any) -> Any:
        return super(model_class, model).__call__(*args, **kwargs)

    if "__call__" not in vars(model_class):
        model_class.__call__ = inherited
    _wrap(model_class, "__call__", around)


def replace_method(cls: type, name: str, around: Callable[..., Any]) -> None:
    """Puts `around(original, instance, ...)` outermost, unless this function has done so."""
    with _lock:
        if getattr(cls, name) not in _replacements:
            _wrap(cls, name, around)
            _replacements.add(getattr(cls, name))


@_once
def tell_of_optimizers(listener: Callable[[Model], None]) -> None:
    """Calls `listener(model)` whenever a model is compiled, or given one of our optimizers."""
    _listeners.append(listener)


def _surround(cls: type, method: str, scope: Callable[[Any], Scope]) -> None:
    def around(original: Original, instance: Any, *args: Any, **kwargs: Any) -> Any:
        with scope(instance):
            return original(instance, *args, **kwargs)

    _wrap(cls, method, around)
