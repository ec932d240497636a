"""A config in Keras's form, as indented text."""

from collections.abc import Iterator, Mapping

from tfa_optreg import fields
from tfa_optreg.protocols import Value
from tfa_optreg.registry.configs.parameters import BY_SELECTOR
from tfa_optreg.step.options import Options

_INDENT = "  "
_OPTIONS_AS_USUAL = fields.values(Options())


def lines(config: Mapping[str, Value]) -> Iterator[str]:
    """Leaves out what is unset, and the options that have their defaults."""
    return _labelled("", config, are_pairs=False)


def _labelled(label: str, value: Value, are_pairs: bool) -> Iterator[str]:
    if isinstance(value, Mapping) and "class_name" in value:
        yield f"{label}{value['class_name']} ({_owner(value)})"
        parts = [pair for pair in value["config"].items() if _is_worth_showing(*pair)]
    elif isinstance(value, Mapping):
        yield label.rstrip()
        parts = [(name, part) for name, part in value.items() if part != []]
    elif are_pairs or _is_list_of_groups(value):
        yield label.rstrip()
        parts = value if are_pairs else list(enumerate(value))
    else:
        yield label + (f"{value:.7g}" if isinstance(value, float) else str(value))
        parts = []
    for name, part in parts:
        for line in _labelled(f"{name}: ", part, are_pairs=name in BY_SELECTOR):
            yield _INDENT + line


def _is_list_of_groups(value: Value) -> bool:
    is_list = isinstance(value, list) and bool(value)
    return is_list and all(isinstance(part, Mapping) and "optimizer" in part for part in value)


def _is_worth_showing(name: str, value: Value) -> bool:
    if name in ("name", "is_legacy_optimizer") or value is None or value == []:
        return False
    return name not in _OPTIONS_AS_USUAL or value != _OPTIONS_AS_USUAL[name]


def _owner(config: Mapping[str, Value]) -> str:
    package = str(config.get("module") or config.get("registered_name")).partition(".")[0]
    return "Keras's own" if package in ("keras", "tf_keras") else f"from {package}"
