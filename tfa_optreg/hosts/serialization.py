"""Arguments to and from a config. Reading one finds classes by registered name, and imports nothing."""

import re
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np

from tfa_optreg import hosts


def library_of(host: str) -> Any:
    return hosts.load(hosts.default() if host == "v1" else host).library


def as_numpy(value: Any) -> np.ndarray:
    """A variable's or tensor's value, on any backend and in a v1 graph."""
    if hosts.in_v1_graph():
        return np.asarray(hosts.keras2_library().backend.get_value(value))
    if hasattr(value, "detach"):
        value = value.detach().cpu()
    return np.array(value.numpy() if hasattr(value, "numpy") else value)


def is_schedule(value: Any) -> bool:
    return callable(value) and hasattr(value, "get_config")


def exact_patterns(paths: Iterable[str], among: Iterable[str]) -> list[str]:
    """Patterns that find these paths again in a loaded model, given the paths of all its variables."""
    # Older Keras 3 loads a Sequential's variables without the model's name, which all of them start with.
    starts = {path.partition("/")[0] for path in among}
    patterns = []
    for path in paths:
        start, _, rest = path.partition("/")
        without_start = f"|^{re.escape(rest)}$" if starts == {start} and "/" in rest else ""
        patterns.append(f"(^|/){re.escape(path)}${without_start}")
    return patterns


def encode(host: str, name: str, value: Any) -> Any:
    if isinstance(value, tuple):
        return [encode(host, name, part) for part in value]
    if is_schedule(value):
        return library_of(host).utils.serialize_keras_object(value)
    if callable(value):
        try:
            value = value()
        except TypeError:
            raise TypeError(f"{name} is a function of the step, which cannot be saved. Use a schedule class.") from None
        warnings.warn(f"{name} is a callable, so only its present value is saved.", stacklevel=2)
    return as_numpy(value).item() if hasattr(value, "dtype") else value


def decode_all(host: str, config: dict[str, Any], custom_objects: dict[str, Any] | None) -> dict[str, Any]:
    """A config as constructor arguments."""
    if not isinstance(config, dict):
        raise TypeError(f"A config must be a dict. Received: {config!r}")
    if config.get("without_xla"):
        config = {name: value for name, value in config.items() if name != "without_xla"} | {"jit_compile": False}
    return {name: _decode(host, name, value, custom_objects) for name, value in config.items()}


def _decode(host: str, name: str, value: Any, custom_objects: dict[str, Any] | None) -> Any:
    if name == "optimizer_specs" and isinstance(value, list):
        return [decode_all(host, spec, custom_objects) for spec in value]
    if not isinstance(value, dict) or "class_name" not in value:
        return value
    library = library_of(host)
    if name != "optimizer":
        schedules = library.optimizers.schedules
        return revive(library, value, schedules, schedules.LearningRateSchedule, custom_objects)
    if host == "keras3":
        return revive(library, value, library.optimizers, library.optimizers.Optimizer, custom_objects)
    legacy = library.optimizers.legacy
    # Keras 2 marks the configs of its newer classes; ours say what they are by their registered name.
    is_legacy = value.get("config", {}).get("is_legacy_optimizer", True)
    bases = (library.optimizers.Optimizer, legacy.Optimizer)
    return revive(library, value, legacy if is_legacy else library.optimizers, bases, custom_objects)


def revive(library: Any, saved: dict[str, Any], stock: Any, bases: Any, custom_objects: dict[str, Any] | None) -> Any:
    """The object that `saved` describes, if its class is registered or in the namespace `stock`."""
    name, registered = str(saved["class_name"]), saved.get("registered_name")
    with library.utils.custom_object_scope(custom_objects or {}):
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
    def from_config(cls, config: dict[str, Any], custom_objects: dict[str, Any] | None = None) -> Any:
        return cls(**config)

    def get_config(self) -> dict[str, Any]:
        """Keras registers only classes that have this, though a stand-in never has an instance."""
        raise NotImplementedError
