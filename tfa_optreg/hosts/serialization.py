"""Arguments to and from a config. Reading one finds classes by registered name, and imports nothing."""

import contextlib
import warnings
from typing import Any

from tfa_optreg import hosts
from tfa_optreg.core.arguments import as_typed
from tfa_optreg.hosts.host import Host
from tfa_optreg.step.values import is_function, is_schedule, takes_step


def encode_all(host: Host, config: dict[str, Any]) -> dict[str, Any]:
    return {name: encode(host, name, value) for name, value in config.items()}


def encode(host: Host, name: str, value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [encode(host, name, part) for part in value]
    if isinstance(value, dict):
        return encode_all(host, value)
    if name == "optimizer" or is_schedule(value):
        return hosts.keras(host.name).library.utils.serialize_keras_object(value)
    if is_function(value):
        if takes_step(value):
            raise TypeError(
                f"{name} is a function of the step, which cannot be saved. Use a schedule class."
            )
        value = value()
        warnings.warn(f"{name} is a callable, so only its present value is saved.", stacklevel=2)
    if isinstance(value, float):
        return float(value)
    if not hasattr(value, "dtype"):
        return value
    number = host.runtime.numpy(value)
    return as_typed(number) if number.dtype == "float32" else number.item()


def decode_all(
    host: Host, config: dict[str, Any], custom_objects: dict[str, Any] | None
) -> dict[str, Any]:
    """A config as constructor arguments."""
    if not isinstance(config, dict):
        raise TypeError(f"A config must be a dict. Received: {config!r}")
    if config.get("without_xla"):
        config = {name: value for name, value in config.items() if name != "without_xla"} | {
            "jit_compile": False
        }
    return {name: _decode(host, name, value, custom_objects) for name, value in config.items()}


def _decode(host: Host, name: str, value: Any, custom_objects: dict[str, Any] | None) -> Any:
    if name == "optimizer_specs" and isinstance(value, list):
        return [decode_all(host, spec, custom_objects) for spec in value]
    if name == "lr_multipliers" and isinstance(value, list):
        return [_decode(host, name, part, custom_objects) for part in value]
    if not isinstance(value, dict) or "class_name" not in value:
        return value
    keras = hosts.keras(host.name)
    if name != "optimizer":
        schedules = keras.library.optimizers.schedules
        return revive(
            keras.library, value, schedules, schedules.LearningRateSchedule, custom_objects
        )
    bases = tuple(other.base for other in hosts.imported_keras() if other.library is keras.library)
    return revive(
        keras.library, value, keras.stock_namespace(value.get("config", {})), bases, custom_objects
    )


def revive(
    library: Any,
    saved: dict[str, Any],
    stock: Any,
    bases: Any,
    custom_objects: dict[str, Any] | None,
) -> Any:
    """The object that `saved` describes, if its class is registered or in the namespace `stock`."""
    name, registered = str(saved["class_name"]), saved.get("registered_name")
    # A scope replaces the one around it in Keras 3, where `load_model` has put its custom objects.
    with (
        library.utils.custom_object_scope(custom_objects)
        if custom_objects
        else contextlib.nullcontext()
    ):
        found = [library.utils.get_registered_object(str(key)) for key in (registered, name)]
        for cls in (found[0], getattr(stock, name, None), found[1]):
            if isinstance(cls, type) and (issubclass(cls, bases) or issubclass(cls, StandIn)):
                return cls.from_config(dict(saved.get("config", {})))  # type: ignore[attr-defined]
    raise ValueError(
        f"The config names the class {registered or name!r}, which is no known optimizer or schedule. "
        "Register it with keras.utils.register_keras_serializable, or pass it in custom_objects."
    )


class StandIn:
    """A class for Keras's tables, which hold only classes, that returns an optimizer of another class."""

    @classmethod
    def from_config(
        cls, config: dict[str, Any], custom_objects: dict[str, Any] | None = None
    ) -> Any:
        return cls(**config)

    def get_config(self) -> dict[str, Any]:
        """Keras registers only classes that have this, though a stand-in never has an instance."""
        raise NotImplementedError
