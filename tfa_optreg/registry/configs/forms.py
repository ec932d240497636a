"""The two forms in which a config names a class."""

from collections.abc import Mapping
from typing import NamedTuple

from tfa_optreg.protocols import Config, Value
from tfa_optreg.spelling import fold, suggestion

_KERAS_KEYS = (
    "class_name",
    "config",
    "module",
    "registered_name",
    "build_config",
    "shared_object_id",
    "__passive_serialization__",
)


class Named(NamedTuple):
    """A class's name and its arguments.

    Attributes:
        key: The key that has the name: "name", or "class_name" in Keras's form.
        registered_name: What Keras has added when it saved the config, or None.
        module: The same. It is never imported.
    """

    key: str
    name: str
    arguments: Config
    registered_name: str | None = None
    module: str | None = None

    @property
    def is_in_keras_form(self) -> bool:
        return self.key == "class_name"

    @property
    def looks_saved(self) -> bool:
        """Keras's older formats have no module, but a `get_config` gives the object's name."""
        return self.is_in_keras_form and (self.module is not None or "name" in self.arguments)


def names_a_class(value: object) -> bool:
    return isinstance(value, Mapping) and any(
        fold(str(key)) in ("name", "classname") for key in value
    )


def named_in(given: Mapping[str, Value]) -> Named:
    """Raises if the config is in neither form."""
    keys: dict[str, str] = {}
    for key in given:
        first = keys.setdefault(fold(str(key)), key)
        if first != key and fold(str(key)) in map(fold, ("name", *_KERAS_KEYS)):
            raise TypeError(f"{first} is given twice. Received: {list(given)}")
    if "classname" in keys:
        return _in_keras_form(given, keys)
    if "name" not in keys:
        hints = {key: suggestion(str(key), ["name", "class_name"]) for key in given}
        hint = next((f" It has {key!r}.{hint}" for key, hint in hints.items() if hint), "")
        raise ValueError(
            f"A config needs the key 'name', or the keys 'class_name' and 'config'.{hint} "
            f"Received: {list(given)}"
        )
    arguments = {key: value for key, value in given.items() if key != keys["name"]}
    return Named("name", _as_name(given[keys["name"]]), arguments)


def _in_keras_form(given: Mapping[str, Value], keys: Mapping[str, str]) -> Named:
    stray = [key for folded, key in keys.items() if folded not in map(fold, _KERAS_KEYS)]
    if stray:
        raise TypeError(
            f"The keys {stray} cannot stand beside 'class_name'. Put arguments under 'config', or "
            "write 'name' for 'class_name'."
        )
    arguments = given.get(keys.get("config", "config")) or {}
    if not isinstance(arguments, Mapping):
        raise TypeError(f"A config must be a dict. Received: {arguments!r}")
    name = _as_name(given[keys["classname"]])
    registered_name, module = given.get("registered_name"), given.get("module")
    return Named("class_name", name, dict(arguments), registered_name, module)


def _as_name(value: Value) -> str:
    if not isinstance(value, str):
        raise TypeError(
            f"The name of an optimizer or schedule must be a string. Received: {value!r}"
        )
    return value.strip()
