"""Arguments to and from a config. Reading one finds classes by their names, and imports nothing."""

import contextlib
import warnings
from collections.abc import Mapping
from types import ModuleType
from typing import Any, TypeAlias

from tfa_optreg import hosts
from tfa_optreg.interfaces.host import Host
from tfa_optreg.protocols import Config, Value, Varying, is_function, is_schedule, takes_step
from tfa_optreg.settings.live import as_typed

# Keras 3's `.h5` loader drops the key `jit_compile`, so a flag stands in for each of these values.
_FLAG_FOR_JIT_COMPILE: dict[Value, str] = {False: "without_xla", "native": "with_native_loops"}

CustomObjects: TypeAlias = dict[str, Any] | None


class StandIn:
    """A class for Keras's tables, which hold only classes. Calling it gives another's instance."""

    @classmethod
    def from_config(cls, config: Config, custom_objects: CustomObjects = None) -> Any:
        return cls(**config)

    def get_config(self) -> Config:
        """Keras registers only classes that have this, though a stand-in never has an instance."""
        raise NotImplementedError


# Writing


def encode_all(host: Host, arguments: Config) -> Config:
    return {name: encode(host, name, value) for name, value in arguments.items()}


def encode(host: Host, name: str, value: Value) -> Value:
    """An argument as JSON can hold it."""
    if isinstance(value, list | tuple):
        return [encode(host, name, part) for part in value]
    if isinstance(value, dict):
        return encode_all(host, value)
    if name == "optimizer" or is_schedule(value):
        return hosts.keras(host.name).library.utils.serialize_keras_object(value)
    if is_function(value):
        value = _present_value(name, value)
    if isinstance(value, float):
        return float(value)  # It may be of a subclass.
    if hasattr(value, "dtype"):
        number = host.runtime.numpy(value)
        return as_typed(number) if number.dtype == "float32" else number.item()
    return value


def with_jit_compile_flag(config: Config) -> Config:
    flag = _FLAG_FOR_JIT_COMPILE.get(config.get("jit_compile"))
    return config if flag is None else config | {flag: True}


def _present_value(name: str, function: Varying) -> Value:
    if takes_step(function):
        raise TypeError(
            f"{name} is a function of the step, which cannot be saved. Use a schedule class."
        )
    warnings.warn(f"{name} is a callable, so only its present value is saved.", stacklevel=2)
    return function()


# Reading


def decode_all(host: Host, config: Config, custom_objects: CustomObjects = None) -> Config:
    """A config as a constructor's arguments."""
    config = with_jit_compile(config)
    return {name: decode(host, name, value, custom_objects) for name, value in config.items()}


def with_jit_compile(config: Mapping[str, Value]) -> Config:
    """The config with that argument in place of its flag."""
    if not isinstance(config, Mapping):
        raise TypeError(f"A config must be a dict. Received: {config!r}")
    arguments = dict(config)
    for value, flag in _FLAG_FOR_JIT_COMPILE.items():
        if arguments.pop(flag, False):
            arguments["jit_compile"] = value
    return arguments


def knowing(host: Host, custom_objects: CustomObjects) -> contextlib.AbstractContextManager[object]:
    """A scope in which configs may name these classes."""
    # In Keras 3 an empty scope would replace the one in which `load_model` has its custom objects.
    if not custom_objects:
        return contextlib.nullcontext()
    scope: contextlib.AbstractContextManager[object]
    scope = hosts.keras(host.name).library.utils.custom_object_scope(custom_objects)
    return scope


def decode(host: Host, name: str, value: Value, custom_objects: CustomObjects = None) -> Value:
    """One argument, with the schedules and optimizers that it describes made."""
    if name in ("lr_multipliers", "overrides") and isinstance(value, list):
        return [decode(host, name, part, custom_objects) for part in value]
    if name == "overrides" and isinstance(value, dict):
        return decode_all(host, value, custom_objects)
    if not isinstance(value, dict) or "class_name" not in value:
        return value
    keras_host = hosts.keras(host.name)
    library = keras_host.library
    if name == "optimizer":
        namespace = keras_host.stock_namespace(value.get("config", {}))
        bases = tuple(each.base for each in hosts.imported_keras() if each.library is library)
    else:
        namespace = library.optimizers.schedules
        bases = (namespace.LearningRateSchedule,)
    with knowing(host, custom_objects):
        cls = _class_of(value, library, namespace, bases)
        return cls.from_config(dict(value.get("config", {})))


def _class_of(
    saved: Config, library: ModuleType, stock_namespace: ModuleType, bases: tuple[type, ...]
) -> Any:
    """The class that a config names, if it is registered or stock, and has one of these bases."""
    name = str(saved["class_name"])
    registered_name = saved.get("registered_name")
    candidates = [
        library.utils.get_registered_object(str(registered_name)),
        getattr(stock_namespace, name, None),
        library.utils.get_registered_object(name),
    ]
    for cls in candidates:
        if isinstance(cls, type) and issubclass(cls, (*bases, StandIn)):
            return cls
    raise ValueError(
        f"The config names the class {registered_name or name!r}, which is no known optimizer or "
        "schedule. Register it with keras.utils.register_keras_serializable, or pass it in "
        "custom_objects."
    )
