"""Every change that the package makes to Keras's own code, each where Keras has no hook.

Those of `compile` and `fit` are made when Keras is imported, and all others wait until one of our
optimizers or an `AveragedEvaluation` exists. No patch changes what a model without ours does.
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
from typing import Any

import wrapt

from tfa_optreg import hosts, private
from tfa_optreg.hosts import holders, hooks, lora, state_trees
from tfa_optreg.hosts.base import ApiOptimizer, FileSection, KerasHost
from tfa_optreg.hosts.facade import Ours, is_ours, loader_of, stepper_of
from tfa_optreg.hosts.holders import optimizers_in, ours
from tfa_optreg.hosts.new_style import NewStyleHost
from tfa_optreg.ops import Array
from tfa_optreg.protocols import Model, Scope, Variable
from tfa_optreg.step import surroundings
from tfa_optreg.step.param import suits_xla

Original = Callable[..., Any]

_lock = threading.RLock()

# While a thread loads a file, `postponed` lists the loads of our optimizers that are still to come.
_loading = threading.local()

# While Keras 3 compiles a model from a config in a thread, `is_from_config` is True.
_compiling = threading.local()

# The index of `jit_compile` among the arguments of `compile`, in either Keras.
_JIT_COMPILE_POSITION = 7

_patched_libraries: set[ModuleType] = set()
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
    """Replaces a function, in the class that defines it, by `around(original, *arguments)`.

    A wrapper of `wrapt` would not do. With it, `model.predict` could not be pickled or copied, and
    AutoGraph would not convert the `train_step` behind it.
    """
    owner = next((cls for cls in getattr(owner, "__mro__", ()) if name in vars(cls)), owner)
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(owner, name, wrapper)


def start(watch_fit: Callable[[ModuleType], None]) -> None:
    """Patches `compile` and `fit` in each Keras, once something else has imported that.

    This cannot wait. In `model.compile("Novograd")`, the first optimizer is made inside the call.
    """
    for name in ("keras", "tf_keras"):
        wrapt.register_post_import_hook(functools.partial(_after_import, watch_fit), name)


def _after_import(watch_fit: Callable[[ModuleType], None], library: ModuleType) -> None:
    # Nothing may break another's import. `install` tries again, and then raises.
    with contextlib.suppress(Exception):
        _patch_compile(library)
        watch_fit(library)


def install(host: KerasHost) -> None:
    """Makes the patches that any of our optimizers needs, if that has not been done."""
    _install(hosts.of_library(host.library))


@_once
def _install(host: NewStyleHost) -> None:
    _patch_compile(host.library)
    _patched_libraries.add(host.library)
    _watch_attributes(host)
    with contextlib.suppress(private.MissingName):  # A load will raise it again.
        module = private.module_of(host.library, private.LOAD_STATE)
        _wrap(module, "_load_state", functools.partial(_load_ours_last, host))
    if hosts.is_keras3(host.library):
        _patch_automatic_xla(host)
        _patch_state_trees(host)
    for patch in (_patch_h5, _patch_wrappers):
        try:
            patch(host)
        except private.MissingName as problem:
            private.report(problem)


# Learning the model


@_once
def _patch_compile(library: ModuleType) -> None:
    wrap_model_in_graphs_too(library, "compile", functools.partial(_compile, library))
    if hosts.is_keras3(library):
        _wrap(library.Model, "compile_from_config", _compile_from_config)


def _compile(library: ModuleType, original: Original, /, *args: Any, **kwargs: Any) -> Any:
    """Tells our optimizers what their model has been compiled with."""
    result = original(*args, **kwargs)
    if library not in _patched_libraries:
        return result
    model, *arguments = args
    if not ours(optimizers_in(getattr(model, "optimizer", None))):
        return result
    is_by_position = len(arguments) > _JIT_COMPILE_POSITION
    jit_compile = arguments[_JIT_COMPILE_POSITION] if is_by_position else kwargs.get("jit_compile")
    refuses_xla = jit_compile is False and not getattr(_compiling, "is_from_config", False)
    holders.attach_as_compiled(hosts.of_library(library), model, refuses_xla)
    return result


def _compile_from_config(original: Original, /, *args: Any, **kwargs: Any) -> Any:
    """In a config of Keras 3, `jit_compile=False` may be Keras's own choice."""
    was_from_config = getattr(_compiling, "is_from_config", False)
    _compiling.is_from_config = True
    try:
        return original(*args, **kwargs)
    finally:
        _compiling.is_from_config = was_from_config


def _watch_attributes(host: KerasHost) -> None:
    """Notices when a model is given one of our optimizers, as a GAN is in attributes of its own."""
    model_class = host.library.Model
    original = vars(model_class).get("__setattr__")

    def __setattr__(model: Model, name: str, value: object) -> None:
        if original is None:
            super(model_class, model).__setattr__(name, value)
        else:
            original(model, name, value)
        if name == "optimizer" or is_ours(value):
            _introduce(model, ours(optimizers_in(value)))
            for listener in _listeners:
                listener(model)

    model_class.__setattr__ = __setattr__


def _introduce(model: Model, optimizers: list[Ours]) -> None:
    """Only `compile` and `fit` take an optimizer away from a model that it already knows."""
    for stepper in map(stepper_of, optimizers):
        if stepper.surroundings.model() is None:
            surroundings.attach_model(stepper, model)


def _patch_automatic_xla(host: KerasHost) -> None:
    """Beside a GPU, `jit_compile="auto"` would put decompositions into XLA, where they are slow."""

    def around(original: Original, model: Model) -> bool:
        is_chosen = original(model)
        steppers = holders.rule_steppers_of(model) if is_chosen else []
        return is_chosen and all(suits_xla(stepper.settings) for stepper in steppers)

    is_on_tensorflow = host.library.backend.backend() == "tensorflow"
    if is_on_tensorflow and hasattr(host.library.Model, "_resolve_auto_jit_compile"):
        _wrap(host.library.Model, "_resolve_auto_jit_compile", around)


def _patch_state_trees(host: KerasHost) -> None:
    if hasattr(host.library.Model, "get_state_tree"):
        _wrap(host.library.Model, "get_state_tree", functools.partial(state_trees.get_tree, host))
        _wrap(host.library.Model, "set_state_tree", state_trees.set_tree)
    if host.backend.name == "jax" and private.optional(host.library, private.ORBAX_TARGETS):
        module = private.module_of(host.library, private.ORBAX_TARGETS)
        around = functools.partial(state_trees.orbax_targets, host)
        _wrap(module, "build_orbax_abstract_pytree", around)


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
        _wrap(host.base, "save_own_variables", functools.partial(_save_wrapper_alone, host))
    else:
        _wrap(private.find(host.library, private.LEGACY_LOSS_SCALER), "__dir__", _hide_our_slots)


def _save_wrapper_alone(
    host: NewStyleHost, original: Original, wrapper: ApiOptimizer, section: FileSection
) -> None:
    """Ours save their own state. A wrapper's copy would fail on parts in other processes."""
    if not ours(optimizers_in(wrapper)):
        original(wrapper, section)
        return
    for index, variable in enumerate(host.tracked_variables(wrapper)):
        section[str(index)] = host.backend.numpy(variable)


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
    arrays = itertools.chain(map(host.backend.numpy, of_loss_scaler), loader_of(inner).arrays())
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


@_once
def wrap_model(library: ModuleType, method: str, around: Callable[..., Any]) -> None:
    """Has every model call `around(original, model, ...)` for one of Keras's own methods."""
    _wrap(library.Model, method, around)


@_once
def wrap_model_in_graphs_too(library: ModuleType, method: str, around: Callable[..., Any]) -> None:
    """The same for a method that Keras 2 overrides in the class that models have in a v1 graph."""
    _wrap(library.Model, method, around)
    for cls in library.Model.__subclasses__():
        if cls.__module__.endswith(".training_v1"):
            _wrap(cls, method, around)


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
    except private.MissingName as problem:
        private.report(problem)
    else:
        _surround(library.callbacks.ModelCheckpoint, "_save_model", scope)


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
