"""Writes arguments as a config holds them. `registry/configs.py` reads them again."""

import warnings
from collections.abc import Mapping
from typing import Any, TypeAlias

from tfa_optreg import hosts
from tfa_optreg.hosts.base import Host
from tfa_optreg.protocols import Config, Value, Varying, is_function, is_schedule, takes_step
from tfa_optreg.step.arguments import as_typed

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
        number = host.backend.numpy(value)
        return as_typed(number) if number.dtype == "float32" else number.item()
    return value


def _present_value(name: str, function: Varying) -> Value:
    if takes_step(function):
        raise TypeError(
            f"{name} is a function of the step, which cannot be saved. Use a schedule class."
        )
    warnings.warn(f"{name} is a callable, so only its present value is saved.", stacklevel=2)
    return function()


def with_jit_compile_flag(config: Config) -> Config:
    flag = _FLAG_FOR_JIT_COMPILE.get(config.get("jit_compile"))
    return config if flag is None else config | {flag: True}


def with_jit_compile(config: Mapping[str, Value]) -> Config:
    """The config with that argument in place of its flag."""
    if not isinstance(config, Mapping):
        raise TypeError(f"A config must be a dict. Received: {config!r}")
    arguments = dict(config)
    for value, flag in _FLAG_FOR_JIT_COMPILE.items():
        if arguments.pop(flag, False):
            arguments["jit_compile"] = value
    return arguments
